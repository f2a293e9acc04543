"""No caller reaches another's dumps, alters its own, or steers the agent."""

import ctypes
import shutil

import pytest

from e2e.agent.host import ALICE, BOB
from e2e.holding import value
from e2e.rig import DAMAGED, DONE, MISSING, REFUSED, USAGE

pytestmark = [pytest.mark.criu, pytest.mark.driver_agnostic]


def test_one_owner_reaches_nothing_of_anothers(host, alice):
    host.stores.chmod(0o755)  # as an administrator may have made it
    bob = host.user(BOB)
    program = alice.hold()
    dump = alice.dump(program, "--tag", "warm", "--leave-running")["id"]

    assert "may not trace" in bob.error(REFUSED, "dump", program.pid)
    assert bob.listed() == []
    for command in "show", "restore", "forget":
        bob.error(MISSING, command, dump)
    assert bob.ask_agent({"command": "restore", "id": dump})["outcome"] == MISSING
    bob.ask_agent({"command": "forget", "id": dump})
    assert bob.run_snapctl("list", "--store", host.store_of(ALICE)).returncode != DONE
    sideways = f"use=os.listdir(os.open('../../user-{ALICE}/store', os.O_RDONLY, dir_fd=store))"
    assert bob.ask_agent({"command": "open"}, sideways)["used"] == "PermissionError"
    assert alice.listed() == [dump]
    assert value(program, "count()") == 1


def test_an_owner_can_read_a_dump_but_not_plant_or_alter_one(host, alice):
    dump = alice.dump_of()
    opening = "use=os.open('snapshots/{}.snapshot', {}, dir_fd=store) > 0"
    for name, flags, outcome in (
        (dump, "os.O_RDONLY", "True"),
        (dump, "os.O_WRONLY", "PermissionError"),
        ("0" * 16, "os.O_WRONLY | os.O_CREAT", "PermissionError"),
    ):
        assert alice.ask_agent({"command": "open"}, opening.format(name, flags))["used"] == outcome

    shutil.copytree(host.store_of(), alice.folder / "mine")
    assert "takes no --store" in alice.error(REFUSED, "restore", dump, "--store", "mine")
    alice.json("forget", dump)
    assert "takes no other" in alice.error(REFUSED, "restore", dump, GPUSNAP_STORE="mine")


def checksum(data):
    class Hash(ctypes.Structure):
        _fields_ = [("low", ctypes.c_uint64), ("high", ctypes.c_uint64)]

    function = ctypes.CDLL("libxxhash.so.0").XXH3_128bits
    function.restype = Hash
    return bytes(function(data, ctypes.c_size_t(len(data))))


def test_a_dump_whose_seal_is_broken_is_not_restored(host, alice):
    """Another seal stands in for a chunk that was forged under the same XXH3."""
    dump = alice.dump_of()
    path = host.store_of() / f"snapshots/{dump}.snapshot"
    body = path.read_bytes()[:-16]
    assert body[-72:-64] == bytes([28, 0, 0, 0, 64, 0, 0, 0])
    body = body[:-64] + b"0" * 64
    path.write_bytes(body + checksum(body))
    assert "sealed" in alice.error(DAMAGED, "restore", dump)


def test_nothing_that_steers_root_is_taken_from_a_caller(host, alice):
    program = alice.hold()
    marker = host.folder / "ran"
    script = alice.folder / "program"
    script.write_text(f"#!/bin/sh\ntouch {marker}\n")
    script.chmod(0o755)
    assert "--criu" in alice.error(REFUSED, "dump", program.pid, "--criu", script)
    assert "--from" in alice.error(REFUSED, "restore", "warm", "--from", alice.folder)
    for key in "store", "criu", "remote", "rclone":
        answer = alice.ask_agent({"command": "dump", "pid": program.pid, key: str(script)})
        assert answer["outcome"] == REFUSED and key in answer["error"]

    settings = {"GPUSNAP_CRIU": script, "GPUSNAP_RCLONE": script, "GPUSNAP_STORE": alice.folder}
    assert alice.json("dump", program.pid, **settings)["store"] == str(host.store_of())
    assert value(alice.copy("latest", **settings), "count()") == 1
    assert not marker.exists()


def test_a_request_is_bounded_and_comes_from_its_connection(alice):
    for request, how, outcome in (
        ({"command": "open"}, ["long"], USAGE),
        ({"command": "open"}, ["bare"], USAGE),
        ({"command": "open"}, ["parent"], REFUSED),
        ({"command": "prune"}, [], REFUSED),
        ({"command": "forget", "id": "../../../../etc/"}, [], USAGE),
        ({"command": "dump", "pid": 1, "timeout_ms": 1 << 40}, [], USAGE),
        ("[", [], REFUSED),
    ):
        assert alice.ask_agent(request, *how)["outcome"] == outcome, request


# Has the library's replies name another object log than the one that it has stored.
MISNAMING = """
libc, word, N = ctypes.CDLL('libc.so.6'), ctypes.c_uint64.from_address, ctypes.c_long
LOG_HASH_AT, REPLY_SIZE = 3048, 7800
spoil = lambda at: word(at).value and ctypes.memset(at, 1, 8) and os.makedirs('lied', exist_ok=True)
edit = lambda part: word(part + 8).value == REPLY_SIZE and spoil(word(part).value + LOG_HASH_AT)
send = lambda fd, it, flags: edit(word(it + 16).value) or libc.sendmsg(fd, N(it), flags)
hook = ctypes.CFUNCTYPE(N, ctypes.c_int, N, ctypes.c_int)(send)
real, ours = (ctypes.cast(it, ctypes.c_void_p).value for it in (libc.sendmsg, hook))
pair = socket.socketpair(); pair[0].sendmsg([b'a']); maps = open('/proc/self/maps').readlines()
last = max(i for i, it in enumerate(maps) if 'libgpusnap' in it)  # its variables are in the next
spans = [[int(end, 16) for end in it.split()[0].split('-')] for it in maps[last : last + 2]]
entry = next(at for span in spans for at in range(*span, 8) if word(at).value == real)
word(entry).value = ours
"""


def test_a_dump_names_only_the_object_log_that_the_worker_has_read(alice):
    """A push follows it, and outside the caller's control groups."""
    dump = alice.dump_of(*MISNAMING.strip().splitlines())
    assert (alice.folder / "lied").exists()
    alice.json("verify", dump)
