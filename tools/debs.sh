#!/usr/bin/env bash
# Makes the two Debian packages in dist/, from what the build and the wheel have left there.
set -euo pipefail
source tools/setup.sh
install_packages dpkg-dev unzip
umask 022

version=$(dist/bin/ckptd --version)
architecture=$(dpkg --print-architecture)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# fill SOURCE TARGET [NAME VALUE]... copies a text file, with values for its @NAME@.
fill() {
  local text target=$2
  text=$(<"$1")
  set -- VERSION "$version" "${@:3}"
  while (($# > 0)); do
    text=${text//@$1@/"$2"}
    shift 2
  done
  install -D -m 644 /dev/stdin "$target" <<<"$text"
}

# pack NAME BINARY... makes $work/NAME a package that depends on what those binaries link.
pack() {
  local root=$work/$1 libraries
  mkdir -p "$work/debian"
  touch "$work/debian/control"
  cp -r "deploy/debian/$1" "$root/DEBIAN"
  chmod -R go-w,go+rX "$root"
  libraries=$(cd "$work" && dpkg-shlibdeps -O --warnings=0 --ignore-missing-info "${@:2}")
  fill "deploy/debian/$1/control" "$root/DEBIAN/control" ARCHITECTURE "$architecture" \
    LIBRARIES "${libraries#*=}" SIZE "$(du -sk "$root" | cut -f 1)"
  dpkg-deb --root-owner-group -Zzstd -z3 --build "$root" dist >/dev/null
}

# The programs use Debian's libraries, and so get its security updates.
server() {
  local root=$work/ckptd
  install -D -s -t "$root/usr/bin" dist/bin/{ckptd,ckpt}
  install -D -m 644 -t "$root/etc/ckptd" deploy/ckptd.conf
  install -D -m 644 -t "$root/lib/systemd/system" deploy/ckptd.service
  mkdir -p "$root/usr/share/doc/ckptd"
  cp -r --parents README.md docs deploy/{ckptd.*,kubernetes,monitoring,slurm} "$root/usr/share/doc/ckptd"
  pack ckptd "$root"/usr/bin/*
}

# The library shares a process with others, so it takes the wheel's renamed copies.
library() {
  local root=$work/libckpt native=$work/wheel/_ckptd_native libraries private file
  libraries=$root/usr/lib/$(dpkg-architecture -qDEB_HOST_MULTIARCH)
  unzip -q dist/*.whl '_ckptd_native/*' -d "$work/wheel"
  mapfile -t private < <(ldd "$native/lib/libckpt.so.1" | awk '$1 ~ /^ckptd_/ { print $3 }')
  install -D -m 644 -t "$root/usr/lib/ckptd/lib" "${private[@]}"
  ! have_cuda || install -m 644 -t "$root/usr/lib/ckptd/lib" "$native/lib/libckpt_run.so"
  install -D -m 644 "$native/lib/libckpt.so.1" "$libraries/libckpt.so.1"
  ln -s libckpt.so.1 "$libraries/libckpt.so"
  # Bazel loads it through a link, where $ORIGIN is another folder.
  # shellcheck disable=SC2016
  patchelf --set-rpath '$ORIGIN/../ckptd/lib:/usr/lib/ckptd/lib' "$libraries/libckpt.so.1"
  install -D -m 644 -t "$root/usr/include/ckpt" dist/include/ckpt/*
  install -D -m 644 -t "$root/usr/share/doc/libckpt/licenses" "$native"/licenses/*
  fill deploy/library/ckpt.pc "$libraries/pkgconfig/ckpt.pc"
  for file in deploy/library/*.cmake; do fill "$file" "$libraries/cmake/ckpt/${file##*/}"; done
  pack libckpt "$libraries/libckpt.so.1" "$root"/usr/lib/ckptd/lib/*
}

server
library
