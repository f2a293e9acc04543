"""Lets a program that runs under libgpusnap choose the moment of a snapshot, a suspend or a dump.

Any thread may call these. Other threads run on meanwhile, until they call CUDA.
"""

import contextlib
import ctypes
import functools
import operator
import os
import sys
from dataclasses import dataclass

from ._arrays import extent_of

__all__ = [
    "Dumped",
    "Error",
    "NotLoadedError",
    "discard",
    "dump",
    "is_loaded",
    "resume",
    "snapshot",
    "suspend",
    "values",
]

_ID_SIZE = 64
_DUMP_EXIT = 1
_MISSING = 6


class Error(RuntimeError):
    """`code` is the exit code that snapctl gives for such a failure."""

    def __init__(self, code: int, sentence: str):
        super().__init__(code, sentence)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])


class NotLoadedError(Error):
    """The program does not run under the library."""


@dataclass(frozen=True)
class Dumped:
    restored: bool
    """False in the original, and True in a copy."""
    id: str | None
    """The snapshot's; None in a copy."""
    values: dict[str, str]
    """What `snapctl restore --set` gave this copy; empty in the original."""


class _Dumped(ctypes.Structure):
    _fields_ = (("restored", ctypes.c_int), ("id", ctypes.c_char * _ID_SIZE))


def is_loaded() -> bool:
    """Whether the program runs under the library."""
    return hasattr(ctypes.CDLL(None), "gpusnap_dump")


@functools.cache
def _library() -> ctypes.CDLL:
    if not is_loaded():  # loading it now would be too late for it to see CUDA's calls
        raise NotLoadedError(
            _MISSING,
            "this program does not run under gpusnap: start it with `snapctl run`, or with "
            "libgpusnap.so in LD_PRELOAD",
        )
    library = ctypes.CDLL(None)
    library.gpusnap_error.restype = ctypes.c_char_p
    library.gpusnap_values.restype = ctypes.POINTER(ctypes.c_char_p)
    library.gpusnap_discard.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    return library


def _check(status: int) -> None:
    if status:
        raise Error(status, _library().gpusnap_error().decode(errors="replace"))


def _tag_bytes(tag: str | None) -> bytes | None:
    if tag and "\0" in tag:
        raise ValueError("a tag cannot hold a NUL")
    return None if tag is None else os.fsencode(tag)


def snapshot(tag: str | None = None) -> str:
    """Saves this process's GPU state, and returns the snapshot's id."""
    snapshot_id = ctypes.create_string_buffer(_ID_SIZE)
    _check(_library().gpusnap_snapshot(_tag_bytes(tag), snapshot_id))
    return snapshot_id.value.decode()


def suspend() -> None:
    """Frees the GPU. CUDA calls then wait, until resume() or `snapctl resume`."""
    _check(_library().gpusnap_suspend())


def resume() -> None:
    """Takes the GPU back."""
    _check(_library().gpusnap_resume())


def discard(memory: object, size: int | None = None) -> None:
    """Waits for queued work and zeroes device memory, so that snapshots need not store it.

    `memory` is a PyTorch tensor, an array with `__cuda_array_interface__` (CuPy, Numba), or an
    address, which needs a `size` in bytes.
    """
    if size is None:
        address, size = extent_of(memory)
    elif isinstance(memory, int):
        address, size = memory, operator.index(size)
    else:
        raise TypeError("a size goes with an address; to discard a part of an array, slice it")
    if not (0 <= address < 1 << 64 and 0 <= size < 1 << 64):
        raise ValueError(f"{size} bytes at {address:#x} are not a range of memory")
    _check(_library().gpusnap_discard(address, size))


def dump(tag: str | None = None, *, exit: bool = False) -> Dumped:
    """Saves this process and its descendants. Returns here, and again in each restored copy.

    With `exit`, the original ends once the snapshot is durable, so only copies return.
    """
    for stream in (sys.stdout, sys.stderr):  # or each copy would print what they hold
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    dumped = _Dumped()
    flags = _DUMP_EXIT if exit else 0
    _check(_library().gpusnap_dump(_tag_bytes(tag), flags, ctypes.byref(dumped)))
    if dumped.restored:
        return Dumped(restored=True, id=None, values=values())
    return Dumped(restored=False, id=dumped.id.decode(), values={})


def values() -> dict[str, str]:
    """What `snapctl restore --set` gave this copy, however it was dumped."""
    found = {}
    for entry in _library().gpusnap_values():
        if entry is None:
            break
        key, _, value = os.fsdecode(entry).partition("=")
        found[key] = value
    return found
