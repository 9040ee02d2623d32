// The plugins that generate-stubs runs. They are kept out of go.mod, which users inherit.
module github.com/tensorlease/tensorlease/client-stubs/go

go 1.26.0

require (
	google.golang.org/grpc/cmd/protoc-gen-go-grpc v1.6.2
	google.golang.org/protobuf v1.36.12
)

tool (
	google.golang.org/grpc/cmd/protoc-gen-go-grpc
	google.golang.org/protobuf/cmd/protoc-gen-go
)
