tensorlease_layer(broker
  SOURCES
    broker.cc broker_sessions.cc broker_status.cc events.cc model.cc traffic.cc
    client_memory/client_regions.cc client_memory/same_file_regions.cc
    lease/kept_registrations.cc lease/lease_allocator.cc lease/pin.cc lease/region.cc
    lease/region_keeping.cc lease/region_records.cc lease/regions.cc lease/registration.cc
    lease/staging.cc
    quota/quotas.cc quota/waiting_room.cc
    request/backoff.cc request/model_queues.cc request/model_stats.cc request/reply_pacer.cc
    request/request.cc request/request_log.cc request/request_reply.cc
    sequence/sequence_key.cc sequence/sequences.cc sequence/turn.cc
    session/session.cc
  PUBLIC tensorlease_base tensorlease_saved_proto)
