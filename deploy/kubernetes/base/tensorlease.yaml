# The daemon's settings. Applying a change rolls the pods.

# The kubelet restarts a container with SIGTERM. The leases wait for the next daemon.
on_sigterm: hand_over
upstream:
  address: localhost:8001
  http_address: localhost:8000
  user: 1000
  headers:
    triton-grpc-protocol-lease-key: {file: /run/secrets/tensorlease/key}
    lease-key: {file: /run/secrets/tensorlease/key}
metrics:
  address: 0.0.0.0:9464
