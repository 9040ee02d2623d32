# `./dev lint proto` applies these. `./dev freeze-api` writes the baseline that changes are held to.
version: v2
lint:
  use: [STANDARD]
  # The names in these are Triton's and gRPC's.
  ignore: [inference, grpc]
  ignore_only:
    # The daemon's own file has its version in a field, and the accelerator's call is no API.
    PACKAGE_VERSION_SUFFIX: [tensorlease/relay, tensorlease/saved]
breaking:
  use: [FILE]
  # Only the API is a promise to others. Tests keep the rest compatible.
  ignore: [inference, grpc, tensorlease/relay, tensorlease/saved]
