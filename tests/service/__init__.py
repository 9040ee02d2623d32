"""The daemon as a service: reloads, systemd, metrics, and credentials for Triton."""
