# The image's settings. To change them, mount another file at /etc/tensorlease/tensorlease.yaml.

# An engine restarts a container with SIGTERM. The leases then wait for the next daemon, or go with
# the volume.
on_sigterm: hand_over

upstream:
  address: localhost:8001
  http_address: localhost:8000
  # The user triton-server of NVIDIA's image.
  user: 1000
