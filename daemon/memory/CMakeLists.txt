pkg_check_modules(libacl REQUIRED IMPORTED_TARGET libacl)

tensorlease_layer(memory
  SOURCES clients_file.cc host_limit.cc host_memory.cc
  PUBLIC tensorlease_base
  PRIVATE PkgConfig::libacl)

add_subdirectory(cuda)
