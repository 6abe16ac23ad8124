# Installing what ./dev needs, and finding Bazel. Source it from the repository's root.
# shellcheck shell=bash

CACHE=${XDG_CACHE_HOME:-${HOME:-/tmp}/.cache}/ckptd
# shellcheck disable=SC2034 # For the scripts that source this one.
GUEST_ADDRESS=192.0.2.1 GUEST_SECOND_ADDRESS=198.51.100.1
CUFILE=nvidia-cufile==1.15.1.6
NEWER_CUDA=nvidia-cuda-runtime==13.4.92
TORCHTITAN=torchtitan==0.4.0

say() { echo "dev: $*" >&2; }

die() {
  say "$@"
  exit 1
}

as_root() {
  if ((EUID == 0)); then
    "$@"
  elif command -v sudo >/dev/null; then
    sudo "$@"
  else
    die "run this as root, then try again: $*"
  fi
}

update_package_lists() {
  [[ -n ${package_lists_fresh:-} ]] || as_root apt-get update -qq
  package_lists_fresh=1
}

install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    say "this is not Debian; it needs the equivalents of: $*"
    return
  fi
  local package missing=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  say "installing from Debian: ${missing[*]}"
  update_package_lists
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
    -o DPkg::Lock::Timeout=300 "${missing[@]}" >/dev/null
}

# install_from_conda PROGRAM SPEC leaves $CACHE/PROGRAM/bin/PROGRAM, or fails.
install_from_conda() {
  local prefix=$CACHE/$1 client
  [[ -e $prefix/installed ]] && return
  client=$(type -P micromamba mamba conda | head -n 1) || true
  [[ -n $client ]] || return
  say "installing from conda-forge into $prefix: $2"
  rm -rf "$prefix"
  "$client" create -q -y -p "$prefix" --override-channels -c conda-forge "$2" >/dev/null &&
    touch "$prefix/installed"
}

bazel_major() { "$@" --version 2>/dev/null | sed -En 's/^bazel ([0-9]+).*/\1/p'; }

find_bazel() {
  bazel=(bazel)
  bazel_flags=(--noenable_bzlmod)
  [[ $(bazel_major bazel) == 7 ]] && return
  if install_from_conda bazel 'bazel=7'; then
    bazel=(env "JAVA_HOME=$CACHE/bazel/lib/jvm" "$CACHE/bazel/bin/bazel")
  else
    say "no Bazel 7 on PATH or from conda-forge; using Debian's Bazel 4"
    install_packages bazel-bootstrap
    bazel=(/usr/bin/bazel)
    bazel_flags=()
  fi
}

have_cuda() { [[ ${CKPT_CUDA:-} != off ]] && command -v nvcc >/dev/null; }
cuda_root() { realpath "$(dirname "$(realpath "$(command -v nvcc)")")/.."; }

# fetch_header VARIABLE FOLDER PACKAGE FILE exports where a header from NVIDIA's package is.
fetch_header() {
  local folder=$CACHE/$2
  local header=$folder/nvidia/cu13/include/$4
  [[ -z ${!1:-} ]] || return 0
  if [[ ! -e $header ]]; then
    say "installing from PyPI into $folder: $3"
    make_venv && "$CACHE/venv/bin/pip" install -q --no-deps --target "$folder" "$3" || return
  fi
  export "$1=$header"
}

# Not every install of the toolkit has it.
find_cufile() {
  [[ -e $(cuda_root)/include/cufile.h ]] || fetch_header CKPT_CUFILE_HEADER cufile "$CUFILE" cufile.h
}

# The tests' fake driver is built with the first cuda.h that has custom checkpoint storage.
set_up_fake_driver() {
  ! have_cuda || fetch_header CKPT_NEWER_CUDA_HEADER newer_cuda "$NEWER_CUDA" cuda.h
}

set_up_build() {
  mkdir -p "$CACHE"
  install_packages g++ pkgconf protobuf-compiler protobuf-compiler-grpc libabsl-dev libcli11-dev \
    libgmock-dev libgrpc++-dev libgtest-dev libibverbs-dev libprotobuf-dev librdmacm-dev \
    libspdlog-dev libssl-dev liburing-dev libxxhash-dev nlohmann-json3-dev ibverbs-providers \
    iproute2 prometheus-cpp-dev
  find_bazel
  # For a checkout that is about to be deleted, as pip's is: leave no server or outputs behind.
  [[ -z ${CKPT_OUTPUT_BASE:-} ]] || bazel+=(--batch "--output_base=$CKPT_OUTPUT_BASE")
  if have_cuda; then
    (($(nvcc --version | sed -En 's/.*release ([0-9]+).*/\1/p') >= 12)) ||
      die "$(command -v nvcc) is older than CUDA 12; put a newer one on PATH, or set CKPT_CUDA=off"
    find_cufile || say "gds is off: neither the CUDA Toolkit nor PyPI gave a cufile.h"
  else
    say "GPU support is off: nvcc is not on PATH, or CKPT_CUDA is off"
  fi
}

run_bazel() {
  local quiet=()
  [[ -t 2 ]] || quiet=(--show_progress_rate_limit=30)
  "${bazel[@]}" "$1" "${bazel_flags[@]}" "${quiet[@]}" --show_result=0 \
    --disk_cache="$CACHE/actions" "${@:2}"
}

project_files() {
  find . \( -name .git -o -name .cache -o -name dist -o -name __pycache__ \) -prune -o -type f \
    -printf '%P\n' | sort
}

# run_checkout_tests ARGUMENT... is `bazel test` for the targets that tools/bazel/checkout_test.bzl makes.
# A result also depends on the machine's packages and GPUs.
run_checkout_tests() {
  local jobs=$(($(nproc) + 1)) machine
  machine=$(cat tools/requirements.txt <(dpkg-query -W 2>&1) <(nvidia-smi -L 2>/dev/null) | cksum)
  CKPT_FILES=$(project_files) run_bazel test --keep_going "--jobs=$jobs" "--local_cpu_resources=$jobs" \
    "--local_test_jobs=$jobs" --test_env={PATH,HOME,CKPT_CUDA,CUDA_VISIBLE_DEVICES,LD_LIBRARY_PATH} \
    "--test_env=XDG_CACHE_HOME=${CACHE%/*}" "--test_env=CKPT_MACHINE=${machine% *}" "$@"
}

make_venv() {
  [[ -x $CACHE/venv/bin/uv ]] && return
  python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
  python3 -m venv --clear "$CACHE/venv"
  "$CACHE/venv/bin/pip" install -q uv
}

# install_into VENV REQUIREMENT...
install_into() {
  local stamp
  stamp=$1/has-$(cksum <<<"${*:2}" | tr ' ' -)
  [[ -e $stamp ]] && return
  say "installing from PyPI into $1: ${*:2}"
  # uv is several times faster, and only pip knows the machine's pip configuration.
  "$CACHE/venv/bin/uv" pip install -q --python "$1/bin/python" "${@:2}" || "$1/bin/pip" install -q "${@:2}"
  touch "$stamp"
}

# set_up_python NAME... puts those of tools/requirements.txt, or all, into a venv, and that on PATH.
set_up_python() {
  local wanted
  mapfile -t wanted < <(grep -E "^($(IFS='|' && echo "${*/#all/[a-z-]+}"))[=>]" tools/requirements.txt)
  make_venv
  PATH=$CACHE/venv/bin:$PATH
  install_into "$CACHE/venv" "${wanted[@]}"
}

build_wheel() {
  rm -f dist/*.whl
  set_up_python hatchling patchelf
  CKPT_ALREADY_BUILT=1 hatchling build --target wheel --directory dist >/dev/null
}

# The venv's file `wheel` says which one it has.
install_wheel() {
  pip install -q --no-index --no-deps --force-reinstall dist/*.whl
  cat dist/*.whl | sha256sum | cut -c -64 >"$CACHE/venv/wheel"
}

# TorchTitan and transformers need different versions of their dependencies, so it has a venv of its
# own. This puts the wheel there too.
set_up_torchtitan() {
  local venv=$CACHE/torchtitan wanted
  mapfile -t wanted < <(grep -E '^(grpcio|numpy|pytest|pytest-xdist|torch)[=>]' tools/requirements.txt)
  [[ -x $venv/bin/pip ]] || python3 -m venv --clear "$venv"
  install_into "$venv" "$TORCHTITAN" "${wanted[@]}"
  "$venv/bin/pip" install -q --no-index --no-deps --force-reinstall dist/*.whl
}

# unpack_package NAME FOLDER, for one whose install would start a service or change how this boots.
unpack_package() {
  say "unpacking Debian's $1 into $2"
  update_package_lists
  rm -rf "$2"
  mkdir -p "$2"
  (cd "$2" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$1")
  dpkg -x "$2"/*.deb "$2"
  rm "$2"/*.deb
}

# It sets `buildifier`.
set_up_linters() {
  install_packages clang-format-19 clang-tidy-22 libclang-rt-22-dev shellcheck
  set_up_python all
  buildifier=$(command -v buildifier) && return
  install_from_conda buildifier buildifier ||
    die "lint needs buildifier, which Debian lacks: put it, or a conda client, on PATH"
  # shellcheck disable=SC2034 # For the caller.
  buildifier=$CACHE/buildifier/bin/buildifier
}

set_up_promtool() {
  PATH=$PATH:$CACHE/prometheus/usr/bin
  command -v promtool >/dev/null || unpack_package prometheus "$CACHE/prometheus"
}

set_up_minio() {
  PATH=$PATH:$CACHE/minio/bin
  command -v minio >/dev/null || install_from_conda minio minio-server ||
    die "this needs MinIO, which Debian lacks: put it, or a conda client, on PATH"
}

# Debian's own kernel has Soft-RoCE.
set_up_guest() {
  install_packages qemu-system-x86 busybox-static cpio kmod e2fsprogs iproute2 ibverbs-providers \
    nftables tcpdump
  local guest=$CACHE/guest
  [[ -e $guest/unpacked ]] && return
  update_package_lists
  unpack_package "$(apt-cache depends linux-image-amd64 | awk '$1 == "Depends:" { print $2; exit }')" "$guest"
  PATH=$PATH:/usr/sbin:/sbin depmod -b "$guest" "$(basename "$guest"/lib/modules/*)"
  touch "$guest/unpacked"
}

# Prints the IPv4 address of an interface of an RDMA device, or fails.
rdma_address() {
  local interface
  for interface in $(ls /sys/class/infiniband/*/device/net 2>/dev/null || true) \
    $(cat /sys/class/infiniband/*/ports/*/gid_attrs/ndevs/0 2>/dev/null || true); do
    ip -o -4 address show dev "$interface" up 2>/dev/null |
      sed -En 's|.* inet ([0-9.]+)/.*|\1|p' | grep -m 1 . && return
  done
  return 1
}
