#!/bin/sh
# Streams all-MiniLM-L6-v2 into a running server, then asks in one call for the six words whose
# embeddings have the largest dot product with that of "king".
#
#   examples/similar_words.sh [ADDRESS [DEVICE]]
#
# Needs tenside, grpcurl, jq, and hf from the huggingface_hub package.
set -eu

server=${1:-127.0.0.1:50051}
device=${2:-cpu}
model=sentence-transformers/all-MiniLM-L6-v2
king=2332

weights=$(hf download --quiet $model model.safetensors)
vocabulary=$(hf download --quiet $model vocab.txt)
tenside upload "$weights" --prefix shared/minilm/ --server "$server" --device "$device" >&2

answer=$(grpcurl -plaintext -d @ "$server" tenside.v1.TensorService/Run <<JSON
{
  "device": "$device",
  "inputs": {"word": {"dtype": "DTYPE_I64", "int_values": [$king]}},
  "arguments": {"table": "shared/minilm/embeddings.word_embeddings.weight"},
  "steps": [
    {"outputs": ["query"], "take": {"input": "table", "indices": "word"}},
    {"outputs": ["scores"], "matmul": {"a": "query", "b": "table", "transpose_b": true}},
    {"outputs": ["best", "rows"], "top_k": {"input": "scores", "k": 6}}
  ],
  "fetch": ["rows"],
  "as_values": true
}
JSON
)

printf '%s' "$answer" | jq -r --rawfile words "$vocabulary" \
    '.outputs.rows.intValues[] as $row | "\($row) \($words | split("\n")[$row | tonumber])"'
