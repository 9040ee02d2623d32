# shellcheck shell=bash
# The Go client. See README.md in this folder.
#
# Its driver and its benchmark have no module of their own: they are lists of files, built from
# within the library's.

go_environment() {
  export PATH=$PATH:/usr/local/go/bin CGO_ENABLED=0 GOWORK=off
  # Most of the time goes to compiling gRPC, which these make quicker.
  export GOFLAGS="-buildvcs=false '-gcflags=all=-l -dwarf=false' -ldflags=-w" GOGC=400
  go_library=${root:?}/client-stubs/go
  go_driver=$root/tests/conformance/drivers/go
  go_benchmark=$root/tests/bench/programs/go
}

go_missing() {
  (cd "$go_library" && go list -m) &>/dev/null || echo "Go 1.26 or later"
}

go_setup() {
  install_debian protobuf-compiler
  cd "$go_library" || return
  go mod tidy -diff # Unlike `download`, it fetches all that a user's `go mod tidy` looks at.
  go list -modfile=tools.mod tool >/dev/null
}

go_build() {
  cd "$go_library" || return
  go build -o "${output:?}/driver" "$go_driver"/*.go
  go test -vet=off -tags=daemon -c -o "$output/daemon-tests" .
}

go_test() {
  cd "$go_library" || return
  # Users' `go test -race` turns these checks of pointers on.
  go test -vet=off -gcflags={./internal,golang.org/x/sys}/...=-d=checkptr ./internal/...
  "$output/daemon-tests" -test.skip '^TestDaemon'
}

go_bench() {
  go_generate_triton_messages
  GOFLAGS=-buildvcs=false go build -C "$go_library" -o "$root/build/bench/go" "$go_benchmark"/*.go
}

go_lint() {
  cd "$go_library" || return
  local unformatted
  unformatted=$(gofmt -d . "$go_driver" "$go_benchmark") || true
  [[ -z $unformatted ]] || fail "run ./dev format client-stubs/go"$'\n'"$unformatted"

  ./generate-stubs "$output"
  diff --brief --recursive "$output/tensorleasev1" tensorleasev1 ||
    fail "the Go stubs are not those of the .proto: run client-stubs/go/generate-stubs"

  go_generate_triton_messages
  go vet -tags=daemon ./...
  go vet "$go_driver"/*.go
  go vet "$go_benchmark"/*.go

  go build -modfile=tools.mod -o "$output" honnef.co/go/tools/cmd/staticcheck
  "$output/staticcheck" -tags=daemon ./...
  "$output/staticcheck" "$go_driver"/*.go
  "$output/staticcheck" "$go_benchmark"/*.go
}

go_format() {
  gofmt -w "$go_library" "$go_driver" "$go_benchmark"
}

go_generate_triton_messages() {
  go build -C "$go_library" -o "$output" google.golang.org/protobuf/cmd/protoc-gen-go
  protoc --proto_path="$root/proto/inference" --plugin="$output/protoc-gen-go" \
    --go_out="$go_benchmark" --go_opt='Minference.proto=./;main' inference.proto
}
