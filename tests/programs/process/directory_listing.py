"""A listing that is half read goes on where it was."""

import os

from check import hold, passed

names = [f"{number:0100}" for number in range(1000)]  # several buffers of readdir
os.mkdir("folder")
for name in names:
    os.mknod(f"folder/{name}")
listing = os.scandir("folder")
seen = [next(listing).name for _ in range(400)]
hold()
assert sorted(seen + [entry.name for entry in listing]) == names
passed()
