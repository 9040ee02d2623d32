find_library(CIVETWEB_CPP civetweb-cpp REQUIRED)
pkg_check_modules(libsystemd REQUIRED IMPORTED_TARGET libsystemd)
pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET prometheus-cpp-pull)

tensorlease_layer(service
  SOURCES
    earlier_runs.cc file_keeper.cc live_config.cc metrics.cc metrics_server.cc serve.cc service.cc
    systemd.cc
  PUBLIC tensorlease_base
  PRIVATE
    tensorlease_api tensorlease_cuda tensorlease_memory tensorlease_state
    PkgConfig::grpcpp PkgConfig::libsystemd PkgConfig::prometheus ${CIVETWEB_CPP})
