tensorlease_layer(broker
  SOURCES
    broker.cc broker_sessions.cc copying.cc events.cc inference.cc inference_reply.cc inspection.cc
    kept_registrations.cc reply_pacer.cc layout.cc lessor.cc loans.cc model.cc model_checks.cc model_queues.cc model_stats.cc outputs.cc
    pinning.cc quotas.cc region.cc regions.cc registration.cc request_checks.cc sequence_end.cc
    sequences.cc session.cc tensor_size.cc twins.cc waiting_room.cc
  PUBLIC tensorlease_base tensorlease_saved_proto)
