"""Triton and the daemon come and go. These tests use the API through the client of tests/api."""
