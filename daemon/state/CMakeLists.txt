tensorlease_layer(state
  SOURCES state_file.cc state_format.cc
  PUBLIC tensorlease_base tensorlease_saved_proto)
