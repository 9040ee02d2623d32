find_package(absl REQUIRED)
find_package(ZLIB REQUIRED)
pkg_check_modules(nghttp2 REQUIRED IMPORTED_TARGET libnghttp2)

tensorlease_layer(api
  SOURCES
    brief_connections.cc call.cc frame_reader.cc handlers.cc inbox.cc lane.cc listener.cc
    model_handlers.cc outbox.cc peer.cc process.cc router.cc session_anchor.cc
    grpc/call.cc grpc/connection.cc grpc/health.cc grpc/http2.cc grpc/reflection.cc grpc/server.cc
    grpc/wire.cc
    triton/errors.cc triton/infer_stream.cc triton/pass_through.cc triton/region_calls.cc
    triton/translation.cc triton/triton_api.cc
  PUBLIC tensorlease_upstream
  PRIVATE
    tensorlease_standard_proto absl::inlined_vector absl::strings PkgConfig::nghttp2 ZLIB::ZLIB)
