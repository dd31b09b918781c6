#!/busybox sh
# The guest's first process: mounts what the host shares, then runs each line that arrives on the console.
set -e
/busybox mkdir -p /bin /guest
/busybox --install -s /bin
for module in /*.ko; do insmod "$module"; done

share() {
    mkdir -p "/guest$2"
    mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000,$3" "$1" "/guest$2"
}
share root / ro,cache=loose
mount -t proc proc /guest/proc
mount -t sysfs sysfs /guest/sys
mount -t devtmpfs devtmpfs /guest/dev
mkdir /guest/dev/shm /guest/dev/pts
mount -t devpts devpts /guest/dev/pts
for directory in tmp run dev/shm; do mount -t tmpfs tmpfs /guest/$directory; done
ln -s /proc/self/fd /guest/dev/fd
ln -s fd/0 /guest/dev/stdin
ln -s fd/1 /guest/dev/stdout
ln -s fd/2 /guest/dev/stderr
share site /run/site ro,cache=loose
share ckpt /run/ckpt ro,cache=loose
share shared "$SHARED" cache=mmap
ip link set lo up
stty -echo

# The kernel refuses a user namespace to a process that is merely chrooted, so the root must really move.
cd /guest
mount --move . /
exec chroot . /bin/sh -c 'while echo "guest-status $?"; read -r line; do eval "$line"; done'
