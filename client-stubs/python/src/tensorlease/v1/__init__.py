"""Generated messages and gRPC stubs of the API. Only `tensorlease_pb2_grpc` needs grpcio."""
