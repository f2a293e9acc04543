"""`snapctl serve`, in front of tests/programs/backend.py."""

import http.client
import json
import os
import random
import select
import shutil
import signal
import socket
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from e2e import tree
from e2e.dump.test_dump_failures import held_criu
from e2e.holding import PYTHON
from e2e.program import PATIENCE_S, wait_until
from e2e.rig import DONE, FAILED, MISSING, REFUSED, USAGE, Rig
from e2e.serve.test_metrics import fetch, samples
from e2e.tree import MIB

pytestmark = pytest.mark.driver_agnostic
criu = pytest.mark.criu

BACKEND = [sys.executable, "-BS", tree.SOURCE / "tests/programs/backend.py"]
IDLE_S = 0.1
IDLE = f"--idle={IDLE_S}"
WORK_IDLE_S = 0.3  # longer than a busy thread goes without the CPU
WORK_IDLE = f"--idle={WORK_IDLE_S}"


def dump_backend(rig, **options):
    """On a loopback address of its own, where no other test takes its port between copies."""
    host = socket.inet_ntoa((127 << 24 | 1 << 23 | os.getpid()).to_bytes(4, "big"))
    backend = rig.spawn(*BACKEND, host, **PYTHON, **options)
    port = backend.read_reply()
    rig.dump(backend, "--tag=warm")
    return SimpleNamespace(
        folder=rig.folder, store=rig.store, address=(host, port), to=f"{host}:{port}"
    )


@pytest.fixture(scope="module")
def dumped(tmp_path_factory):
    with closing(Rig(tmp_path_factory.mktemp("backend"))) as rig:
        return dump_backend(rig)


def start_serve(rig, *words, pool="off", makes_dumps=False, **options):
    """In no pool, so that it leaves the copies of other tests alone."""
    snapctl = tree.RUNNER if makes_dumps else tree.SNAPCTL
    program = rig.spawn(snapctl, "serve", f"--pool={pool}", "--json", *words, preload=(), **options)
    document = ""
    while not document.endswith("\n}\n"):
        line = program.read_line()
        assert line, program.errors.whole()
        document += line
    return program, json.loads(document)


class Service:
    def __init__(self, rig, dumped, closer, *words, listen=("--listen=0",), **options):
        self.rig, self.folder, self.closer = rig, dumped.folder, closer
        usual = "warm", "--store", dumped.store, "--to", dumped.to, "--health=0"
        self.program, self.report = start_serve(rig, *usual, *listen, *words, **options)
        host, port = self.report["listen"][0].split(":")
        self.address = host, int(port)
        closer.callback(self.stop)

    def connect(self):
        return self.closer.enter_context(socket.create_connection(self.address, PATIENCE_S))

    def send(self, path, connection=None):
        connection = connection or self.connect()
        connection.sendall(f"GET {path} HTTP/1.1\r\n\r\n".encode())
        return connection

    def ask(self, path, connection=None):
        return receive(self.send(path, connection))

    def assert_resets(self, path="/"):
        """The reset may come as early as the connecting."""
        with pytest.raises(ConnectionResetError):
            read_to_end(self.send(path))

    def hold(self, kind, name):
        connection = self.send(f"/{kind}/{name}")
        wait_until((self.folder / f"{name}.asked").exists, "the copy has the request")
        return connection

    def release(self, name):
        (self.folder / name).touch()

    def health(self):
        status, body = fetch(self.report["health"], "/any/path")
        return {**json.loads(body), "status": status}

    def await_health(self, **wanted):
        wait_until(lambda: wanted.items() <= self.health().items(), f"its health has {wanted}")

    def metrics(self):
        return samples(fetch(self.report["health"], "/metrics")[1])

    def stop(self):
        """The next test needs the copy's port."""
        if self.program.process.poll() is None:
            self.program.signal(signal.SIGTERM)
            self.program.signal(signal.SIGINT)
            assert self.program.wait() == DONE


@pytest.fixture
def serve(rig, dumped):
    with ExitStack() as closer:
        yield lambda *words, **options: Service(rig, dumped, closer, *words, **options)


def receive(connection):
    with closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return response.read().decode()


def read_to_end(connection):
    with connection.makefile("rb") as stream:
        return stream.read()


def assert_reset(connection):
    with pytest.raises(ConnectionResetError):
        read_to_end(connection)


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def has_ended(pid):
    return not os.path.exists(f"/proc/{pid}")


@criu
def test_a_burst_causes_one_restore_and_drops_nothing(serve):
    service = serve()
    assert service.address[0] == "127.0.0.1"
    host, port = service.report["health"].split(":")
    for _ in range(40):  # more silent probes than it keeps
        service.closer.enter_context(socket.create_connection((host, port))).sendall(b"GET /")
    service.await_health(status=200, state="down", restores=0, pid=None)

    connections = [service.send(f"/{number}") for number in range(100)]
    paths, counts = zip(*(receive(each).split() for each in connections), strict=True)
    assert paths == tuple(f"/{number}" for number in range(100))
    assert sorted(map(int, counts)) == list(range(1, 101))
    metrics = service.metrics()
    assert metrics["serve_restores_total"] == metrics["serve_wake_seconds_count"] == 1
    assert metrics["serve_accepted_total"] == metrics["serve_connections"] == 100
    assert metrics['serve_state{state="running"}'] == 1


def most_that_a_connection_buffers():
    limits = (Path(f"/proc/sys/net/ipv4/tcp_{way}mem").read_text() for way in "rw")
    return sum(int(limit.split()[-1]) for limit in limits)


@criu
def test_bytes_pass_unchanged_under_pressure_and_after_a_half_close(serve):
    service = serve()
    mebibytes = 4 * most_that_a_connection_buffers() // MIB + 8  # two hops there, and two back
    data, connection = memoryview(random.Random(0).randbytes(MIB) * mebibytes), service.connect()
    connection.sendall(b"echo\n!")
    assert connection.recv(1) == b"!"
    sent = 0
    while select.select([], [connection], [], 0.1)[1]:
        sent += connection.send(data[sent : sent + MIB])
        assert sent < len(data), "nothing pushes back"
    assert service.ask("/beside") == "/beside 1"

    data = data[: sent + MIB]
    with ThreadPoolExecutor() as pool:
        echo = pool.submit(read_to_end, connection)
        connection.sendall(data[sent:])
        connection.shutdown(socket.SHUT_WR)
        is_same = echo.result() == bytes(data) + b"bye"
    assert is_same
    assert service.metrics()["serve_sent_bytes_total"] > len(data)


@criu
def test_connections_between_requests_outlive_an_idle_copy(serve):
    service = serve(IDLE)
    held = service.hold("hold", "first")
    unused, kept = service.connect(), service.connect()
    assert service.ask("/a", kept) == "/a 1"
    pid = service.health()["pid"]
    time.sleep(3 * IDLE_S)
    stream = service.hold("stream", "second")
    service.release("first")
    assert receive(held) == "/hold/first 2"
    time.sleep(3 * IDLE_S)
    service.release("second")
    assert receive(stream) == "/stream/second 3"

    service.await_health(state="down", restores=1, parked=4, connections=0)
    assert has_ended(pid)
    held.close()
    service.await_health(state="down", restores=1, parked=3)
    assert service.ask("/b", kept) == "/b 1"
    assert service.ask("/c", unused).startswith("/c ")


@criu
def test_a_connection_that_cannot_be_read_holds_the_copy_whoever_spoke_last(serve):
    service = serve(IDLE)
    connection = service.connect()
    connection.sendall(b"echo\n!")
    assert connection.recv(1) == b"!"
    time.sleep(4 * IDLE_S)
    connection.sendall(b"?")
    assert connection.recv(1) == b"?"
    connection.close()
    service.await_health(state="down", restores=1)


@criu
def test_a_connection_that_cannot_be_read_is_reset_after_a_long_silence(serve):
    service = serve(IDLE, "--timeout=25ms")

    def is_reset():
        with pytest.raises(ConnectionResetError):
            connection = service.connect()
            connection.sendall(b"echo\n!")
            read_to_end(connection)
        return service.metrics()["serve_idle_stops_total"]

    wait_until(is_reset, "a copy is given up")


def assert_finishes(service, way):
    """Nothing but its work on the GPU keeps the copy up."""
    service.ask(f"/{way}/{way}")
    time.sleep(2 * WORK_IDLE_S)
    assert service.health()["state"] == "running"
    service.release(way)
    service.await_health(state="down", restores=1)
    assert (service.folder / f"{way}.done").exists()


@criu
@pytest.mark.parametrize("way", ["calls", "queues", "waits", "delegates"])
def test_a_copy_that_uses_the_gpu_is_not_idle(serve, way):
    assert_finishes(serve(WORK_IDLE), way)


@criu
def test_a_copy_that_only_polls_is_idle(serve):
    service = serve(IDLE)
    service.ask("/polls/for_ever")
    service.await_health(state="down", restores=1)


@criu
def test_a_copy_that_is_being_dumped_is_not_idle(rig, serve):
    service = serve(IDLE)
    held = service.hold("hold", "until_dumped")
    with held_criu(rig, "exit 1") as stand_in:
        dump = rig.spawn_snapctl(
            "dump", service.health()["pid"], "--criu", stand_in.path, "--store", rig.store
        )
        stand_in.await_start()
        reset(held)
        time.sleep(4 * IDLE_S)
        assert service.health()["state"] == "running"
    assert dump.wait() == FAILED
    service.await_health(state="down", restores=1)


@criu
def test_a_signal_lets_work_on_the_gpu_finish(serve):
    service = serve()
    service.ask("/calls/last")
    service.program.signal(signal.SIGTERM)
    time.sleep(4 * IDLE_S)
    service.release("last")
    assert service.program.wait() == DONE
    assert (service.folder / "last.done").exists()


@criu
def test_empty_probes_neither_keep_a_copy_nor_wake_one(serve):
    service = serve(IDLE)

    def probe():
        with socket.create_connection(service.address, PATIENCE_S) as connection:
            connection.shutdown(socket.SHUT_WR)
            with suppress(ConnectionResetError):  # the copy was ended just then
                read_to_end(connection)
        return service.metrics()["serve_idle_stops_total"]

    service.ask("/a")
    wait_until(probe, "the copy is ended")
    service.await_health(state="down")
    restores, accepted = service.health()["restores"], service.metrics()["serve_accepted_total"]
    service.program.signal(signal.SIGSTOP)  # so that each has left before serve looks
    for _ in range(3):
        service.connect().close()
    service.program.signal(signal.SIGCONT)
    wait_until(lambda: service.metrics()["serve_accepted_total"] == accepted + 3, "they are in")
    service.await_health(state="down", queued=0, restores=restores)

    service.connect()  # this one may be waiting for a greeting
    service.await_health(restores=restores + 1)


@criu
def test_a_reply_that_never_comes_does_not_hold_the_gpu_for_ever(serve, dumped):
    # The restore has the same --timeout, but a second of grace, and may try again.
    service = serve(IDLE, "--timeout=25ms")

    def is_reset():
        service.assert_resets("/hold/never")
        return service.metrics()["serve_idle_stops_total"]

    wait_until(is_reset, "a copy is given up")
    assert (dumped.folder / "never.asked").exists()


@criu
def test_a_crash_is_followed_by_the_tags_newest_dump(rig, serve, dumped):
    shutil.copytree(dumped.store, rig.store)
    service = serve("--store", rig.store)
    assert service.ask("/a") == "/a 1"
    pid = service.health()["pid"]
    newer = rig.json("dump", pid, "--tag=warm", "--store", rig.store)["id"]
    service.program.await_message(f"process {pid} was ended by signal 9")
    assert service.ask("/b") == "/b 2"
    assert service.health()["id"] == newer != service.report["id"]

    assert read_to_end(service.send("/exit")) == b""
    service.program.await_message("exited with status 7")
    assert service.metrics()["serve_crashes_total"] == 2


@criu
def test_a_stranger_at_the_programs_port_gets_no_client(serve, dumped):
    service = serve()
    with socket.create_server(dumped.address) as stranger:
        assert service.ask("/a") == "/a 1"
        assert not select.select([stranger], [], [], 0)[0]


@criu
def test_nor_does_one_at_a_port_that_the_program_is_yet_to_open(rig, serve, dumped):
    with socket.create_server((dumped.address[0], 0)) as free:
        address = free.getsockname()
    to = f"--to={address[0]}:{address[1]}"
    service = serve(to)
    with socket.create_server(address) as stranger:
        words = "warm", "--store", dumped.store, "--listen=0", to
        assert "is in use" in rig.error(REFUSED, "serve", *words)
        service.assert_resets()
        assert not select.select([stranger], [], [], 0)[0]
    assert "is in use" in json.loads(service.program.errors.take())["error"]
    service.await_health(status=503, state="failed", failures=1, restores=0)


@criu
@pytest.mark.simulated
def test_clients_wait_out_a_shortage_of_gpu_memory(serve):
    service = serve(SIMCUDA_FAIL="cuMemCreate:1+")
    connection = service.send("/a")
    wait_until(lambda: service.health()["failures"] >= 2, "it has tried again")
    service.await_health(status=503, queued=1)
    service.program.signal(signal.SIGTERM)
    service.program.signal(signal.SIGINT)
    assert_reset(connection)
    assert service.program.wait() == DONE


@criu
def test_the_queue_is_bounded(serve):
    service = serve("--queue=2")
    waiting = [service.connect()]
    assert service.ask("/a", waiting[0]) == "/a 1"
    pid = service.health()["pid"]
    os.kill(pid, signal.SIGSTOP)
    while service.health()["queued"] < 2:  # the program's backlog fills first
        waiting.append(service.connect())
        wait_until(lambda: service.metrics()["serve_accepted_total"] == len(waiting), "it is in")
    service.assert_resets()
    os.kill(pid, signal.SIGCONT)
    assert all(service.ask("/b", each).startswith("/b ") for each in waiting)
    assert service.metrics()["serve_rejected_total"] == 1


@criu
def test_a_copy_that_listens_elsewhere_is_ended(serve, dumped):
    service = serve("--to", f"{dumped.address[0]}:1", "--timeout=0.2")

    def is_named():
        service.assert_resets()
        return "is --to where it listens?" in service.health()["last_error"]

    wait_until(is_named, "a copy is given up")
    service.await_health(status=503, pid=None)


@criu
def test_a_copy_that_ends_before_it_listens_is_not_restored_without_end(serve, dumped):
    service = serve("--to", f"{dumped.address[0]}:1")
    waiting = service.send("/")
    service.await_health(state="running")
    os.kill(service.health()["pid"], signal.SIGKILL)
    service.await_health(failures=1, restores=1)
    assert_reset(waiting)


@criu
def test_a_signal_lets_replies_finish_and_a_second_does_not(serve):
    service = serve()
    finishing, endless = service.hold("hold", "finishing"), service.hold("stream", "endless")
    resting = service.connect()
    assert service.ask("/a", resting) == "/a 1"
    pid = service.health()["pid"]
    service.program.signal(signal.SIGTERM)
    assert read_to_end(resting) == b""
    service.await_health(status=503, state="draining")
    service.release("finishing")
    assert receive(finishing) == "/hold/finishing 2"

    service.program.signal(signal.SIGINT)
    assert service.program.wait() == DONE
    assert has_ended(pid)
    assert_reset(endless)
    assert "1 connection still open" in service.program.errors.whole()


@criu
def test_it_serves_with_as_many_descriptors_as_it_asks_for(rig, serve, dumped):
    words = "serve", "warm", "--store", dumped.store, "--listen=0", "--health=0", "--to", dumped.to
    refused = rig.spawn_snapctl(*words, through=["prlimit", "--nofile=24"])
    enough = refused.await_message(r"at least (\d+) descriptors; raise `ulimit -n`")[1]
    assert serve(through=["prlimit", f"--nofile={enough}"]).ask("/").startswith("/ ")


@criu
def test_under_systemd_with_few_descriptors_and_killed(rig, serve):
    script = 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3</dev/null'
    refused = rig.spawn_snapctl("serve", "warm", "--to=1", through=["sh", "-c", script, "sh"])
    refused.await_message("the unit needs ListenStream= and Accept=no")
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager,
    ):
        manager.bind(str(rig.folder / "notify"))
        manager.settimeout(PATIENCE_S)
        script = f'ulimit -n 128; LISTEN_PID=$$ exec "$@" 3<&{listener.fileno()}'
        service = serve(
            listen=(),
            through=["bash", "-c", script, "bash"],
            pass_fds=[listener.fileno()],
            LISTEN_FDS=1,
            NOTIFY_SOCKET=rig.folder / "notify",
        )
        assert manager.recv(100) == b"READY=1"
        assert service.address == listener.getsockname()
    for number, connection in enumerate([service.send(f"/{number}") for number in range(80)]):
        assert receive(connection).startswith(f"/{number} ")
        connection.close()

    pid = service.health()["pid"]
    service.program.kill()
    wait_until(lambda: has_ended(pid), "the copy has ended")


def test_bad_input_is_named(rig):
    program = rig.start("buffers")
    rig.snapshot(program, "--tag=gpu")
    usual = "--listen=0", "--to=1"
    for status, complaint, words in [
        (USAGE, "needs --listen", ["gpu", "--to=1"]),
        (USAGE, "the ID is missing", ["--listen=0"]),
        (USAGE, "one --listen for each ID", ["gpu", "other", "--listen=0"]),
        (USAGE, "--config goes with no ID", ["gpu", "--config=models.yaml"]),
        (USAGE, "needs --when-ready", ["gpu", "--listen=0", "--", "true"]),
        (USAGE, "--to needs the port", ["gpu", *usual, "--to=0"]),
        (USAGE, "--health: 'localhost' is not an address", ["gpu", *usual, "--health=localhost"]),
        (USAGE, "--listen: '8080:8000' is not an address", ["gpu", "--listen=8080:8000", "--to=1"]),
        (USAGE, "--queue: '0' is not a number", ["gpu", *usual, "--queue=0"]),
        (USAGE, "no process to start", ["gpu", *usual]),
        (MISSING, "there is no snapshot 'absent'", ["absent", *usual]),
    ]:
        assert complaint in rig.error(status, "serve", *words)
    assert "needs --listen" in rig.error(USAGE, "serve", "gpu", LISTEN_FDS=1, LISTEN_PID=1)


@criu
def test_a_copy_that_hangs_with_a_full_backlog_is_replaced(serve):
    service = serve("--timeout=50ms")

    def answers():
        with suppress(ConnectionResetError):  # so short a timeout may fail a restore
            return service.ask("/")

    wait_until(answers, "a copy runs")
    hung = service.health()["pid"]
    os.kill(hung, signal.SIGSTOP)
    for _ in range(8):
        service.send("/")
    wait_until(lambda: service.health()["pid"] != hung, "the copy is given up")
    service.program.await_message(f"process {hung} has hung")
    wait_until(answers, "another runs")
