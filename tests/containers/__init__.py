"""What can be checked of deploy/ without an engine. tests/cluster runs it."""
