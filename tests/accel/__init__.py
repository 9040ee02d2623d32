"""The accelerator: the same tritonclient programs, with it and without."""
