find_package(absl REQUIRED)
find_package(Boost 1.81 REQUIRED CONFIG COMPONENTS json)

tensorlease_layer(upstream
  PUBLIC tensorlease_broker tensorlease_triton_proto
  PRIVATE tensorlease_config PkgConfig::grpcpp absl::strings Boost::json)
