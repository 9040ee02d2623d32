#!/usr/bin/env bash
# Usage: boot.sh ROOT FOLDER KUBERNETES ADDRESS CGROUP_OPTION...
# Process 1 of the node. It starts in new namespaces of every kind, and gives them a root of their
# own. All that the node writes goes to FOLDER.
set -euo pipefail
((BASHPID == 1)) || exit 2
base=$1 folder=$2 kubernetes=$3 address=$4

cd "$folder"
mkdir root changes overlay state
mount -t overlay -o "lowerdir=$base,upperdir=changes,workdir=overlay" overlay root
cd root

# The engines stack overlays here, which cannot lie on another.
mount --bind "$folder/state" var/lib
mount --bind "$folder/mnt" mnt
mount --bind -o ro "$kubernetes" usr/local
mount -t tmpfs tmpfs run

mount -t tmpfs -o mode=755 tmpfs dev
cp --archive /dev/{null,zero,full,random,urandom,tty,fd,stdin,stdout,stderr} dev
mkdir dev/shm
mkfifo dev/kmsg

# Only the network's sysctls belong to a namespace. The kubelet insists on writing six others.
mount -t proc proc proc
for group in proc/sys/*; do
  [[ $group == */net ]] || mount --bind -o ro "$group" "$group"
done
for name in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
  cat "proc/sys/$name" >"run/${name##*/}"
  mount --bind "run/${name##*/}" "proc/sys/$name"
done

mount -t sysfs -o ro sysfs sys
mount -t tmpfs tmpfs sys/fs/cgroup
for option in "${@:5}"; do
  mkdir "sys/fs/cgroup/${option#name=}"
  mount -t cgroup -o "$option" cgroup "sys/fs/cgroup/${option#name=}"
done

pivot_root . media
export PATH=/usr/sbin:/usr/bin
umount --lazy /media
mount --make-rshared /

hostname node
printf '127.0.0.1 localhost\n%s node\n' "$address" >/etc/hosts
: >/etc/resolv.conf
ip link set lo up
ip link add node0 up type bridge
ip address add "$address/32" dev node0

touch /mnt/booted
# The kubelet's read of /dev/kmsg needs a writer.
exec tini -- sleep infinity 3<>/dev/kmsg
