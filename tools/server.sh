# Starting and killing ckptd, etcd and MinIO, for the demo and the benchmarks.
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

# Prints a TCP port that nothing here listens on.
free_port() {
  local port=$((20000 + RANDOM % 10000))
  while is_listening "$port"; do port=$((port + 1)); done
  echo "$port"
}

is_listening() { grep -qsi ":$(printf %04x "$1") [0:]* 0A " /proc/net/tcp /proc/net/tcp6; }

# start_etcd DIR starts one on loopback, and sets `etcd_pid` and `etcd_address`.
start_etcd() {
  etcd_address=127.0.0.1:$(free_port)
  etcd --data-dir "$1/etcd" --listen-peer-urls http://127.0.0.1:0 \
    --{listen,advertise}-client-urls="http://$etcd_address" >"$1/etcd.log" 2>&1 &
  etcd_pid=$!
  await_line 'serving .*client' "$1/etcd.log" "$etcd_pid"
}

# start_minio DIR starts one on loopback, sets `minio_pid`, and gives rclone the remote s3:bucket.
start_minio() {
  local address
  address=127.0.0.1:$(free_port)
  unset "${!AWS_@}" "${!RCLONE_@}"
  export MINIO_{UPDATE,BROWSER}=off AWS_EC2_METADATA_DISABLED=true RCLONE_CONFIG=/dev/null \
    {MINIO_ROOT_USER,RCLONE_CONFIG_S3_ACCESS_KEY_ID}=bench \
    {MINIO_ROOT_PASSWORD,RCLONE_CONFIG_S3_SECRET_ACCESS_KEY}=benchmark RCLONE_CONFIG_S3_TYPE=s3 \
    RCLONE_CONFIG_S3_PROVIDER=Minio RCLONE_CONFIG_S3_ENDPOINT="http://$address"
  minio server --address "$address" --certs-dir "$1/certs" "$1/minio" >"$1/minio.log" 2>&1 &
  minio_pid=$!
  await_line '^API: ' "$1/minio.log" "$minio_pid"
  rclone mkdir s3:bucket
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

# check_nothing_lost TRAIN_LOG CHECK_LOG, of examples/train.
check_nothing_lost() {
  local promised restored
  promised=$(sed -En 's/^step ([0-9]+) is durable.*/\1/p' "$1" | tail -n 1)
  restored=$(sed -En 's/^restored step ([0-9]+).*/\1/p' "$2")
  ((restored < promised)) || return 0
  echo "step $promised was reported durable, and is lost" >&2
  return 1
}
