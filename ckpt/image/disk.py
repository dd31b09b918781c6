"""Large aligned transfers that bypass the page cache, so that an image does not evict the job's own files."""

import errno
import fcntl
import os
from contextlib import suppress

from ckpt.linux import libc
from ckpt.linux.abi import SYNC_FILE_RANGE_WRITE_AND_WAIT


class Disk:
    """A file that uses direct I/O until its file system objects, and then drops what it caches."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._direct = False
        with suppress(OSError):
            self._set_direct(True)

    def _set_direct(self, direct: bool) -> None:
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_DIRECT if direct else 0)
        self._direct = direct

    def _transfer(self, writing: bool, data: memoryview, offset: int) -> int:
        done = 0
        while done < len(data):
            direct = self._direct
            try:
                step = (os.pwritev if writing else os.preadv)(self.descriptor, [data[done:]], offset + done)
            except OSError as error:
                if not direct or error.errno != errno.EINVAL:
                    raise
                self._set_direct(False)
                continue
            if not step:
                break
            done += step
        if not self._direct:
            if writing:
                libc.call("sync_file_range", self.descriptor, offset, done, SYNC_FILE_RANGE_WRITE_AND_WAIT)
            os.posix_fadvise(self.descriptor, offset, done, os.POSIX_FADV_DONTNEED)
        return done

    def write(self, data: memoryview, offset: int) -> None:
        if self._transfer(True, data, offset) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def read(self, into: memoryview, offset: int) -> int:
        return self._transfer(False, into, offset)

    def reserve(self, offset: int, size: int) -> None:
        """Direct writes that extend a file queue behind one another; writes into reserved space do not."""
        if self._direct:
            with suppress(OSError):
                libc.call("fallocate", self.descriptor, 0, offset, size)
