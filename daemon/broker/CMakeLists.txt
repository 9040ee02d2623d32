tensorlease_layer(broker
  PUBLIC tensorlease_base tensorlease_saved_proto)
