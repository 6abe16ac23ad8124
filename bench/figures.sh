# What the benchmark scripts share: a server, rates over rounds, and their targets.
# shellcheck shell=bash

source tools/server.sh

ROUNDS=${ROUNDS:-5}
declare -A samples
export all_met=true # A benchmark ends with this as its status.

# serve_scratch BIN DIR [FLAG...] starts a ckptd in a new folder under DIR, `work`. Both go at the
# exit, and so does `helper_pid`.
serve_scratch() {
  work=$(mktemp -d -p "$2")
  trap 'kill_now server_pid helper_pid; rm -rf "$work"' EXIT
  start_server "$1/ckptd" "$work" 127.0.0.1 "${@:3}"
}

# record NAME GB_PER_S
record() {
  if [[ ! $2 =~ ^[0-9.e-]+$ ]]; then
    echo "no figure for $1" >&2
    return 1
  fi
  samples[$1]+="$2,"
}

median() { jq -n "[${samples[$1]%,}] | sort | (.[(length - 1) / 2 | floor] + .[length / 2 | floor]) / 2"; }

show() {
  local name
  for name in "$@"; do
    printf '  %-26s %.3g GB/s (%.3g to %.3g)\n' "$name" "$(median "$name")" \
      "$(jq -n "[${samples[$name]%,}] | min")" "$(jq -n "[${samples[$name]%,}] | max")"
  done
}

# verdict WHAT VALUE OPERATOR TARGET
verdict() {
  local outcome
  outcome=$(jq -rn "if $2 $3 $4 then \"met\" else \"MISSED\" end")
  printf '  %s: %.4g, target %s %s: %s\n' "$1" "$2" "$3" "$4" "$outcome"
  [[ $outcome == met ]] || all_met=false
}

# compare NAME BASELINE TARGET
compare() { verdict "$1 / $2" "$(jq -n "$(median "$1") / $(median "$2") * 100 | round / 100")" '>=' "$3"; }

# record_ckpt CKPT URL TRANSPORT MIB records one save and one restore.
record_ckpt() {
  local result
  result=$("$1" bench "$2" --transport "$3" --only store --memory host --size "$4MiB" --repeat 1 --json 2> >(cat >&2))
  record "durable save" "$(jq .save_gb_per_s.median <<<"$result")"
  record "restore" "$(jq .restore_gb_per_s.median <<<"$result")"
}

# seconds COMMAND... prints how long it took.
seconds() {
  local start=$EPOCHREALTIME
  "$@" >/dev/null || return
  jq -n "$EPOCHREALTIME - $start"
}

# make_model FILE MIB writes a safetensors file of random tensors of 32 MiB.
make_model() {
  local header
  header=$(jq -cn "[range($2 / 32) | {key: \"t\(.)\", value: {dtype: \"BF16\", shape: [4096, 4096],
    data_offsets: [. * 33554432, (. + 1) * 33554432]}}] | from_entries")
  {
    printf '\xf8\xff\0\0\0\0\0\0%-65528s' "$header"
    head -c "$2M" /dev/urandom
  } >"$1"
  sync "$1"
}
