"""The files of deploy/ under a real Docker Compose and a real Kubernetes: `./dev test-cluster`."""
