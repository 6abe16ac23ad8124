#!/usr/bin/env bash
# run.sh CKPT ACCEPT URL is the acceptance run. It exits with 0 if all passed, with 1 if anything failed,
# and with 5 if nothing failed, but no NIC read a GPU's memory.
set -uo pipefail
ckpt=$1 accept=$2 url=${3%/}
# More than the largest window that is registered at once.
mib=${CKPT_ACCEPT_MIB:-1280}
report=${CKPT_ACCEPT_REPORT:-hardware-report.txt}

# show COMMAND... describes the machine, where it has that program.
show() {
  command -v "$1" >/dev/null || return 0
  printf '\n== %s\n' "$*"
  "$@"
}

# Prints the paths that both ends have, by doctor's findings.
paths_in() {
  awk '/^[A-Z]/ { trials = /^Trial/ }
    !trials && $1 == "ok" { has[$2] }
    trials && $1 != "note" && $2 ~ /^(shm|rdma|tcp|gds)$/ && !/does not offer/ {
      print $2
      if ($2 == "rdma" && "dma-buf" in has) print "dma-buf"
      if ($2 == "rdma" && "peermem" in has) print "peermem"
    }' <<<"$1"
}

run() {
  local findings failed=0 paths
  echo "ckpt $("$ckpt" --version), on $(date -u +%F), against $url"
  show uname -srm
  show nvidia-smi --query-gpu=name,driver_version,pci.bus_id --format=csv
  show nvidia-smi topo -m
  show rdma link

  printf '\n== ckpt doctor\n'
  findings=$("$ckpt" doctor "$url") || failed=1
  echo "$findings"
  mapfile -t paths < <(paths_in "$findings")
  if ((${#paths[@]} > 0)); then
    printf '\n== two saves and restores of %s MiB each, by path and kind of memory\n' "$mib"
    "$accept" "$url" "$mib" "${paths[@]}" || failed=1
    printf '\n== ckpt bench\n'
    "$ckpt" bench "$url" --size "${mib}MiB" || failed=1
  fi

  echo
  if ((failed)); then
    echo "FAILED: see the lines above that say problem or FAILED."
    return 1
  elif [[ ${paths[*]} != *dma-buf* && ${paths[*]} != *peermem* ]]; then
    echo "INCOMPLETE: all that was tried works, but GPUDirect RDMA takes a GPU here, and a NIC at both ends."
    return 5
  fi
  echo "PASSED: GPU memory goes to the server and back by GPUDirect RDMA."
}

run 2>&1 | tee "$report"
status=$?
echo "The report is in $report. It has this host's addresses and devices, and no token."
exit "$status"
