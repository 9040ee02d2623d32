# The stubs are made at each build, and are not committed.
version: v2
clean: true
plugins:
  - local: protoc-gen-ts_proto
    out: src/generated
    opt:
      - forceLong=bigint
      - importSuffix=.js
      - outputJsonMethods=false
      - outputServices=grpc-js
      - unrecognizedEnum=false
