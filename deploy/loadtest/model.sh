# A small ONNX model, y = relu(x @ [[1, 2, 3], [4, 5, -6]]), and the stream that imports it.
# smoke.sh and mixed.sh source it.

# Protobuf's encoding, in hex. Each takes a field's number, which is below 16, and then its contents.
number() { printf '%02x%02x' $(($1 << 3)) "$2"; }
text() { nested "$1" "$(printf %s "$2" | od -An -v -tx1 | tr -d ' \n')"; }
nested() {
  local hex size
  printf -v hex %s "${@:2}"
  size=$((${#hex} / 2))
  printf %02x $(($1 << 3 | 2))
  ((size < 128)) || { printf %02x $((size & 127 | 128)) && size=$((size >> 7)); }
  printf '%02x%s' "$size" "$hex"
}

# matrix_of NAME COLUMNS: a ValueInfoProto for f32[rows, COLUMNS].
matrix_of() {
  text 1 "$1"
  nested 2 "$(nested 1 "$(number 1 1)" \
    "$(nested 2 "$(nested 1 "$(text 2 rows)")" "$(nested 1 "$(number 1 "$2")")")")"
}

# A GraphProto: two nodes, a name, the weights, the input and the output.
graph() {
  nested 1 "$(text 1 x)" "$(text 1 w)" "$(text 2 product)" "$(text 4 MatMul)"
  nested 1 "$(text 1 product)" "$(text 2 y)" "$(text 4 Relu)"
  text 2 layer
  nested 5 "$(number 1 2)" "$(number 1 3)" "$(number 2 1)" "$(text 8 w)" \
    "$(nested 9 0000803f 00000040 00004040 00008040 0000a040 0000c0c0)"
  nested 11 "$(matrix_of x 2)"
  nested 12 "$(matrix_of y 3)"
}

# A ModelProto of IR version 8 and opset 17.
MODEL=$(number 1 8)$(nested 7 "$(graph)")$(nested 8 "$(number 2 17)")
IMPORT='{"header": {"model": {"path": "model.onnx", "name": "model"}}}'

# Answers the questions on standard input, one to a line, up to the last. grpcurl reports an error only
# once its input has ended, so this also stops when no question comes in time.
answer_questions() {
  local question hex offset length
  while read -r -t "$timeout" question; do
    case $question in
      '{"lookUp":"'"$(printf model.onnx | base64)"'"}')
        echo "{\"path_info\": {\"kind\": \"KIND_FILE\", \"size_bytes\": $((${#MODEL} / 2))}}"
        ;;
      '{"lookUp":'*) echo '{"path_info": {"kind": "KIND_WITHHELD"}}' ;;
      '{"read":'*)
        hex=
        while read -r offset length; do
          [[ $offset$length =~ ^[0-9]+$ ]] && hex+=${MODEL:offset*2:length*2}
        done < <(jq -r '.read.ranges[] | "\(.offset // 0) \(.length // 0)"' <<<"$question")
        echo "{\"chunk\": \"$(printf %b "$(sed 's/../\\x&/g' <<<"$hex")" | base64 | tr -d '\n')\"}"
        ;;
      '{"confirm":'*)
        echo '{"confirmed": true}'
        return
        ;;
    esac
  done
}

# As `call`, but a LoadStream's standard input has only its header, and the model is what it offers.
call_or_import() {
  [[ $1 == LoadStream ]] || {
    call "$1"
    return
  }
  local header pipes status=0
  header=$(cat)
  pipes=$(mktemp -d)
  mkfifo "$pipes/answers"
  call LoadStream <"$pipes/answers" | jq --compact-output --unbuffered . | {
    (echo "$header" && answer_questions) >"$pipes/answers"
    cat
  } || status=$?
  rm -r "$pipes"
  return "$status"
}
