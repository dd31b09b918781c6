"""Open files in /proc and /sys still work, and those about this process are about the restarted one."""

import os

from check import hold, passed

paths = ("/proc/self/comm", f"/proc/self/task/{os.getpid()}/stat", "/proc/meminfo", "/sys/devices/system/cpu/online")
name, stat, memory, cpus = (os.open(path, os.O_RDONLY) for path in paths)
own = os.open("/proc/self", os.O_RDONLY | os.O_DIRECTORY)
assert os.read(memory, 3) == b"Mem"
info = os.open(f"/proc/self/fdinfo/{memory}", os.O_RDONLY)
hold()
assert os.read(info, 7) == b"pos:\t3\n"
with open("/proc/self/comm", "w") as file:
    file.write("renamed")
assert os.read(name, 99) == os.read(os.open("comm", os.O_RDONLY, dir_fd=own), 99) == b"renamed\n"
assert b"(renamed)" in os.read(stat, 99)
assert os.read(memory, 5) == b"Total"
assert os.read(cpus, 1).isdigit()
passed()
