find_package(absl REQUIRED)
find_package(CLI11 REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(yaml-cpp REQUIRED)

tensorlease_layer(config
  PUBLIC tensorlease_base
  PRIVATE absl::strings absl::time CLI11::CLI11 OpenSSL::Crypto yaml-cpp)
