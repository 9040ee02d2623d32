find_package(absl REQUIRED)
find_package(Boost 1.81 REQUIRED CONFIG)
find_package(ZLIB REQUIRED)
pkg_check_modules(nghttp2 REQUIRED IMPORTED_TARGET libnghttp2)

tensorlease_layer(api
  PUBLIC tensorlease_relay_proto tensorlease_upstream
  PRIVATE
    tensorlease_config tensorlease_standard_proto
    absl::hash absl::inlined_vector absl::strings Boost::headers PkgConfig::nghttp2 ZLIB::ZLIB)
