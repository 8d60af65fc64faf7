#!/usr/bin/env bash
# Takes a Tenside server through its main calls once, and checks each answer.
# Exits with 1 at the first error or wrong answer.
#
# Usage: smoke.sh [OPTION...] [-- FLAG...]

set -euo pipefail
source "$(dirname "$0")/calls.sh"
source "$(dirname "$0")/model.sh"
read_options '' "$@"

fail() {
  echo "FAILED $1" >&2
  exit 1
}

# check METHOD REQUESTS CONDITION, where CONDITION is jq's, on the list of answers.
check() {
  answer=$(call_or_import "$1" <<<"$2") || fail "$1: the call failed"
  jq --exit-status --slurp "$3" <<<"$answer" >/dev/null ||
    fail "$1: wrong answer: wanted $3 of $(jq -c 'del(.session.id)' <<<"$answer")"
  echo "ok $1"
}

close_session() {
  [[ -z $TENSIDE_SESSION ]] || call CloseSession <<<'{}' &>/dev/null || true
}
trap close_session EXIT

check grpc.health.v1.Health/Check '{}' '.[0].status == "SERVING"'
check GetServerInfo '{"skip_devices": true}' '.[0].apiRevision >= 1'
check Run '{"inputs": {"x": {"dtype": "DTYPE_F32", "shape": [2, 2], "values": [1, 2, 3, 4]}},
            "steps": [{"outputs": ["y"], "matmul": {"a": "x", "b": "x", "transpose_b": true}}],
            "fetch": ["y"], "as_values": true}' \
  '.[0].outputs.y.values == [5, 11, 11, 25]'

check CreateSession '{}' '.[0].session.id | length > 0'
TENSIDE_SESSION=$(jq -r .session.id <<<"$answer")

# The two chunks are the bytes 1, 2, 3 and 4, 5, 6.
check Upload '{"header": {"name": "bytes", "dtype": "DTYPE_U8", "shape": [6]}}
              {"chunk": "AQID"} {"chunk": "BAUG"}' \
  '.[0].tensor.sizeBytes == "6"'
check ToDtype '{"name": "a", "input": "bytes", "dtype": "DTYPE_F32"}' \
  '.[0].tensor.dtype == "DTYPE_F32"'
check View '{"name": "m", "input": "a", "reshape": {"shape": [2, -1]}}' \
  '.[0].tensor.shape == ["2", "3"]'
check Transpose '{"name": "t", "input": "m"}' '.[0].tensor.strides == ["1", "3"]'
check Create '{"name": "ones", "dtype": "DTYPE_F32", "shape": [2, 2], "fill": 1}' \
  '.[0].tensor.shape == ["2", "2"]'
check MatMul '{"name": "p", "a": "t", "b": "ones"}' '.[0].tensor.shape == ["3", "2"]'
check Download '{"name": "p", "as_values": true}' '[.[].values[]?] == [5, 5, 7, 7, 9, 9]'
check Release '{"names": ["bytes", "a", "m", "t", "ones"]}' '.[0].releasedCount == "5"'
check List '{"prefix": "p"}' '[.[0].tensors[]?.name] == ["p"]'

check LoadStream "$IMPORT" '.[-1].imported.program.results == ["y"]'
check Run '{"program": "model", "as_values": true,
            "inputs": {"x": {"dtype": "DTYPE_F32", "shape": [2, 2], "values": [1, 2, 3, 1]}}}' \
  '.[0].outputs.y.values == [9, 12, 0, 7, 11, 3]'

check CreateTable '{"name": "docs", "columns": [
                     {"name": "vector", "dtype": "DTYPE_F32", "shape": [2]},
                     {"name": "text", "dtype": "DTYPE_STRING"}]}' \
  '.[0].table.columns | length == 2'
check UpsertRows '{"table": "docs", "columns": {
                    "key": {"int_values": [1, 2, 3]},
                    "vector": {"values": [1, 0, 0, 1, 2, 2]},
                    "text": {"string_values": ["one", "two", "three"]}}}' \
  '.[0].table.rowCount == "3"'
check SearchRows '{"table": "docs", "column": "vector", "queries": {"values": [1, 3]}, "k": 2,
                   "as_values": true}' \
  '.[0].keys.intValues == ["3", "2"] and .[0].scores.values == [8, 3]'
check GetRows '{"table": "docs", "keys": {"int_values": [2]}, "as_values": true}' \
  '.[0].columns.text.stringValues == ["two"]'
check DeleteRows '{"table": "docs", "keys": {"int_values": [3]}}' '.[0].table.rowCount == "2"'
check CountRows '{"table": "docs", "where": [{"column": "key", "greater": {"int_values": [1]}}]}' \
  '.[0].count == "1"'

check CloseSession '{}' '. == [{}]'

if refusal=$(call GetSession <<<'{}' 2>&1) || [[ $refusal != *SESSION_CLOSED* ]]; then
  fail "GetSession: wrong answer: the closed session was not refused with SESSION_CLOSED"
fi
TENSIDE_SESSION=
echo "ok GetSession"
