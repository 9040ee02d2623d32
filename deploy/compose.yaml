# Triton, the daemon and your program, which share only /dev/shm and the socket's folder.
#   openssl rand -hex 16 >deploy/lease.key
#   MODELS=/srv/models APP_IMAGE=my-app docker compose --file deploy/compose.yaml up

name: tensorlease

services:
  triton:
    image: nvcr.io/nvidia/tritonserver:26.07-py3
    init: true
    # Whoever can list Triton's regions can read any lease, so that takes a key.
    command:
      - sh
      - /restart-if-hung.sh
      - curl --fail --max-time 10 http://127.0.0.1:8000/v2/health/live
      - sh
      - -ec
      - |
        key=$$(cat /run/secrets/lease-key)
        exec tritonserver --model-repository=/models --allow-client-shm=true \
          --grpc-restricted-protocol="shared-memory:lease-key=$$key" \
          --http-restricted-api="shared-memory:lease-key=$$key"
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8000/v2/health/ready"]
      interval: 10s
      timeout: 10s
      # How long Triton may take to load its models.
      start_period: 10m
    user: "1000:1000"
    configs: [{source: restart-if-hung, target: /restart-if-hung.sh}]
    secrets: [lease-key]
    volumes:
      - ${MODELS:?set MODELS to the path of your model repository}:/models:ro
      - shm:/dev/shm
    # Only the daemon shares this network. Models can reach the outside through it.
    networks: [upstream]
    ports: ["127.0.0.1:8002:8002"] # Metrics.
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
    init: true
    entrypoint: [sh, /restart-if-hung.sh, tensorlease health --live, tensorlease]
    command: [serve, --config=/etc/tensorlease/tensorlease.yaml]
    configs:
      - {source: restart-if-hung, target: /restart-if-hung.sh}
      - {source: settings, target: /etc/tensorlease/tensorlease.yaml}
    secrets: [lease-key]
    volumes:
      - shm:/dev/shm
      - socket:/run/tensorlease
    networks: [upstream]
    ports: ["127.0.0.1:9464:9464"] # Metrics.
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
    # Not on the daemon: Compose would then replace your program whenever it replaces the daemon.
    depends_on:
      triton: {condition: service_healthy}
    # `docker compose restart` and a reboot start it without waiting for Triton.
    restart: unless-stopped

networks:
  upstream:

configs:
  restart-if-hung: {file: restart-if-hung.sh}
  settings: {file: compose-settings.yaml}

secrets:
  lease-key: {file: lease.key}

# Both last while any of the containers runs, so each can restart by itself.
volumes:
  shm:
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=2g,mode=1777"}
  socket:
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=64m,mode=0755,uid=10001,gid=10001"}
