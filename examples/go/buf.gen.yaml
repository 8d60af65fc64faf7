version: v2
inputs:
  - directory: ../../proto
    paths: [../../proto/tenside]
plugins:
  - local: [go, tool, protoc-gen-go]
    out: .
  - local: [go, tool, protoc-gen-go-grpc]
    out: .
