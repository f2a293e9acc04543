"""One `snapctl serve` with several models, in front of tests/programs/model_server.py."""

import json
import os
import random
import select
import shutil
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from e2e import tree
from e2e.holding import PYTHON, start_holder, value
from e2e.program import PATIENCE_S, wait_until
from e2e.ranks import Job
from e2e.rig import DONE, MISSING, USAGE, Rig
from e2e.serve.test_metrics import fetch, samples
from e2e.serve.test_serve import has_ended, read_to_end, receive, start_serve
from e2e.tree import MIB

pytestmark = [pytest.mark.criu, pytest.mark.simulated]

SERVER = [sys.executable, "-BS", str(tree.SOURCE / "tests/programs/model_server.py")]
MODEL_MIB = 64
ROOM_FOR_ONE, ROOM_FOR_TWO = 170 * MIB, 270 * MIB  # a context takes 32 MiB
ROLLOUTS = int(os.environ.get("GPUSNAP_TEST_ROLLOUTS", "3"))
REQUESTS = int(os.environ.get("GPUSNAP_TEST_REQUESTS", "6"))


class Host:
    """Has dumps called a and b, and two GPUs, of which the tests mostly allow one."""

    def __init__(self, rig):
        self.rig, self.folder, self.store = rig, rig.folder, rig.store
        self.variables = PYTHON | {"SIMCUDA_HOST_FILE": rig.folder / "host"}
        self.variables["SIMCUDA_DEVICE_FILE"] = rig.folder / "devices"
        self.set_memory(ROOM_FOR_ONE)
        self.ids = {name: self.dump(name) for name in "ab"}

    def set_memory(self, size):
        (self.folder / "host").write_text(f"SIMCUDA_MEMORY={size}\nSIMCUDA_DEVICES=2\n")

    def dump(self, name):
        server = self.rig.spawn(*SERVER, name, MODEL_MIB, 0, **self.variables)
        server.read_reply()
        return self.rig.json("dump", server.pid, f"--tag={name}", **self.variables)["id"]


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with closing(Rig(tmp_path_factory.mktemp("models"))) as rig:
        yield Host(rig)


class Models:
    def __init__(self, rig, host, closer, text, *words, memory, **options):
        self.rig, self.host, self.closer = rig, host, closer
        self.file = rig.folder / "models.yaml"
        self.file.write_text(text)
        host.set_memory(memory)
        shutil.copytree(host.store, rig.store, dirs_exist_ok=True)
        words = "--config", self.file, "--health=0", *words
        self.program, self.report = start_serve(rig, *words, **host.variables, **options)
        closer.callback(self.stop)

    def stop(self):
        if self.program.process.poll() is None:
            self.program.signal(signal.SIGTERM)
            self.program.signal(signal.SIGINT)
            assert self.program.wait() == DONE

    def health(self, name=None):
        models = json.loads(fetch(self.report["health"], "/")[1])["models"]
        return models[name] if name else models

    def await_health(self, name, **wanted):
        wait_until(lambda: wanted.items() <= self.health(name).items(), f"{name} has {wanted}")

    def states(self, name):
        return [copy["state"] for copy in self.health(name)["copies"]]

    def metric(self, name, metric):
        return samples(fetch(self.report["health"], "/metrics")[1])[f'{metric}{{name="{name}"}}']

    def connect(self, name):
        place = self.health(name)["listen"]
        if ":" in place:
            connection = socket.create_connection(place.split(":"), PATIENCE_S)
        else:
            connection = socket.socket(socket.AF_UNIX)
            connection.settimeout(PATIENCE_S)
            connection.connect(str(self.rig.folder / place))
        return self.closer.enter_context(connection)

    def hold(self, name, file, connection=None):
        connection = send(connection or self.connect(name), f"/hold/{self.rig.folder / file}")
        wait_until((self.rig.folder / f"{file}.asked").exists, "a copy has the request")
        return connection

    def release(self, file):
        (self.rig.folder / file).touch()

    def ask(self, name, path="/"):
        with self.connect(name) as connection:
            return ask(connection, path)

    def reread(self, text):
        self.file.write_text(text)
        self.program.signal(signal.SIGHUP)


def send(connection, path="/"):
    connection.sendall(f"GET {path} HTTP/1.1\r\n\r\n".encode())
    return connection


def reply_of(connection):
    """The model's name, the copy's word, and its count."""
    name, word, count = receive(connection).split()
    return name, word, int(count)


def ask(connection, path="/"):
    return reply_of(send(connection, path))


@pytest.fixture
def serve(rig, host):
    with ExitStack() as closer:
        yield lambda text, *words, memory=ROOM_FOR_ONE, **options: Models(
            rig, host, closer, text, *words, memory=memory, **options
        )


A_AND_B = "device: 0\nmodels:\n  a: {listen: 0}\n  b: {listen: 'unix:b.socket'}\n"


def test_the_least_recently_used_copy_makes_room_and_keeps_its_state(rig, serve):
    models = serve(A_AND_B + "  c: {listen: 0, dump: a}\n", memory=ROOM_FOR_TWO)
    kept = models.connect("a")
    _, word, _ = ask(kept)
    assert models.ask("b")[::2] == ("b", 1)
    assert models.ask("c")[::2] == ("a", 1)
    assert [models.states(name) for name in "abc"] == [["suspended"], ["running"], ["running"]]
    assert ask(kept) == ("a", word, 2)
    assert [models.states(name) for name in "abc"] == [["running"], ["suspended"], ["running"]]
    assert models.metric("a", "serve_evictions_total") == 1

    models.program.signal(signal.SIGTERM)
    assert models.program.wait() == DONE
    assert not models.program.errors.whole()
    assert sorted(rig.listed()) == sorted(models.host.ids.values())
    assert not (rig.folder / "b.socket").exists()


def commands_under(pid):
    """Each descendant's pid, and its words."""
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in children.read_text().split():
                yield int(child), Path(f"/proc/{child}/cmdline").read_text().split("\0")
                yield from commands_under(child)


def stall_an_eviction(models):
    """Gives the pid of a, which is stopped, and the connection that waits for b."""
    models.ask("a")
    pid = models.health("a")["pid"]
    os.kill(pid, signal.SIGSTOP)
    waiting = send(models.connect("b"))
    models.await_health("a", state="suspending")
    return pid, waiting


def test_criu_restores_a_copy_while_an_idle_one_makes_room(serve):
    models = serve(A_AND_B)
    pid, waiting = stall_an_eviction(models)
    wait_until(
        lambda: any(words[3:4] == ["b"] for _, words in commands_under(models.program.pid)),
        "b has its process",
    )
    os.kill(pid, signal.SIGCONT)
    assert reply_of(waiting)[0] == "b"
    assert not models.program.errors.so_far()


def test_a_copy_is_resumed_if_whoever_suspended_it_dies_before_saying_so(rig, serve):
    models = serve(A_AND_B)
    pid, _ = stall_an_eviction(models)
    models.program.signal(signal.SIGSTOP)
    for child, words in list(commands_under(models.program.pid)):
        if "serve" in words:
            os.kill(child, signal.SIGKILL)
    os.kill(pid, signal.SIGCONT)
    rig.output("suspend", pid, "--store", rig.store)
    models.program.signal(signal.SIGCONT)
    assert models.ask("a")[::2] == ("a", 2)


def test_a_request_in_flight_keeps_the_gpu_and_steady_traffic_does_not(rig, serve):
    models = serve(A_AND_B)
    models.ask("a", f"/work/{rig.folder / 'job'}")
    held, busy = models.hold("a", "first"), models.connect("a")
    waiting = send(models.connect("b"))
    while not models.health("a")["queued"]:  # once a has had its turn, new requests wait
        send(busy)
        wait_until(
            lambda: select.select([busy], [], [], 0)[0] or models.health("a")["queued"], "it is in"
        )
        if select.select([busy], [], [], 0.1)[0]:
            reply_of(busy)
    assert models.states("a") == ["running"]
    assert not select.select([waiting], [], [], 0)[0]

    # Nor is it cut off after a long silence, while the GPU works.
    models.reread(A_AND_B.replace("listen: 0", "listen: 0, timeout: 25ms"))
    wait_until(lambda: models.states("a")[0] != "running", "it is to leave")
    models.reread(A_AND_B)
    models.release("first")
    assert reply_of(held)[0] == "a"
    models.release("job")
    assert reply_of(waiting)[0] == "b"


def test_an_idle_copy_is_suspended_and_then_ended_but_for_work_of_its_own(rig, serve):
    models = serve(A_AND_B, "--suspend-after=0.1", "--idle=0.6")
    models.ask("a", f"/work/{rig.folder / 'job'}")
    pid = models.health("a")["pid"]
    assert models.ask("b")[0] == "b"
    wait_until(lambda: models.metric("a", "serve_resumes_total"), "it has the GPU back")
    models.release("job")
    for name in "ab":
        models.await_health(name, state="down", copies=[])
    assert (rig.folder / "job.done").exists()
    assert models.metric("a", "serve_idle_suspends_total")
    assert has_ended(pid)


def test_a_replaced_copy_finishes_work_that_has_pauses(rig, serve, host):
    models = serve(A_AND_B, "--suspend-after=0.8", memory=ROOM_FOR_TWO)
    models.ask("a", f"/work/{rig.folder / 'job'}")
    rig.output("tag", host.ids["b"], "a")
    models.await_health("a", id=host.ids["b"])
    time.sleep(0.2)
    models.release("job.pauses")
    time.sleep(0.5)
    assert len(models.states("a")) == 2
    models.release("job")
    wait_until((rig.folder / "job.done").exists, "the work is done")


def test_a_copy_listens_only_on_loopback_and_its_other_addresses_move_if_taken(rig):
    """As in vLLM, the process that serves has started the driver, and has no context."""
    no_ipv6 = 'ip link set lo up && { ip address del ::1 dev lo; exec "$@"; }'
    offline = {"through": ["unshare", "--net", "sh", "-c", no_ipv6, "sh"]}
    loop = """while True:
        peer = api.accept()[0]
        if peer.recv(1):
            socket.create_connection(("127.0.0.2", 8000)).close()
            peer.sendall(f"{api.getsockname()[0]} {ask(engine, 'count()')}".encode())
        peer.close()"""
    server = start_holder(
        rig,
        "import threading; call('cuInit', 0); engine = start_child()",
        "api = socket.create_server(('::', 8000), family=socket.AF_INET6, dualstack_ipv6=True)",
        "metrics = socket.create_server(('0.0.0.0', 9000))",
        "admin = socket.create_server('admin.socket', family=socket.AF_UNIX)",
        f"threading.Thread(target=exec, args=[{loop!r}, globals()]).start()",
        **offline,
    )
    rig.dump(server, "--tag=it")
    file = rig.folder / "models.yaml"
    file.write_text("dump: it\nto: 8000\nmodels: {one: {listen: ./one}, two: {listen: ./two}}")
    words = "serve", "--pool=off", "--config", file, "--suspend-after=50ms"
    program = rig.spawn_snapctl(*words, **offline)
    program.read_line()

    def bump(name):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(PATIENCE_S)
            connection.connect(str(rig.folder / name))
            connection.sendall(b"!")
            return read_to_end(connection).decode()

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(bump, ["one", "two"])) == ["::ffff:127.0.0.1 1"] * 2
    table = map(str.split, Path(f"/proc/{program.pid}/net/tcp").read_text().splitlines())
    assert sorted(row[1][:8] for row in table if row[3] == "0A") == ["00000000", "0100007F"]
    while not program.read_line().startswith("one: Suspended"):
        pass
    time.sleep(0.3)
    program.signal(signal.SIGHUP)
    while not (line := program.read_line()).startswith("Reread"):
        assert "Resumed" not in line
    assert bump("one") == "::ffff:127.0.0.1 2"


def test_copies_and_members_of_a_pool_make_room_for_each_other(rig, serve, host):
    pool = f"models-{os.getpid()}"
    models = serve(A_AND_B, pool=pool)
    try:
        _, word, _ = models.ask("a")
        member = start_holder(
            rig,
            f"start({MODEL_MIB * MIB})",
            GPUSNAP_POOL=pool,
            **{name: value for name, value in host.variables.items() if name not in PYTHON},
        )
        value(member, f"call('cuMemAlloc_v2', ctypes.byref(address), ctypes.c_size_t({32 * MIB}))")
        models.await_health("a", state="suspended")
        first = value(member, "count()")
        assert models.ask("a") == ("a", word, 2)
        assert rig.state(member) == "suspended"
        assert value(member, "count()") == first + 1
    finally:
        Path(f"/dev/shm/gpusnap-pool1-{os.geteuid()}-{pool}").unlink()


def test_jobs_of_several_ranks_take_turns_on_their_gpus(rig, serve, host):
    host.set_memory(ROOM_FOR_ONE)
    rig.environment |= {name: str(value) for name, value in host.variables.items()}
    job = Job(rig, [0, 1])
    job.ask_all(f"bool(allocate({MODEL_MIB * MIB}))")
    answer = "peer.sendall(b'%d' % ask(ranks[1], 'bump(1)')); peer.close()"
    value(job.launcher, "import threading; listener = listen()")
    loop = f"while True: peer = listener.accept()[0]; peer.recv(1); {answer}"
    value(job.launcher, f"threading.Thread(target=exec, args=[{loop!r}, globals()]).start()")
    rig.dump(job.launcher, "--tag=job")
    models = serve("dump: job\nmodels: {one: {listen: 0}, two: {listen: 0}}")

    def bump(name):
        with models.connect(name) as connection:
            connection.sendall(b"!")
            return int(read_to_end(connection))

    first = bump("one")
    assert [bump("two"), bump("one"), bump("two")] == [first, first + 1, first + 1]
    assert models.states("one") == ["suspended"]


def test_random_requests_are_all_answered_by_their_own_copy(serve):
    dumps = {f"m{number}": "ab"[number % 2] for number in range(8)}
    lines = (f"  {name}: {{listen: 0, dump: {dump}}}\n" for name, dump in dumps.items())
    models = serve("device: 0\nmodels:\n" + "".join(lines))
    names = random.Random(0).choices(list(dumps), k=REQUESTS)
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(models.ask, names))
    for name in set(names):
        own = [reply for asked, reply in zip(names, replies, strict=True) if asked == name]
        assert sorted(own) == [(dumps[name], own[0][1], count + 1) for count in range(len(own))]
    assert not models.program.errors.so_far()


def test_a_copy_is_ended_when_the_host_lacks_memory(rig, serve):
    meminfo = rig.folder / "meminfo"
    meminfo.write_text(Path("/proc/meminfo").read_text())
    script = f'mount --bind {meminfo} /proc/meminfo && exec "$@"'
    through = ["unshare", "--mount", "sh", "-c", script, "sh"]
    models = serve(A_AND_B, memory=ROOM_FOR_TWO, through=through)
    held = models.hold("a", "first")
    meminfo.write_text("MemTotal: 4096 kB\nMemAvailable: 1024 kB\n")
    waiting = send(models.connect("b"))
    models.await_health("b", queued=1, copies=[])
    models.release("first")
    assert reply_of(held)[0] == "a"
    assert reply_of(waiting)[0] == "b"
    assert models.states("a") == []


@pytest.mark.parametrize(
    ("memory", "device"), [(ROOM_FOR_TWO, "0"), (ROOM_FOR_ONE, "0,1")], ids=["one GPU", "two"]
)
def test_replicas_come_and_go_with_the_load(serve, memory, device):
    text = f"models:\n  a:\n    listen: 0\n    replicas: 3\n    device: {device}\n"
    models = serve(text, memory=memory)
    first, second = models.connect("a"), models.connect("a")
    _, word, _ = ask(first)
    assert ask(second)[1] == word
    held = [models.hold("a", f"load{number}") for number in range(3)]
    wait_until(lambda: models.states("a")[:2] == ["running"] * 2, "a second copy runs")
    time.sleep(0.4)  # the second is idle, so no third is wanted, nor pushes it out
    assert models.states("a") == ["running"] * 2
    assert ask(second)[1] != word
    for number, connection in enumerate(held):
        models.release(f"load{number}")
        reply_of(connection)
    assert ask(second)[1] == word
    assert models.health("a")["restores"] == 2
    assert not models.health("a")["failures"]

    models.reread(f"idle: 0.5\n{text}")
    wait_until(lambda: ask(first) and len(models.states("a")) == 1, "the second has ended")
    assert ask(second)[1] == word


@pytest.mark.parametrize("memory", [ROOM_FOR_TWO, ROOM_FOR_ONE], ids=["both fit", "one fits"])
def test_rollouts_under_steady_traffic_lose_no_request(rig, serve, host, memory):
    models = serve("device: 0\nmodels:\n  live: {listen: 0, dump: latest}\n", memory=memory)
    rig.output("tag", host.ids["a"], "live")
    models.reread("device: 0\nmodels:\n  live: {listen: 0}\n")
    kept, is_over = models.connect("live"), threading.Event()
    wait_until(lambda: ask(kept)[0] == "a", "the name counts")

    def keep_asking(connection):
        count = 0
        while not is_over.wait(0.005):
            count += bool(ask(connection))
        return count

    with ThreadPoolExecutor() as pool, ExitStack() as closer:
        closer.callback(is_over.set)
        clients = [pool.submit(keep_asking, models.connect("live")) for _ in range(2)]
        old, new = "ab"
        for number in range(ROLLOUTS if memory == ROOM_FOR_TWO else ROLLOUTS - 1):
            if number == 1:
                word = ask(kept)[1]
                (host.folder / f"{new}.dies").touch()
                closer.callback((host.folder / f"{new}.dies").unlink, missing_ok=True)
                rig.output("tag", host.ids[new], "live")
                models.program.await_message(f"{host.ids[new]} cannot take over")
                assert ask(kept)[:2] == (old, word)
                (host.folder / f"{new}.dies").unlink()
                rig.output("tag", host.ids[old], "live")
                wait_until(lambda: len(models.states("live")) == 1, "the broken copy is gone")
                continue
            rig.output("tag", host.ids[new], "live")
            models.await_health("live", id=host.ids[new])
            assert ask(kept)[0] == new
            old, new = new, old
    assert all(client.result() for client in clients)
    wait_until(lambda: len(models.states("live")) == 1, "the old copies are gone")
    assert models.metric("live", "serve_dropped_total") == 0


def test_a_dump_that_dies_on_its_first_requests_gives_way_to_the_old_one(rig, serve, host):
    models = serve(A_AND_B)
    rig.output("tag", host.ids["b"], "a")
    assert models.ask("a")[0] == "b"
    (host.folder / "b.breaks").touch()
    models.closer.callback((host.folder / "b.breaks").unlink)
    assert read_to_end(send(models.connect("a"))) == b""
    models.program.await_message(f"{host.ids['b']} cannot take over")
    assert models.ask("a")[0] == "a"


def test_a_dump_that_is_not_healthy_does_not_take_over(rig, serve, host):
    text = "models:\n  a: {listen: 0, when-ready: localhost/health}\n"
    models = serve(text)
    _, word, _ = models.ask("a")
    (host.folder / "b.sick").touch()
    models.reread(f"{text}  b: {{listen: 0}}\ntimeout: 0.2")
    wait_until(lambda: "b" in models.health(), "it has read the file")
    rig.output("tag", host.ids["b"], "a")
    models.program.await_message("cannot take over")
    assert models.ask("a") == ("a", word, 2)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def test_a_command_is_dumped_when_it_is_new_or_has_changed(rig, serve):
    port = free_port()

    def text(name, *wrapper):
        command = json.dumps([*wrapper, *SERVER, name, str(MODEL_MIB), str(port)])
        ready = f"when-ready: 'localhost:{port}/health'"
        return f"{A_AND_B}  made: {{listen: 0, {ready}, command: {command}}}\n"

    def made():
        return [dump["id"] for dump in rig.json("list") if dump["tag"] == "made"]

    models = serve(A_AND_B, makes_dumps=True)
    _, word, _ = models.ask("a")
    models.reread(text("first"))
    wait_until(lambda: "made" in models.health(), "it has read the file")
    assert models.ask("made")[::2] == ("first", 1)
    assert models.states("a") == ["suspended"]

    fails_once = 'mkdir tried || exec "$@"; until test -d crowded; do sleep 0.01; done'
    models.reread(text("second", "sh", "-c", fails_once, "sh"))
    wait_until((rig.folder / "tried").exists, "the new command has started")
    assert models.ask("made")[::2] == ("first", 2)
    (rig.folder / "crowded").mkdir()
    wait_until(lambda: len(made()) == 2, "it has had a second try")
    wait_until(lambda: models.ask("made")[0] == "second", "the new dump serves")
    assert models.health("made")["id"] == made()[1]
    assert models.ask("a") == ("a", word, 2)


def test_a_lone_command_that_fails_stops_serve_and_one_that_is_starting_stops_with_it(rig):
    usual = "serve", "made", "--pool=off", "--listen=0", f"--when-ready={free_port()}", "--"
    failing = rig.spawn(tree.RUNNER, *usual, "false", preload=())
    assert failing.wait() == MISSING
    failing.await_message("cannot make a dump: .* ended before it was ready")
    script = "echo pid $$ >&2; exec sleep 1000"
    starting = rig.spawn(tree.RUNNER, *usual, "sh", "-c", script, preload=())
    pid = starting.await_message(r"pid (\d+)")[1]
    starting.kill()
    wait_until(lambda: has_ended(pid) or b") Z" in stat_of(pid), "the command has ended")


def stat_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return b""


def test_the_file_is_reread_and_a_bad_one_changes_nothing(rig, serve):
    models = serve(A_AND_B, memory=ROOM_FOR_TWO)
    kept, held = models.connect("b"), models.hold("a", "last")
    _, word, _ = ask(kept)
    for text, complaint in [
        (A_AND_B + "  c:\n    listen: 0\n    replica: 2\n", "line 7: .*did you mean replicas"),
        (A_AND_B + "  c: {listen: 0}\n", "c: .*no snapshot.* 'c'"),
    ]:
        models.reread(text)
        models.program.await_message(f"{complaint}.*keeping the models as they were")
        assert list(models.health()) == ["a", "b"]

    models.reread(A_AND_B.replace("a: {listen: 0}", "c: {listen: 0, dump: b}"))
    models.await_health("a", state="draining")
    assert ask(kept) == ("b", word, 2)
    assert models.ask("b") == ("b", word, 3)
    models.release("last")
    assert reply_of(held)[0] == "a"
    wait_until(lambda: list(models.health()) == ["b", "c"], "the model is gone")
    assert "line 1" in rig.error(USAGE, "serve", "--config=/dev/null")

    held = models.hold("b", "final")
    models.reread("models: {c: {listen: 0, dump: b}}")
    models.await_health("b", state="draining")
    models.program.signal(signal.SIGTERM)
    wait_until(lambda: "c" not in models.health(), "it is stopping")
    models.release("final")
    assert reply_of(held)[0] == "b"


def test_a_request_outlasts_the_timeout_of_a_model_that_has_left_the_file(serve):
    models = serve(A_AND_B)
    held = models.hold("a", "last")
    models.reread(f"{A_AND_B}  c: {{listen: 0, dump: b}}\ntimeout: 0.4")
    wait_until(lambda: "c" in models.health(), "it has read the file")
    models.reread("models: {b: {listen: 0}}")
    models.await_health("a", state="draining")
    time.sleep(0.5)
    models.release("last")
    assert reply_of(held)[0] == "a"


def test_idle_models_cost_little(rig, serve):
    text = "dump: a\nlisten: 0\nmodels:\n" + "".join(f"  m{n}: {{}}\n" for n in range(200))
    models = serve(text, "--idle=0.1")
    assert models.ask("m199")[0] == "a"
    models.await_health("m199", state="down")
    assert models.metric("m0", "serve_restores_total") == 0

    def status(key):
        lines = Path(f"/proc/{models.program.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(key))

    def sleeps_on():
        before = status("voluntary_ctxt_switches")
        select.select([], [], [], 0.3)
        return status("voluntary_ctxt_switches") == before and b") S" in stat_of(models.program.pid)

    wait_until(sleeps_on, "nothing wakes it")
    assert tree.sanitizer_runtime() or tree.SNAPCTL != tree.RUNNER or status("VmHWM") < 50 * 1024


def test_several_ids_each_get_a_port(rig, host):
    words = "a", "b", "--listen=0", "--listen=./second", "--store", host.store
    _, report = start_serve(rig, *words)
    assert [(model["name"], model["id"]) for model in report["models"]] == list(host.ids.items())
    assert report["models"][1]["listen"] == ["./second"]
