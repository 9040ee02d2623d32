# Settings for `tensorlease serve --config FILE`. Every value here is the default, so any line may
# be left out. `tensorlease check-config FILE` checks a file and prints the settings.
#
# Write sizes like 512MiB or 2G, and times like 250ms or 1m30s. `~` keeps the default.
# K, M, G, KiB, MiB and GiB are powers of 1,024, and kB, MB and GB are powers of 1,000. Times take
# us, ms, s, m, h and d. A bare number is bytes or seconds, and a comma in a number is an error.
#
# An address defaults to localhost and the usual port. Relative paths start from the daemon's
# working directory. The file may be UTF-8 or UTF-16 with a BOM. Anchors work; merge keys do not.
#
# SIGHUP applies limits, models, log_level, log_format, stuck_after, on_sigterm and shutdown_timeout.
# The others need a restart.

# The Unix socket that clients connect to, at most 102 bytes long. The daemon's other files are in
# the same folder. Without this line, TENSORLEASE_SOCKET applies if it is set.
socket: /run/tensorlease/tensorlease.sock

# The group, by name or number, that may use the sockets. With ~, the daemon's own. Sockets that
# systemd passes in keep the group that their unit gives them. The daemon's user must be a member.
socket_group: ~

# Names this daemon's files in /dev/shm: up to 64 letters, digits, '-' and '_'. If empty, the name
# is derived from the socket's path. Daemons that share /dev/shm need different names.
instance: ""

# The group, by name or number, whose members may load and unload models, change trace settings,
# see every session and revoke. Root and the daemon's own user always may.
admin_group: ~

# debug, info, warning or error. debug has a line for each request.
log_level: info

# text, or json for one object on each line.
log_format: text

# How long a request or stream may get no response before its model is reported as stuck. The
# request keeps running. 0 turns the report off.
stuck_after: 1m

# stop ends every session. hand_over leaves host leases to the next daemon, as SIGUSR2 always does.
on_sigterm: stop

# How long a stop waits for requests in flight, and then for Triton to unregister the leases.
shutdown_timeout: 10s

# After a restart, how long a session is kept for a client whose process the daemon cannot see.
resume_grace: 30s

# How long the daemon polls, rather than sleeps, while a reply is due from Triton's HTTP port. It
# stops trying when replies take longer. 0 turns it off.
busy_poll: 300us

# How much may be held at once. With 0 none is allowed. ~ keeps the default: where that is ~ too,
# only the wider scopes limit it.
limits:
  total:
    # Host memory: a size, or a part of /dev/shm such as 50%. With ~, three quarters of /dev/shm, of
    # RAM or of the daemon's cgroup limit, whichever is least.
    memory: ~
    # The total for all GPUs.
    gpu_memory: ~
    leases: 65536
    # Inference requests in flight.
    requests: 65536
    # Open sequences. A shared one counts for its user, until it ends or has been idle too long.
    sequences: 131072
    sessions: 16384
  per_user:
    memory: ~
    gpu_memory: ~
    leases: ~
    requests: ~
    sequences: ~
    sessions: ~
  per_session:
    memory: ~
    gpu_memory: ~
    leases: ~
    requests: ~
    sequences: 32768
  # Overrides keys of per_user for individual users, by name or number.
  users:
    # 1000:
    #   memory: ~
    #   gpu_memory: ~
    #   leases: ~
    #   requests: ~
    #   sequences: ~
    #   sessions: ~
  # Overrides keys of per_session for the sessions with a given name.
  sessions:
    # recorder:
    #   memory: ~
    #   gpu_memory: ~
    #   leases: ~
    #   requests: ~
    #   sequences: ~

upstream:
  # Triton's gRPC port: HOST:PORT or unix:PATH.
  address: localhost:8001
  # Triton's HTTP port, where plain inference is faster. Needed only if discover_http cannot find it.
  http_address: ""
  # The user that Triton runs as, by name or number. Not needed if that is root, or the daemon's.
  user: ~
  # Whether tensors are sent as bytes if Triton cannot share memory, as when it is on another host.
  copy_fallback: false
  # Whether a local Triton on port 8001 is also used on port 8000, if the same user listens on both.
  discover_http: true
  # For Triton's --grpc-use-ssl. With TLS, http_address is not used.
  tls:
    # An address that starts with grpcs:// or https:// turns it on too.
    enabled: false
    # The trusted certificate authorities, in PEM. If empty, the system's.
    ca_file: ""
    # The daemon's own certificate and key, in PEM with no passphrase, for --grpc-use-ssl-mutual.
    cert_file: ""
    key_file: ""
    # The name in Triton's certificate, if not the host of its address.
    server_name: ""
  # Sent with every call, as for --grpc-restricted-protocol. Each has a value, or a file with one.
  # `NAME: VALUE` is short for a value. A file must be a regular one, and hold a single line.
  headers:
    # authorization:
    #   value: (hidden)
    #   file: ""

triton_api:
  # Whether to unlink the files in /dev/shm that a dead process registered through Triton's own API.
  unlink_files: false
  # Whether large inline tensors go to Triton through the daemon's shared memory.
  stage_tensors: true

metrics:
  # Where Prometheus may scrape /metrics, such as localhost:9464 or 0.0.0.0:9464. If empty, nowhere.
  address: ""

cuda:
  # The most memory leased on each GPU. With 0, only the GPU's size limits it.
  limit: 0
  # Settings for single GPUs, by the UUID that `nvidia-smi -L` prints.
  devices:
    # GPU-3f2a5c1e-8d47-4b90-a6f3-0c9e71d2b584:
    #   limit: ~                     # Overrides the limit above.
    #   upstream_ordinal: ~          # Its number in Triton's process, if that cannot be found.

# Settings for single models, by name.
models:
  # detector:
  #   max_in_flight: ~               # Requests in Triton at once. Unset, there is no cap.
  #   max_queued: ~                  # Requests that may wait in the daemon. More are refused.
  #   end_abandoned_sequences: true  # Whether a sequence left open is ended with zeros.
  #   stuck_after: ~                 # Overrides stuck_after above.
