#!/usr/bin/env bash
# Puts mixed load on a Tenside server, checks each answer, and reports percentiles and errors.
# Exits with 1 if any call failed or gave a wrong answer.
#
# Usage: mixed.sh [OPTION...] [-- FLAG...]
#   --duration SECONDS  how long new rounds start (30)
#   --concurrency N     clients at once (4)
#   --rows N            rows of each client's matrix, which has 256 columns (64)

set -euo pipefail
source "$(dirname "$0")/calls.sh"
source "$(dirname "$0")/model.sh"
duration=30
concurrency=4
rows=64
read_options 'duration concurrency rows' "$@"

# 256 products of bytes add up to less than 2^24, so f32 holds every sum exactly.
WIDTH=256

# Writes the client's own random matrix, the requests that upload it, and its product with its
# transpose.
prepare() {
  head -c $((rows * WIDTH)) /dev/urandom >"$own.matrix"
  {
    echo "{\"header\": {\"name\": \"bytes\", \"dtype\": \"DTYPE_U8\","
    echo "\"shape\": [$rows, $WIDTH]}}"
    base64 <"$own.matrix" | tr -d '\n' | fold -w 8192 | jq --raw-input '{chunk: .}'
  } >"$own.upload"
  od -An -v -tu1 "$own.matrix" | awk -v rows="$rows" -v columns="$WIDTH" '
    { for (f = 1; f <= NF; f++) x[n++] = $f + 0 }
    END {
      for (i = 0; i < rows; i++)
        for (j = 0; j < rows; j++) {
          sum = 0
          for (k = 0; k < columns; k++) sum += x[i * columns + k] * x[j * columns + k]
          printf "%d\n", sum
        }
    }' >"$own.product"
}

# Checks of the answers on standard input.
holds() { jq --exit-status --slurp "$1" >/dev/null; }
has_shape() { holds ".[0].tensor.shape == [\"$1\", \"$2\"]"; }
has_hits() { holds ".[0].keys.intValues == [$1] and .[0].scores.values == [$2]"; }
is_the_product() { jq '.values[]? + 0' | cmp -s - "$own.product"; }
is_the_matrix() {
  jq -r '.chunk // empty' | while read -r chunk; do base64 -d <<<"$chunk"; done |
    cmp -s - "$own.matrix"
}

# timed METHOD[:NOTE] CHECK..., with the requests on standard input. Logs the microseconds and the
# outcome.
timed() {
  local began=${EPOCHREALTIME/./} outcome=ok took
  call_or_import "${1%:*}" >"$own.answer" 2>"$own.error" || outcome=$(describe_error)
  took=$((${EPOCHREALTIME/./} - began))
  if [[ $outcome == ok ]] && ! "${@:2}" <"$own.answer"; then outcome='wrong answer'; fi
  echo "$1 $took $outcome" >>"$own.log"
  [[ $outcome == ok ]]
}

# The code and the reason, or else the first line of what grpcurl said.
describe_error() {
  awk 'NR == 1 { first = $0 }
       $1 == "Code:" { code = $2 }
       $1 == "\"reason\":" { gsub(/[",]/, "", $2); reason = " " $2 }
       END { print code ? code reason : "error: " first }' "$own.error"
}

work_without_a_session() {
  local n=$((RANDOM % 1000))
  timed Run holds ".[0].outputs.y.values == [$((n * n + 4))]" <<<"{
    \"inputs\": {\"x\": {\"dtype\": \"DTYPE_F32\", \"shape\": [1, 2], \"values\": [$n, 2]}},
    \"steps\": [{\"outputs\": [\"y\"], \"matmul\": {\"a\": \"x\", \"b\": \"x\", \"transpose_b\": true}}],
    \"fetch\": [\"y\"], \"as_values\": true}"
}

work_on_a_model() {
  local n=$((RANDOM % 1000 + 4))
  timed LoadStream holds '.[-1].imported.program.results == ["y"]' <<<"$IMPORT" &&
    timed Run:model holds ".[0].outputs.y.values == [$((n + 8)), $((2 * n + 10)), $((3 * n - 12))]" <<<"{
      \"program\": \"model\", \"as_values\": true,
      \"inputs\": {\"x\": {\"dtype\": \"DTYPE_F32\", \"shape\": [1, 2], \"values\": [$n, 2]}}}"
}

# Row 2 is the best match until it is deleted.
work_on_a_table() {
  local n=$((RANDOM % 1000 + 4))
  local search='{"table": "docs", "column": "vector", "queries": {"values": [1, 1]}, "as_values": true}'
  timed CreateTable holds '.[0].table.name == "docs"' \
    <<<'{"name": "docs", "columns": [{"name": "vector", "dtype": "DTYPE_F32", "shape": [2]}]}' &&
    timed UpsertRows holds '.[0].table.rowCount == "3"' <<<"{\"table\": \"docs\", \"columns\": {
      \"key\": {\"int_values\": [1, 2, 3]}, \"vector\": {\"values\": [1, 0, $n, 1, 0, 3]}}}" &&
    timed SearchRows has_hits '"2", "3", "1"' "$((n + 1)), 3, 1" <<<"$search" &&
    timed DeleteRows holds '.[0].table.rowCount == "2"' \
      <<<'{"table": "docs", "keys": {"int_values": [2]}}' &&
    timed SearchRows has_hits '"3", "1"' '3, 1' <<<"$search"
}

work_in_a_session() {
  timed CreateSession holds '.[0].session.id | length > 0' <<<'{}' || return
  TENSIDE_SESSION=$(jq -r .session.id "$own.answer")
  timed Upload has_shape "$rows" "$WIDTH" <"$own.upload" &&
    timed ToDtype has_shape "$rows" "$WIDTH" \
      <<<'{"name": "x", "input": "bytes", "dtype": "DTYPE_F32"}' &&
    timed MatMul has_shape "$rows" "$rows" \
      <<<'{"name": "y", "a": "x", "b": "x", "transpose_b": true}' &&
    timed Download is_the_product <<<'{"name": "y", "as_values": true}' &&
    timed Download is_the_matrix <<<'{"name": "bytes"}'
  work_on_a_model
  work_on_a_table
  timed CloseSession holds '. == [{}]' <<<'{}'
  TENSIDE_SESSION=
}

# A failed call is in the log, and the client goes on. It ends the round that it has begun.
client() {
  local own=$folder/$1 end
  prepare
  end=$((${EPOCHREALTIME/./} + duration * 1000000))
  trap 'end=0' TERM
  while ((${EPOCHREALTIME/./} < end)); do
    work_without_a_session || true
    work_in_a_session || true
  done
}

report() {
  sort -k1,1 -k2,2n "$folder"/*.log | awk '
    function percentile(call, share,   rank) {
      rank = share * passed[call]
      if (rank > int(rank)) rank = int(rank) + 1
      return rank ? sprintf("%.1f", took[call, rank] / 1000) : "-"
    }
    !calls[$1]++ { order[++kinds] = $1 }
    $3 == "ok" { took[$1, ++passed[$1]] = $2; next }
    { call = $1; sub(/^[^ ]+ [^ ]+ /, ""); errors[call ": " $0]++; failed++ }
    END {
      row = "%-14s %7s %7s %9s %9s %9s %9s\n"
      printf row, "call", "calls", "failed", "p50 ms", "p90 ms", "p99 ms", "max ms"
      for (i = 1; i <= kinds; i++) {
        call = order[i]
        printf row, call, calls[call], calls[call] - passed[call], percentile(call, 0.5),
          percentile(call, 0.9), percentile(call, 0.99), percentile(call, 1)
      }
      print ""
      for (error in errors) printf "%d x %s\n", errors[error], error
      printf "%s: %d of %d calls failed\n", failed ? "FAILED" : "ok", failed, NR
      exit failed > 0
    }'
}

folder=$(mktemp -d)
clients=()
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$folder"' EXIT
trap 'exit 130' INT TERM
for ((number = 0; number < concurrency; number++)); do
  client "$number" &
  clients+=($!)
done
for pid in "${clients[@]}"; do
  wait "$pid" || { echo "FAILED: a client stopped early" >&2 && exit 1; }
done
report
