# Starting and killing a ckptd, for the demo and the benchmarks.
# shellcheck shell=bash

# await_line PATTERN FILE PID waits until the process has written such a line to the file.
await_line() {
  local deadline=$((SECONDS + 300))
  until grep -qs "$1" "$2"; do
    if ((SECONDS > deadline)) || ! kill -0 "$3" 2>/dev/null; then
      grep -qs "$1" "$2" && return
      cat "$2" >&2
      return 1
    fi
    sleep 0.05
  done
}

# start_server CKPTD DIR HOST [FLAG...] keeps its store and log in DIR, and sets `server_pid` and
# `server_url`.
start_server() {
  local flags=(--data-dir "$2/store" --listen "$3:0" "${@:4}")
  [[ $3 == 127.* ]] || flags+=(--insecure)
  mkdir -p "$2/store"
  : >"$2/ckptd.log"
  "$1" "${flags[@]}" >>"$2/ckptd.log" 2>&1 &
  server_pid=$!
  await_line '^listening on ' "$2/ckptd.log" "$server_pid"
  # shellcheck disable=SC2034 # For the caller.
  server_url=ckpt://$(sed -n 's/^listening on //p' "$2/ckptd.log")
}

# kill_now VARIABLE... sends SIGKILL to the processes whose ids they hold, and empties them.
kill_now() {
  local name pids=()
  for name in "$@"; do
    [[ -z ${!name:-} ]] || pids+=("${!name}")
    printf -v "$name" ''
  done
  ((${#pids[@]} == 0)) || { kill -KILL "${pids[@]}" || true; wait "${pids[@]}" || true; } 2>/dev/null
}
