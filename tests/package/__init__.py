"""The Debian package, `cmake --install`, and the service under a real systemd."""
