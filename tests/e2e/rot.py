"""Silent damage to a store."""

import os
from pathlib import Path

from .tree import CHUNK


class Rot:
    """One byte from the middle of `content`, in whichever of the files holds it."""

    def __init__(self, files: list[Path], content: bytes):
        sample = content[5 * CHUNK + 100 :][:64]
        self.offset, self.pack = max((path.read_bytes().find(sample), path) for path in files)
        assert self.offset >= 0
        self.pack.chmod(0o600)

    def flip(self) -> None:
        """Damages the byte, or puts it back, and leaves the file's times alone."""
        before = self.pack.stat()
        with self.pack.open("r+b") as pack:
            byte = os.pread(pack.fileno(), 1, self.offset)[0]
            os.pwrite(pack.fileno(), bytes([byte ^ 0x10]), self.offset)
        os.utime(self.pack, ns=(before.st_atime_ns, before.st_mtime_ns))
