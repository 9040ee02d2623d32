find_package(absl REQUIRED)
find_package(Boost 1.81 REQUIRED COMPONENTS json)

tensorlease_layer(upstream
  SOURCES
    catalogue.cc classifier.cc diagnosis.cc grpc_client.cc grpc_inference.cc grpc_message.cc
    grpc_wire.cc http_client.cc http_route.cc http_wire.cc model_control.cc monitor.cc
    quiet_cancel.cc registry.cc replaced_tritons.cc triton.cc
  PUBLIC tensorlease_broker tensorlease_triton_proto
  PRIVATE PkgConfig::grpcpp absl::inlined_vector absl::strings Boost::json)
