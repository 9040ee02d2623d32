tensorlease_layer(state
  PUBLIC tensorlease_base tensorlease_saved_proto)
