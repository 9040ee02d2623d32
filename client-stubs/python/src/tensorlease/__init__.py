"""The Python client of tensorlease: safe zero-copy inference on NVIDIA Triton."""
