"""Programs written for Triton, run through the daemon."""
