"""This folder goes on PYTHONPATH, so its modules use only the standard library."""
