"""With an agent, the commands work for an ordinary user as they do for root."""

import os
import signal
import urllib.request
from pathlib import Path

import pytest

from e2e.agent.host import ALICE, SYSTEM_PYTHON
from e2e.holding import ask_port, value
from e2e.program import PATIENCE_S, wait_until
from e2e.rig import MISSING, REFUSED
from e2e.seaweed import free_ports

EMPTY_RUN = 'mount -t tmpfs run /run && exec "$@"'

pytestmark = [pytest.mark.criu, pytest.mark.driver_agnostic]


def test_a_user_dumps_restores_names_and_forgets(host, alice):
    program = alice.hold("count()", "data = open('data', 'w+')", "data.write('a'), data.flush()")
    snapshot = alice.snapshot(program)["id"]
    dump = alice.dump(program, "--tag", "warm")["id"]
    assert program.wait() == -signal.SIGKILL
    listed = alice.json("list")
    assert [(it["id"], it["restorable"]) for it in listed] == [(snapshot, None), (dump, True)]
    assert alice.json("show", "warm")["id"] == dump
    assert alice.json("show", snapshot)["id"] == snapshot
    checks = {it["check"]: it["verdict"] for it in alice.json("doctor", "warm")["checks"]}
    assert checks["criu"] == checks["fit"] == "ok"

    (alice.folder / "data").unlink()
    alice.json("tag", "warm", "prod")
    copy = alice.copy("prod")
    assert value(copy, "count()") == 2
    assert (alice.folder / "data").read_text() == "a"
    assert (alice.folder / "data").stat().st_uid == ALICE
    copy.finish()

    alice.json("tag", "--remove", "prod")
    alice.json("forget", "warm")
    assert alice.listed() == [snapshot]
    assert not list((host.store_of() / "packs").iterdir())
    alice.error(MISSING, "restore", "warm")


def test_a_server_is_dumped_when_ready_and_its_copies_listen(alice):
    program = alice.hold("server = listen()")
    port = value(program, "server.getsockname()[1]")
    program.send("serve(server)")
    alice.dump(program, "--when-ready", f"tcp://127.0.0.1:{port}", "--tag", "warm")
    first = alice.restore("warm")
    second = alice.restore("warm", "--port", f"{port}=0")
    assert ask_port(port) == ask_port(second["listeners"][0]["port"]) == 1
    assert Path(first["output"]).stat().st_uid == ALICE
    assert Path(first["output"]).is_relative_to(alice.folder)


def test_a_job_is_preempted_twice_and_goes_on(alice):
    command = ["run", "--restore", "job", "--on-signal", "dump-exit", *alice.holder]
    job = alice.spawn_snapctl(*command)
    job.read_reply()
    assert alice.json("status", job.pid)["why_no_dump"] is None
    for expected in 1, 2:
        assert value(job, "count()") == expected
        os.kill(job.process.pid, signal.SIGUSR2)
        job.await_message("dump .* ended")
        job.wait()
        job = alice.resumed(*command)
    assert value(job, "count()") == 3
    job.finish()


def test_a_tree_that_has_the_callers_snapctl_is_refused(alice):
    command = f"subprocess.run(['{alice.snapctl}', 'dump', str(os.getpid())], capture_output=True)"
    assert "itself among" in value(alice.hold(), f"{command}.stderr.decode()")


def test_a_program_dumps_itself(alice):
    program = alice.hold("library = ctypes.CDLL(None)")
    assert value(program, "library.gpusnap_dump(b'own', 0, None)") == 0
    copy = alice.copy("own")
    assert copy.read_reply()["value"] == 0
    assert value(copy, "count()") == value(program, "count()") == 1


HELD = """
import sqlite3, tempfile, threading, time
child = start_child()
stopped = subprocess.Popen(['sleep', '999']); stopped.send_signal(19); os.waitpid(stopped.pid, 2)
zombie = subprocess.Popen(['true'])
threading.Thread(target=time.sleep, args=[999], daemon=True).start()
database = sqlite3.connect('data.db', isolation_level=None); database.execute('create table t(a)')
nameless = tempfile.TemporaryFile(dir='.'); nameless.write(b'n'); nameless.flush()
shared = mmap.mmap(-1, 4096); shared[0] = 7
block = multiprocessing.Value('i', 8)
memory = os.memfd_create('m'); os.write(memory, b'm')
server = listen(); near = socket.create_connection(server.getsockname()); far = server.accept()[0]
near.send(b't')
local = socket.create_server(os.path.abspath('local'), family=socket.AF_UNIX)
os.mkfifo('fifo'); fifo = os.open('fifo', os.O_RDWR); os.write(fifo, b'f')
master, terminal = os.openpty()
usage = open('/proc/self/statm')
locked = open('lock', 'w'); __import__('fcntl').flock(locked, 2)
"""


def test_a_tree_keeps_all_that_it_holds(alice):
    alice.dump_of(*HELD.strip().splitlines())
    copy = alice.copy()
    alice.dump(copy, "--tag", "again")
    copy = alice.copy("again")
    reading = "os.pread(nameless.fileno(), 1, 0) + os.pread(memory, 1, 0) + far.recv(1)"
    assert value(copy, f"({reading} + os.read(fifo, 1)).decode()") == "nmtf"
    assert value(copy, "ask(child, 'count()'), shared[0], block.value") == [1, 7, 8]
    assert value(copy, "database.execute('insert into t values(1)').rowcount") == 1
    assert value(copy, "zombie.wait(), os.isatty(terminal), bool(usage.read())") == [0, True, True]
    assert value(copy, "open(f'/proc/{stopped.pid}/stat').read().split()[2]") == "T"
    value(copy, "stopped.kill()")


def test_serve_stays_the_users_own_process(alice):
    port, script = free_ports(1)[0], alice.prefix / "model_server.py"
    usual = "warm", "--listen=0", "--health=0", "--suspend-after=50ms"
    making = (
        f"--when-ready=127.0.0.1:{port}/health",
        "--",
        SYSTEM_PYTHON,
        "-BS",
        script,
        "m",
        1,
        port,
    )
    serve = alice.spawn_snapctl("serve", "--pool=off", *usual, *making)
    address = serve.read_line().split()[-1]

    def ask():
        with urllib.request.urlopen(f"http://{address}/", timeout=PATIENCE_S) as reply:
            return reply.read().split()[1:]

    word, count = ask()
    assert count == b"1" and Path(f"/proc/{serve.pid}").stat().st_uid == ALICE
    (copy,) = (it["pid"] for it in alice.json("ps"))
    wait_until(lambda: alice.json("status", copy)["state"] == "suspended", "the copy is suspended")
    assert ask() == [word, b"2"]

    successor = alice.spawn(SYSTEM_PYTHON, "-BS", script, "m", 1, port)
    alice.dump(successor, "--tag", "warm", making[0])
    wait_until(lambda: ask()[0] != word, "the new dump answers")
    assert any("New requests go to" in line for line in iter(serve.read_line, None))
    serve.signal(signal.SIGTERM)
    assert serve.wait() == 0
    assert alice.json("ps") == []


def test_root_can_give_an_owner_a_dump(host, alice):
    program = alice.hold("count()")
    host.root.json("dump", program.pid, "--tag", "warm", "--store", host.store_of())
    assert value(alice.copy(), "count()") == 2


def test_a_user_is_pointed_to_the_store_that_has_dumps(alice):
    dumped = alice.text("dump", alice.hold().pid, "--tag=warm")
    assert dumped.endswith(f"{alice.snapctl} restore warm\n")
    hint = f"`sudo {alice.snapctl} list`"
    assert hint in alice.error(MISSING, "restore", "warm", GPUSNAP_AGENT="none")
    assert hint in alice.error(MISSING, "restore", "unknown")


def test_a_job_does_not_start_over_while_there_is_no_trace_of_its_agent(bare_host):
    alice = bare_host.user(within=["unshare", "--mount", "sh", "-c", EMPTY_RUN, "sh"])
    job = "run", "--restore=job", "--on-signal=dump-exit", "touch", "started"
    assert "there is no agent" in alice.error(REFUSED, *job, GPUSNAP_AGENT="")
    assert not (alice.folder / "started").exists()
    alice.output(*job, GPUSNAP_AGENT="none")
    assert (alice.folder / "started").exists()
