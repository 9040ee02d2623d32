# Triton, the daemon and your program, which share only /dev/shm and the socket's folder.
#   MODELS=/srv/models APP_IMAGE=my-app docker compose --file deploy/compose.yaml up --build

name: tensorlease

services:
  triton:
    image: nvcr.io/nvidia/tritonserver:24.10-py3
    # From Triton 2.68 on, add --allow-client-shm=true.
    command: [tritonserver, --model-repository=/models]
    user: "1000:1000"
    volumes:
      - ${MODELS:?set MODELS to the path of your model repository}:/models:ro
      - shm:/dev/shm
    # Whoever reaches Triton's ports can name any lease, so only the daemon shares this network.
    networks: [upstream]
    restart: unless-stopped
    # Without a GPU, remove this.
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  tensorlease:
    image: localhost/tensorlease
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    pull_policy: build
    command:
      - serve
      - --config=/etc/tensorlease/tensorlease.yaml
      - --upstream=triton:8001
      - --upstream-http=triton:8000
    volumes:
      - shm:/dev/shm
      - socket:/run/tensorlease
    networks: [upstream]
    # Only so that it stops before Triton does.
    depends_on: [triton]
    restart: unless-stopped
    stop_grace_period: 30s
    # The leases count against this container: keep it above the size of the volume shm.
    mem_limit: 2560m
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  app:
    image: ${APP_IMAGE:?set APP_IMAGE to the image of your program}
    user: "10002:10002"
    group_add: ["10001"]
    volumes:
      - shm:/dev/shm
      - socket:/run/tensorlease:ro
    depends_on:
      tensorlease: {condition: service_healthy}

networks:
  upstream:
    internal: true

# Both last while any of the containers runs, so each can restart by itself.
volumes:
  shm:
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=2g,mode=1777"}
  socket:
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=64m,mode=0755,uid=10001,gid=10001"}
