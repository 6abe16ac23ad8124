#!/usr/bin/env bash
# run.sh COMMAND... runs the command in an emulated guest that has two Soft-RoCE devices, and exits as
# it does. The guest sees this machine's files read-only, has an NVMe disk at $TMPDIR, and has no
# network card, so nothing leaves it. set_up_guest must have run.
# GUEST_DISK keeps the disk in that file for the next run, and GUEST_PID_FILE gets QEMU's id.
set -euo pipefail
source tools/setup.sh
PATH=$PATH:/usr/sbin:/sbin

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/initramfs
mkdir -p "$root"/{bin,dev,host,job,modules} "$work/job"
cp /bin/busybox "$root/bin/"
cp tools/guest/init "$root/"

# Numbered, so that each is loaded after those that it needs.
count=100
for module in $(modprobe -d "$CACHE/guest" -S "$(basename "$CACHE"/guest/lib/modules/*)" \
  --show-depends -a virtio_pci 9pnet_virtio 9p crc32_generic crc32c_generic rdma_rxe rdma_ucm \
  dummy veth nf_tables unix_diag inet_diag tcp_diag udp_diag af_packet_diag netlink_diag nvme ext4 | awk '$1 == "insmod" && !seen[$2]++ { print $2 }'); do
  cp "$module" "$root/modules/$((count++))-${module##*/}"
done
(cd "$root" && find . | cpio --quiet -o -H newc) >"$work/initramfs.cpio"
disk=${GUEST_DISK:-$work/disk}
[[ -e $disk ]] || mkfs.ext4 -q -E lazy_itable_init=0,lazy_journal_init=0 "$disk" 2G >/dev/null

cat >"$work/job/script" <<END
set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/dev/scratch XDG_STATE_HOME=/dev/scratch/state
ip link set lo up
for nic in 0:$GUEST_ADDRESS 1:$GUEST_SECOND_ADDRESS; do
  ip link add d\${nic%:*} mtu 9000 type dummy
  ip address add \${nic#*:}/24 dev d\${nic%:*}
  ip link set d\${nic%:*} up
  rdma link add rxe\${nic%:*} type rxe netdev d\${nic%:*}
done
ulimit -l unlimited
cd $(printf %q "$PWD")
exec $(printf '%q ' "$@")
END

# The command's output comes by the second serial port, apart from the kernel's. Now and then the
# emulated kernel locks up while it boots. It then panics, and is started again.
for _ in 1 2 3; do
  timeout --foreground "${GUEST_SECONDS:-900}" qemu-system-x86_64 \
    -accel tcg -cpu max -smp 2 -m 2G -nodefaults -display none -no-reboot -nic none \
    -kernel "$CACHE"/guest/boot/vmlinuz-* -initrd "$work/initramfs.cpio" \
    -append 'console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests softlockup_panic=1' \
    -serial "file:$work/console" -serial stdio -pidfile "${GUEST_PID_FILE:-$work/pid}" \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    -virtfs "local,path=$work/job,mount_tag=job,security_model=none" \
    -drive "file=$disk,if=none,id=disk,format=raw,cache=unsafe" \
    -device nvme,drive=disk,serial=scratch </dev/null || true
  [[ ! -e $work/job/started ]] || break
done

if [[ ! -s $work/job/status ]]; then
  tail -n 40 "$work/console" >&2 || true
  die "the Soft-RoCE guest did not start, or did not finish in time"
fi
exit "$(<"$work/job/status")"
