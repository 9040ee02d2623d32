# The daemon's settings in compose.yaml.

# Docker restarts a container with SIGTERM. The leases wait for the next daemon.
on_sigterm: hand_over
upstream:
  address: triton:8001
  http_address: triton:8000
  user: 1000
  headers:
    triton-grpc-protocol-lease-key: {file: /run/secrets/lease-key}
    lease-key: {file: /run/secrets/lease-key}
metrics:
  address: 0.0.0.0:9464
