"""Each fault that `tensorlease doctor` knows, set up for real."""
