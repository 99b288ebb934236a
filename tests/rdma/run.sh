#!/usr/bin/env bash
# Trains over real RDMA verbs, on Soft-RoCE in a QEMU guest: run.sh VENV. See docs/guides/slurm.md.
# The guest has no network card, and sees this machine's files read-only.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
venv=$(cd "${1:?usage: run.sh VENV}" && pwd)
cache=$here/../../build/rdma

for program in qemu-system-x86_64 busybox cpio modprobe rdma dpkg; do
    if ! PATH=$PATH:/usr/sbin command -v "$program" >/dev/null; then
        echo "error: $program is missing. On Debian: apt-get install qemu-system-x86" \
            "busybox-static cpio kmod iproute2 ibverbs-providers" >&2
        exit 1
    fi
done
PATH=$PATH:/usr/sbin

# Debian's kernel has Soft-RoCE. It is unpacked here, not installed.
if [[ ! -d $cache/kernel ]]; then
    mkdir -p "$cache"
    package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2 }')
    (cd "$cache" && apt-get download "$package")
    dpkg --extract "$cache/$package"_*.deb "$cache/partial"
    depmod --basedir "$cache/partial" "${package#linux-image-}"
    mv "$cache/partial" "$cache/kernel"
fi
kernel=$(echo "$cache"/kernel/boot/vmlinuz-*)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work"/initramfs/{bin,host,modules}
cp "$(command -v busybox)" "$work/initramfs/bin"
modprobe --dirname "$cache/kernel" --set-version "${kernel##*/vmlinuz-}" --show-depends --all \
    virtio_pci 9pnet_virtio 9p veth crc32_generic rdma_rxe rdma_ucm |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
    while read -r module; do
        cp "$module" "$work/initramfs/modules"
        echo "${module##*/}" >>"$work/initramfs/modules/order"
    done
cat >"$work/initramfs/init" <<END
#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in \$(cat /modules/order); do insmod /modules/\$module; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
mkdir /host/dev/shm /host/dev/pts
mount -t tmpfs tmpfs /host/dev/shm
mount -t devpts devpts /host/dev/pts
chroot /host /bin/bash ${here@Q}/guest.sh ${venv@Q}
echo "guest status: \$?"
poweroff -f
END
chmod +x "$work/initramfs/init"
(cd "$work/initramfs" && find . | cpio --create --format=newc --quiet) >"$work/initrd"

timeout --foreground 3000 qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 3G -nic none \
    -display none -monitor none -serial stdio -no-reboot -kernel "$kernel" -initrd "$work/initrd" \
    -append "console=ttyS0 quiet panic=-1" \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    </dev/null | tee "$work/console"
grep -q '^guest status: 0' "$work/console"
