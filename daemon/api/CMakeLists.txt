find_package(absl REQUIRED)
find_library(GRPCPP_REFLECTION grpc++_reflection REQUIRED)

tensorlease_layer(api
  SOURCES
    call.cc descriptor_numbers.cc frame_reader.cc grpc_call.cc grpc_server.cc handlers.cc
    health.cc lane.cc listener.cc model_handlers.cc peer.cc process.cc session_anchor.cc
    triton/errors.cc triton/infer_stream.cc triton/pass_through.cc triton/region_calls.cc
    triton/translation.cc triton/triton_api.cc
  PUBLIC tensorlease_upstream
  PRIVATE tensorlease_health_proto absl::strings PkgConfig::grpcpp ${GRPCPP_REFLECTION})
