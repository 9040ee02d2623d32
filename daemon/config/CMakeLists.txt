find_package(absl REQUIRED)
find_package(CLI11 REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(yaml-cpp REQUIRED)

tensorlease_layer(config
  SOURCES
    address.cc config_file.cc credentials.cc keys.cc quantity.cc read_file.cc spelling.cc values.cc
  PUBLIC tensorlease_base
  PRIVATE absl::strings absl::time CLI11::CLI11 OpenSSL::Crypto yaml-cpp)
