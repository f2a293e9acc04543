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
        flip_bit(self.pack, self.offset)


def flip_bit(path: Path, offset: int = 100) -> None:
    before = path.stat()
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 0x10]), offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
