find_package(absl REQUIRED)
find_package(Boost 1.81 REQUIRED CONFIG COMPONENTS json)
find_package(fmt REQUIRED)
find_package(tl-expected REQUIRED)
pkg_check_modules(libuv REQUIRED IMPORTED_TARGET libuv)

tensorlease_layer(base
  PUBLIC tensorlease_proto absl::any_invocable fmt::fmt tl::expected
  PRIVATE absl::strings absl::time PkgConfig::libuv Boost::json Threads::Threads)
target_compile_definitions(tensorlease_base PUBLIC TENSORLEASE_VERSION="${PROJECT_VERSION}")
