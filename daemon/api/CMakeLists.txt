find_package(absl REQUIRED)
find_package(ZLIB REQUIRED)
pkg_check_modules(nghttp2 REQUIRED IMPORTED_TARGET libnghttp2)

tensorlease_layer(api
  SOURCES
    copying.cc inference.cc model_checks.cc outputs.cc placing.cc request_checks.cc
    native/handlers.cc native/headers.cc native/layout.cc native/model_handlers.cc
    native/native_inference.cc native/read_ahead.cc native/spill.cc native/split.cc
    native/split_call.cc
    transport/brief_connections.cc transport/call.cc transport/connection.cc
    transport/held_bytes.cc transport/inbox.cc transport/listener.cc transport/outbox.cc
    transport/peer.cc transport/process.cc transport/router.cc transport/session_anchor.cc
    transport/grpc/call.cc transport/grpc/connection.cc transport/grpc/health.cc
    transport/grpc/reflection.cc transport/grpc/server.cc transport/grpc/wire.cc
    transport/lane/frame_reader.cc transport/lane/lane.cc
    triton/errors.cc triton/infer_stream.cc triton/lock_step.cc triton/pass_through.cc
    triton/region_calls.cc triton/relay_handler.cc triton/relayed_inference.cc
    triton/staged_tensors.cc triton/translation.cc triton/triton_api.cc
  PUBLIC tensorlease_relay_proto tensorlease_upstream
  PRIVATE
    tensorlease_config tensorlease_standard_proto
    absl::hash absl::inlined_vector absl::strings PkgConfig::nghttp2 ZLIB::ZLIB)
