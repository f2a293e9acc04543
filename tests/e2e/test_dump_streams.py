"""Ordinary ways of starting a server, and where a copy's output and connections lead."""

import os
import pty
import re
import shlex
import socket
import subprocess
from pathlib import Path

import pytest

from . import tree
from .holding import HOLDER, PYTHON, ask_port, start_holder, value
from .program import PATIENCE_S, Lines, wait_until
from .rig import REFUSED

pytestmark = [pytest.mark.criu, pytest.mark.driver_agnostic]

ANNOUNCE = (
    "open('part', 'w').write(f'{os.getpid()} {it.getsockname()[1]}'); os.rename('part', 'up')"
)
SERVER = shlex.join([*HOLDER, "start()", "it = listen()", ANNOUNCE, "serve(it)"])


def await_server(rig):
    wait_until((rig.folder / "up").exists, "the server is up")
    pid, port = map(int, (rig.folder / "up").read_text().split())
    return rig.adopt(pid), port


def start_in_shell(rig, line):
    rig.spawn("/bin/sh", "-c", line, **PYTHON)
    return await_server(rig)


def test_under_nohup_with_a_log_that_has_grown(rig):
    pid, port = start_in_shell(rig, f"nohup {SERVER} > log 2>&1 &")
    assert ask_port(port) == 1
    rig.json("dump", pid, "--leave-running")
    assert [ask_port(port), ask_port(port)] == [2, 3]
    assert "in use" in rig.error(REFUSED, "restore", "latest")
    rig.end(pid)

    log = rig.folder / "log"
    assert rig.restore("latest")["output"] == str(log)
    assert ask_port(port) == 2
    assert re.findall(r"count (\d)", log.read_text()) == ["1", "2", "3", "2"]


def test_a_log_that_was_deleted_is_made_again(rig):
    pid, port = start_in_shell(rig, f"mkdir logs; {SERVER} >> logs/log &")
    rig.json("dump", pid)
    (rig.folder / "logs/log").unlink()
    (rig.folder / "logs").rmdir()
    rig.restore("latest")
    assert ask_port(port) == 1
    assert (rig.folder / "logs/log").read_text() == "count 1\n"


def test_piped_output_goes_to_a_log_that_is_named(rig):
    pid, port = start_in_shell(rig, f"{SERVER} 2>&1 | cat")
    rig.json("dump", pid)
    output = Path(rig.restore("latest")["output"])  # which would hang, if the copy kept our pipe
    assert ask_port(port) == 1
    assert output.read_text() == "count 1\n"


def test_a_pipeline_is_dumped_with_its_shell(rig):
    shell = rig.spawn("/bin/sh", "-c", f"{SERVER} | tee log", **PYTHON)
    _, port = await_server(rig)
    rig.dump(shell)
    copy = rig.copy_of(shell)
    assert ask_port(port) == 1
    assert copy.read_line() == "count 1\n"


def test_from_a_terminal_to_another(rig):
    def open_terminal(line):
        ours, theirs = pty.openpty()
        with open(theirs) as terminal:
            shell = subprocess.Popen(
                ["setsid", "--ctty", "bash", "--norc", "-i"],
                stdin=terminal,
                stdout=terminal,
                stderr=terminal,
                cwd=rig.folder,
                env=rig.environment | PYTHON | {"HISTFILE": ""},
            )
        rig.adopt(shell.pid)
        os.write(ours, f"{line}\n".encode())
        return Lines(open(ours))

    preload = rig.environment_with([tree.SHIM])["LD_PRELOAD"]
    open_terminal(f"LD_PRELOAD={preload} {SERVER} &")
    pid, port = await_server(rig)
    rig.json("dump", pid)
    screen = open_terminal(f"{tree.SNAPCTL} restore latest")
    wait_until(lambda: re.search(r"as process \d+ ", screen.so_far()), "it is restored")
    rig.adopt(int(re.search(r"as process (\d+)", screen.so_far())[1]))
    assert ask_port(port) == 1
    wait_until(lambda: "count 1" in screen.so_far(), "its output shows")


def test_an_open_connection_lasts_in_the_original_and_is_closed_in_a_copy(rig):
    pid, port = start_in_shell(rig, f"exec {SERVER} > /dev/null")
    with socket.create_connection(("127.0.0.1", port), PATIENCE_S) as connection:
        connection.sendall(b"\n")
        assert connection.recv(100) == b"1\n"
        rig.json("dump", pid, "--leave-running")
        connection.sendall(b"\n")
        assert connection.recv(100) == b"2\n"
        rig.end(pid)
    rig.restore("latest")
    assert ask_port(port) == 2


def test_a_connection_to_a_local_service_is_closed_in_a_copy(rig):
    with socket.create_server(str(rig.folder / "service"), family=socket.AF_UNIX):
        program = start_holder(
            rig, "start()", "it = socket.socket(socket.AF_UNIX); it.connect('service')"
        )
        value(program, "pair = socket.socketpair(); pair[0].send(b'inside')")
        rig.dump(program)
    assert value(rig.copy_of(program), "(it.recv(1) + pair[1].recv(9)).decode()") == "inside"


def test_other_output_files_go_on(rig):
    program = start_holder(rig, "start()", "files = [open('log', 'ab', 0), open('table', 'wb', 0)]")
    write = "[file.write(b'%d' % number) for number in [count()] for file in files]"
    value(program, write)
    rig.dump(program, "--leave-running")
    value(program, write)
    value(program, write)
    program.finish()
    copy = rig.copy_of(program)
    for _ in range(3):
        value(copy, write)
    assert (rig.folder / "log").read_text() == "123234"
    assert (rig.folder / "table").read_text() == "1234"
