"""What the daemon relies on in Triton, checked on the real one and on fakes of other releases."""
