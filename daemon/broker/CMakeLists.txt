tensorlease_layer(broker
  SOURCES
    broker.cc inference.cc layout.cc lessor.cc model.cc model_checks.cc model_queues.cc outputs.cc pinning.cc region.cc
    regions.cc request_checks.cc sequences.cc session.cc tensor_size.cc
  PUBLIC tensorlease_base)
