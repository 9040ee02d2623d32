pkg_check_modules(libsystemd REQUIRED IMPORTED_TARGET libsystemd)

tensorlease_layer(service
  PUBLIC tensorlease_base
  PRIVATE
    tensorlease_api tensorlease_cuda tensorlease_memory tensorlease_state
    PkgConfig::grpcpp PkgConfig::libsystemd)
