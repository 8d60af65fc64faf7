# What smoke.sh and mixed.sh share: their options, and one call through grpcurl. They source it.

export LC_ALL=C
export TENSIDE_TOKEN=${TENSIDE_TOKEN:-}
export TENSIDE_SESSION=
address=${TENSIDE_SERVER:-127.0.0.1:50051}
timeout=30
tls=false
flags=()

refuse() {
  echo "${0##*/}: $1" >&2
  exit 2
}

# read_options 'NAME...' ARGUMENT...
# Each NAME is a variable of the script's own, which --NAME sets to a whole number.
read_options() {
  local numbers=" timeout $1 " program
  shift
  while (($#)); do
    case $1 in
      -h | --help)
        sed -n '2,/^$/s/^# \{0,1\}//p' "$0"
        cat <<'HELP'
  --address ADDRESS   HOST:PORT or unix://PATH ($TENSIDE_SERVER, else 127.0.0.1:50051)
  --token TOKEN       a bearer token ($TENSIDE_TOKEN, which other users cannot see)
  --tls               connect with TLS
  --timeout SECONDS   each call's deadline (30)
  -- FLAG...          more flags for grpcurl, such as -cacert ca.crt
HELP
        exit
        ;;
      --tls) tls=true ;;
      --)
        flags=("${@:2}")
        break
        ;;
      --address | --token)
        (($# > 1)) || refuse "$1 needs a value"
        if [[ $1 == --address ]]; then address=$2; else TENSIDE_TOKEN=$2; fi
        shift
        ;;
      *)
        [[ $1 == --* && $numbers == *" ${1#--} "* ]] || refuse "unknown option ${1%%=*}; see --help"
        [[ ${2:-} =~ ^[1-9][0-9]*$ ]] || refuse "$1 needs a whole number above 0"
        printf -v "${1#--}" %s "$2"
        shift
        ;;
    esac
    shift
  done
  $tls || flags+=(-plaintext)
  ((BASH_VERSINFO[0] >= 5)) || refuse "needs bash 5 or newer"
  for program in grpcurl jq; do
    command -v "$program" >/dev/null || refuse "needs $program"
  done
}

# call METHOD, with the requests as JSON on standard input. A bare METHOD is TensorService's.
# grpcurl reads the headers' values from the environment, which keeps them out of the process list.
call() {
  local method=$1 headers=()
  [[ $method == */* ]] || method=tenside.v1.TensorService/$method
  [[ -z $TENSIDE_TOKEN ]] || headers+=(-H 'authorization: Bearer ${TENSIDE_TOKEN}')
  [[ -z $TENSIDE_SESSION ]] || headers+=(-H 'tenside-session: ${TENSIDE_SESSION}')
  grpcurl -max-time "$timeout" -expand-headers "${headers[@]}" "${flags[@]}" -d @ \
    "$address" "$method"
}
