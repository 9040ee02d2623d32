tensorlease_layer(service
  SOURCES serve.cc service.cc
  PUBLIC tensorlease_base
  PRIVATE tensorlease_api tensorlease_cuda tensorlease_memory tensorlease_state)
