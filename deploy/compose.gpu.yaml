# GPU leases too. Give it after the other file:
#   docker compose --file deploy/compose.yaml --file deploy/compose.gpu.yaml up

# CUDA IPC needs one GPU, one PID and one IPC namespace, and very likely one uid.
x-shares-namespaces: &shares-namespaces
  user: "1000:1000"
  pid: service:namespaces
  ipc: service:namespaces

x-gets-the-gpus-too: &gets-the-gpus-too
  <<: *shares-namespaces
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  # It only holds the namespaces, so that each of the others can restart by itself.
  namespaces:
    image: debian:13-slim
    command: [sleep, infinity]
    init: true
    user: "1000:1000"
    ipc: shareable
    network_mode: none
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]

  triton: *shares-namespaces
  tensorlease: *gets-the-gpus-too
  app: *gets-the-gpus-too

volumes:
  socket:
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=64m,mode=0755,uid=1000,gid=1000"}
