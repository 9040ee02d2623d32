apiVersion: v1
kind: ConfigMap
metadata:
  name: tensorlease
data:
  tensorlease.yaml: |
    # The kubelet restarts a container with SIGTERM. The leases wait for the next daemon.
    on_sigterm: hand_over
    upstream:
      address: localhost:8001
      http_address: localhost:8000
      user: 1000
    metrics:
      address: 0.0.0.0:9464
