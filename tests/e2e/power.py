"""A model of a disk that loses power. A file's bytes are safe once it is synced, and a name once
its folder is. Of all the rest, any part may arrive, in any order."""

import os
import random
import socket
import stat
import struct
import threading
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

from . import tree

WATCHER = tree.PROGRAMS / "libdisk_watcher.so"
BLOCK = 4096


class Node:
    """Held open, so that it can be read after its deletion, and its number is not reused."""

    def __init__(self, fd):
        self.fd = fd
        self.is_folder = stat.S_ISDIR(os.fstat(fd).st_mode)
        self.synced = {} if self.is_folder else b""


def lose(safe, written):
    return safe


def spoil(safe, written):
    """The hardest to see: the size, the time and a pack's table all stay right."""
    at = len(written) // 3
    return written[:at] + bytes(byte ^ 0xFF for byte in written[at : at + 64]) + written[at + 64 :]


def keep(safe, written):
    return written


def fates(source):
    """Each says whether a change to a folder's names arrives, and what becomes of new bytes."""

    def tear(safe, written):
        blocks = (written[at : at + BLOCK] for at in range(0, len(written), BLOCK))
        torn = b"".join(source.choice([block, block, bytes(len(block))]) for block in blocks)
        return source.choice([safe, written, torn, written[: len(written) // 2]])

    return {
        "nothing arrives": (lambda folder: False, lose),
        "only names arrive": (lambda folder: True, lose),
        "bytes are spoilt": (lambda folder: True, spoil),
        "all but packs/ arrives": (lambda folder: folder.name != "packs", keep),
        "all but snapshots/ arrives": (lambda folder: folder.name != "snapshots", keep),
        "some of each arrives": (lambda folder: source.random() < 0.7, tear),
    }


class Disk:
    """Follows a folder that starts empty. It ignores the syncs of paths that match `deaf_to`."""

    def __init__(self, path, deaf_to=None):
        path.mkdir(mode=0o700)
        self.path, self._deaf_to = path, deaf_to
        self._nodes, self._lock, self._wrecks = {}, threading.Lock(), None
        self._fates = fates(random.Random(0))
        self._root = self._node_at(path)
        self.name = uuid.uuid4().hex
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self.name}")
        self._listener.listen()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        for node in self._nodes.values():
            os.close(node.fd)

    def _node_at(self, path, folder=None):
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK, dir_fd=folder)
        node = self._nodes.setdefault(os.fstat(fd).st_ino, Node(fd))
        if node.fd != fd:
            os.close(fd)
        return node

    def _now(self, node):
        if not node.is_folder:
            return os.pread(node.fd, os.fstat(node.fd).st_size, 0)
        entries = {}
        for name in os.listdir(node.fd):
            with suppress(FileNotFoundError):
                entries[name] = self._node_at(name, node.fd)
        return entries

    def _sync(self, link):
        path = link.readlink()
        if path.is_relative_to(self.path) and not (self._deaf_to and path.match(self._deaf_to)):
            node = self._node_at(link)
            node.synced = self._now(node)

    def _watch(self):
        while True:
            try:
                caller, _ = self._listener.accept()
            except OSError:
                return
            with caller, self._lock, suppress(FileNotFoundError, struct.error):  # it was killed
                pid, fd = struct.unpack("2i", caller.recv(8))
                if self._wrecks is not None:
                    self._cut(self._wrecks)
                if fd >= 0:
                    self._sync(Path(f"/proc/{pid}/fd/{fd}"))

    def _remains(self, folder, path, fate):
        """Gives each path that is left, and for a file its bytes and its mtime."""
        arrives, harm = fate
        now = self._now(folder)
        for name in sorted(now | folder.synced):
            node = (now if arrives(path) else folder.synced).get(name)
            if node and node.is_folder:
                yield path / name, None, None
                yield from self._remains(node, path / name, fate)
            elif node:
                written = self._now(node)
                left = node.synced if written == node.synced else harm(node.synced, written)
                yield path / name, left, os.fstat(node.fd).st_mtime_ns

    def _cut(self, wrecks):
        for name, fate in self._fates.items():
            wrecks.setdefault(tuple(self._remains(self._root, Path(), fate)), name)
        return wrecks

    def wrecks(self):
        """What a cut could leave now, each with the name of its fate."""
        with self._lock:
            return self._cut({})

    @contextmanager
    def cut_at_every_step(self):
        wrecks = self._wrecks = {}
        try:
            yield wrecks
        finally:
            with self._lock:
                self._wrecks = None


def unpack(wreck, folder):
    folder.mkdir(mode=0o700)
    for path, content, mtime_ns in wreck:
        if content is None:
            (folder / path).mkdir(mode=0o700)
        else:
            (folder / path).write_bytes(content)
            os.utime(folder / path, ns=(mtime_ns, mtime_ns))
