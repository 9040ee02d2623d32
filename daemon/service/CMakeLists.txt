pkg_check_modules(libsystemd REQUIRED IMPORTED_TARGET libsystemd)

tensorlease_layer(service
  SOURCES
    earlier_runs.cc live_config.cc metrics.cc metrics_server.cc model_names.cc serve.cc
    service.cc systemd.cc
  PUBLIC tensorlease_base
  PRIVATE
    tensorlease_api tensorlease_cuda tensorlease_memory tensorlease_state
    PkgConfig::grpcpp PkgConfig::libsystemd)
