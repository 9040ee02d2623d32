"""What the GPU tests share. conftest.py makes fixtures of it."""
