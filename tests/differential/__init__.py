"""Holds the daemon to the answers that Triton gives when it is called directly."""
