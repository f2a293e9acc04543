"""Ordinary ways of starting a server, and where a copy's output and connections lead."""

import os
import pty
import re
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from e2e import tree
from e2e.holding import HOLDER, PYTHON, ask_port, start_holder, value
from e2e.program import PATIENCE_S, Lines, wait_until
from e2e.rig import REFUSED, RETRY

pytestmark = [pytest.mark.criu, pytest.mark.driver_agnostic]

ANNOUNCE = (
    "open('part', 'w').write(f'{os.getpid()} {it.getsockname()[1]}'); os.rename('part', 'up')"
)
SERVING = ["start()", "it = listen()", ANNOUNCE, "serve(it)"]
SERVER = shlex.join([*HOLDER, *SERVING])
OUTPUTS = [("table", "wb"), ("state", "w+b"), ("journal", "a+b")]


def contents(rig, pattern):
    return [path.read_text() for path in sorted(rig.folder.glob(pattern))]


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


def test_a_copy_in_the_background_does_not_depend_on_a_terminal(rig):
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
    wait_until(lambda: "To suspend it" in screen.so_far(), "it is restored")
    rig.adopt(int(re.search(r"as process (\d+)", screen.so_far())[1]))
    assert ask_port(port) == 1
    assert Path(re.search(r"output goes to (.*)", screen.so_far())[1]).read_text() == "count 1\n"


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


def test_what_was_written_since_the_dump_is_set_aside(rig):
    program = start_holder(rig, "start()", f"files = [open(*each, 0) for each in {OUTPUTS}]")
    write = "[file.write({!r}) for file in files]".format
    value(program, write(b"1"))
    rig.dump(program, "--leave-running")
    value(program, write(b"222"))

    beside = rig.copy_of(program)
    value(beside, write(b"b"))
    beside.finish()
    assert contents(rig, "table*") == ["1222", "1b"]
    assert contents(rig, "state*") == ["1222", "1b"]

    program.finish()
    value(rig.copy_of(program), write(b"c"))
    assert contents(rig, "table*") == ["1c", "1b", "222"]
    assert contents(rig, "state*") == ["1c", "1b", "1222"]
    assert contents(rig, "journal*") == ["1222bc"]


def test_no_copy_takes_a_port_or_a_path_that_is_in_use(rig):
    by_path = "os.mkdir('run'); it = socket.create_server('run/it', family=socket.AF_UNIX)"
    for line, name in ("it = listen()", "127.0.0.1"), (by_path, "run/it"):
        program = start_holder(rig, "start()", line)
        rig.dump(program)
        program.wait()
        shutil.rmtree(rig.folder / "run", ignore_errors=True)
        copy = rig.copy_of(program)
        assert re.search(f"{name}, which is in use", rig.error(REFUSED, "restore", "latest"))
        copy.finish()
        rig.copy_of(program).finish()


@pytest.mark.parametrize("call", ["flock", "lockf"])
def test_a_lock_that_is_taken_is_named(rig, call):
    lock = f"import fcntl; log = open('pid', 'a'); fcntl.{call}(log, fcntl.LOCK_EX)"
    program = start_holder(rig, "start()", lock)
    rig.dump(program, "--leave-running")
    assert f"lock on {rig.folder}/pid" in rig.error(REFUSED, "restore", "latest")
    program.finish()
    assert value(rig.copy_of(program), "count()") == 1


def start_linked(rig, host="127.0.0.1"):
    """A holder whose `near` is connected to its child's `far`."""
    family = "socket.AF_INET6, dualstack_ipv6=True" if host == "::" else "socket.AF_INET"
    child = f"it = socket.create_server(({host!r}, 0), family={family})"
    return start_holder(
        rig,
        "start()",
        f"child = start_child('start()', {child!r})",
        "near = socket.create_connection(('127.0.0.1', ask(child, 'it.getsockname()[1]')))",
        "ask(child, 'far = it.accept()[0]; it.close()')",
    )


@pytest.mark.parametrize("host", ["127.0.0.1", "::"])
def test_a_connection_inside_the_tree_goes_on_in_each_copy(rig, host):
    if host == "::" and not socket.has_dualstack_ipv6():
        pytest.skip("needs IPv6")
    program = start_linked(rig, host)
    value(program, "near.sendall(b'ab' * 20000); near.setblocking(False)")
    value(program, "near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)")
    value(program, "ask(child, 'far.sendall(b\"last\"); far.shutdown(socket.SHUT_WR)')")
    rig.dump(program, "--leave-running")
    rig.output("verify")
    for each in program, rig.copy_of(program), rig.copy_of(program):
        assert value(each, "[near.recv(9).decode(), near.recv(9).decode()]") == ["last", ""]
        assert value(each, "os.get_blocking(near.fileno())") is False
        assert value(each, "near.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)")
        value(each, "near.send(b'new')")
        read = "far.recv(40003, socket.MSG_WAITALL).decode()"
        assert value(each, f"ask(child, {read!r})") == "ab" * 20000 + "new"


def test_a_connection_that_both_ends_have_shut_keeps_its_last_bytes_and_its_timeout(rig):
    program = start_linked(rig)
    timeout = "socket.SOL_SOCKET, socket.SO_RCVTIMEO"
    value(
        program, f"near.setsockopt({timeout}, bytes([7] + [0] * 15)); near.shutdown(socket.SHUT_WR)"
    )
    value(program, "ask(child, 'far.sendall(b\"reply\"); far.shutdown(socket.SHUT_WR)')")
    rig.dump(program)
    copy = rig.copy_of(program)
    assert value(copy, "[near.recv(9).decode(), near.recv(9).decode()]") == ["reply", ""]
    assert value(copy, f"near.getsockopt({timeout}, 16)[0]") == 7


def test_a_connection_inside_the_tree_does_not_keep_its_port_from_the_copy(rig):
    listen = "it = socket.socket(); it.bind(('127.0.0.1', 0)); it.listen()"
    connect = "near = socket.create_connection(it.getsockname()); far = it.accept()[0]"
    # The end that closes first lingers, so there is a pair in each order.
    reversed_pair = "pair = near.dup(), far.dup(), near.dup()"
    program = start_holder(rig, "start()", listen, connect, reversed_pair, connect)
    rig.dump(program)
    program.wait()
    assert value(rig.copy_of(program), "near.send(b'x') and far.recv(1).decode()") == "x"


def test_a_connection_inside_the_tree_is_not_dumped_while_it_is_full(rig):
    program = start_linked(rig)
    sent = value(program, "near.send(bytes(1 << 26), socket.MSG_DONTWAIT)")
    assert "no room" in rig.error(RETRY, "dump", program.pid)
    assert value(program, f"ask(child, 'len(far.recv({sent}, socket.MSG_WAITALL))')") == sent
    rig.dump(program, "--leave-running")
    assert value(program, "count()") == 1


def test_streams_that_are_polled_may_become_files(rig):
    poll = "import select; poller = select.epoll(); poller.register(0); poller.register(1)"
    program = start_holder(rig, "start()", poll, "it = listen()")
    port = value(program, "it.getsockname()[1]")
    program.send("print(flush=True), serve(it)")
    program.read_line()
    rig.dump(program)
    rig.restore("latest")
    assert ask_port(port) == 1


def test_each_generation_can_be_dumped(rig):
    held = ["log = open('app', 'a')", "import tempfile; kept = tempfile.NamedTemporaryFile()"]
    pid, port = start_in_shell(rig, f"{shlex.join([*HOLDER, *held, *SERVING])} > log < /dev/null &")
    for generation in 1, 2, 3:
        assert ask_port(port) == generation
        rig.json("dump", pid)
        pid = rig.restore("latest")["pid"]
    assert (rig.folder / "log").read_text() == "count 1\ncount 2\ncount 3\n"
