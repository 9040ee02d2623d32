find_package(absl REQUIRED)
find_package(Boost 1.81 REQUIRED CONFIG COMPONENTS json)

tensorlease_layer(upstream
  SOURCES
    catalogue.cc classifier.cc diagnosis.cc model_control.cc model_description.cc monitor.cc
    gpu_numbering.cc triton_process.cc
    readiness.cc registry.cc replaced_tritons.cc sequence_end.cc tensor_size.cc triton.cc
    grpc/channel.cc grpc/client.cc grpc/message.cc grpc/quiet_cancel.cc grpc/route.cc grpc/wire.cc
    http/client.cc http/discovery.cc http/route.cc http/wire.cc
  PUBLIC tensorlease_broker tensorlease_triton_proto
  PRIVATE tensorlease_config PkgConfig::grpcpp absl::inlined_vector absl::strings Boost::json)
