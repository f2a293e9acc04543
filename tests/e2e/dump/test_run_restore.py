"""`run --restore` serves nothing stale, and throws no progress away."""

import contextlib
import os
import re
import shutil
import signal
import sqlite3
import sys
import tempfile
from pathlib import Path

import pytest

from e2e import tree
from e2e.holding import HOLDER, value
from e2e.program import wait_until
from e2e.rig import DAMAGED, DONE, FAILED, MISSING, REFUSED, RETRY
from e2e.tree import MIB

pytestmark = [pytest.mark.criu, pytest.mark.simulated]
JOB = "--on-signal", "dump-exit"
PYTHON = os.path.realpath(sys.executable)
HOLD = f"import runpy, sys; sys.argv[1:] = []; runpy.run_path({HOLDER[-1]!r}, None, '__main__')\n"
NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]


def write(rig, files):
    for name, text in files.items():
        path = rig.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def start(rig, *words, **options):
    program = rig.spawn_snapctl("run", "--restore", "it", *words, **options)
    program.read_reply()
    return program


def restore(rig, *words, **options):
    copy = rig.spawn_snapctl("run", "--restore", "it", *words, **options)
    copy.await_message("Restored snapshot")
    return copy


def differences(rig, *words, **variables):
    """Why it would start cold, or "" if it would restore."""
    result = rig.run_snapctl("run", "--restore", "it", "--dry-run", *words, **variables)
    assert result.returncode in (DONE, MISSING), result.stderr
    return result.stderr.decode()


def assert_counts(rig, name, *words, **variables):
    """A change to the file that keeps its size and its time makes the dump stale."""
    path = rig.folder / name
    contents, before = path.read_bytes(), path.stat()
    path.write_bytes(contents[:-1] + bytes([contents[-1] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert re.search(f"{name}.* has changed", differences(rig, *words, **variables))
    path.write_bytes(contents)


def make_venv(rig):
    packages = f"venv/lib/python3.{sys.version_info.minor}/site-packages"
    write(rig, {"venv/pyvenv.cfg": f"home = {Path(PYTHON).parent}\n"})
    write(rig, {f"{packages}/torch-2.0.dist-info/RECORD": "torch/a.py,sha256=1"})
    (rig.folder / "venv/bin").mkdir()
    (rig.folder / "venv/bin/python").symlink_to(PYTHON)
    return packages


def test_a_server_is_stale_once_an_input_differs(rig):
    inputs = {
        "app/server.py": f"import os, helper\n{HOLD}",
        "app/helper.py": "from parts.deep import x\n",
        "app/parts/deep.py": "x = 1\n",
        "model/shards/1.bin": "one",
        "adapter.bin": "two",
        "draft.bin": "three",
        "settings.json": "{}",
        "voices/a.wav": "four",
    }
    write(rig, inputs | {"app/unused.py": "", "large.bin": ""})
    os.truncate(rig.folder / "large.bin", 1 << 30)
    words = [PYTHON, "app/server.py", "--model", "model", "--lora=a=adapter.bin", "large.bin"]
    words += ['{"draft": "draft.bin"}', "--key=sesame"]
    rig.environment |= {"CONFIG": "settings.json", "VOICES": "voices", "TOKEN": "sesame"}
    program = start(rig, *words)
    value(program, "weights = mmap.mmap(os.open('adapter.bin', os.O_RDWR), 0)")
    rig.dump(program)
    for name in inputs:
        assert_counts(rig, name, *words)
    write(rig, {"app/unused.py": "edited", "model/.lock": "", "model/__pycache__/a.pyc": ""})
    assert differences(rig, *words) == ""

    (rig.folder / "elsewhere").mkdir()
    moved = rig.spawn_snapctl(
        "run", "--restore=it", "--dry-run", *words, through=["env", "-C", "elsewhere"]
    )
    moved.await_message("working directory")
    os.utime(rig.folder / "large.bin", (1, 1))
    write(rig, {"model/shards/2.bin": ""})
    (rig.folder / "adapter.bin").unlink()
    cold = start(rig, *words[:-1], "--key=barley", TOKEN="barley", EXTRA="barley")
    said = cold.await_message("starting cold: .*")[0]
    for part in "argument 7", "TOKEN has", "EXTRA is new", "large.bin", "2.bin is new", "missing":
        assert part in said
    assert not re.search("sesame|barley", said)


def test_inputs_are_found_behind_shells_modules_and_entry_points(rig):
    packages = make_venv(rig)
    inputs = {
        "srv/start.sh": '#!/bin/sh\ncd "$(dirname "$0")"\nexec serve ${WEIGHTS:-w.bin} # it\n',
        "srv/w.bin": "one",
        "srv/web/__init__.py": "pass\n",
        "venv/bin/serve": f"#!{rig.folder}/venv/bin/python\nimport edited\n{HOLD}",
        "checkout/edited/__init__.py": "pass\n",
        f"{packages}/torch-2.0.dist-info/RECORD": "torch/a.py,sha256=1",
    }
    write(rig, inputs | {f"{packages}/edited.pth": f"{rig.folder}/checkout\n"})
    for name in "srv/start.sh", "venv/bin/serve":
        (rig.folder / name).chmod(0o755)
    rig.environment["PATH"] = f"{rig.folder}/first:{rig.folder}/venv/bin:{os.defpath}"
    words = "sh", "-c", "cd srv && (true || python -m web.main); exec './start.sh'"
    rig.dump(start(rig, *words))
    for name in inputs:
        assert_counts(rig, name, *words)
    write(rig, {f"{packages}/gpusnap-9.dist-info/RECORD": ""})
    assert differences(rig, *words) == ""

    old = rig.folder / packages / "torch-2.0.dist-info"
    old.rename(old.with_name("torch-2.1.dist-info"))
    (rig.folder / "first").mkdir()
    shutil.copy(rig.folder / "venv/bin/serve", rig.folder / "first")
    assert re.search(
        "another serve.*torch-2.1.* new.*torch-2.0.* missing", differences(rig, *words)
    )


def test_packages_are_found_behind_a_launcher_that_hides_them(rig):
    write(rig, {"far/site-packages/a-1.dist-info/RECORD": "1", "far/site-packages/a/a.so": "1"})
    load = "m = mmap.mmap(os.open('far/site-packages/a/a.so', 0), 0, prot=mmap.PROT_READ)"
    program = start(rig, *HOLDER)
    value(program, load)
    rig.dump(program)
    assert differences(rig, *HOLDER) == ""
    assert_counts(rig, "far/site-packages/a-1.dist-info/RECORD", *HOLDER)


def test_outputs_and_what_differs_between_instances_do_not_count(rig):
    outputs = [
        "held.db",
        "requests.txt",
        "status.json",
        "later.txt",
        "made/old.png",
        "run.log",
        "log.txt",
    ]
    write(rig, dict.fromkeys(outputs, "old") | {"server.py": HOLD, "v1/gpusnap/snapctl": ""})
    (rig.folder / "empty").mkdir()
    words = [PYTHON, "server.py", *outputs[:3], "--output-file", "later.txt", "made", "run.log"]
    words += ["empty", "new.txt", "store", "log.txt"]
    path = os.environ["PATH"]
    program = start(rig, "--ignore=BUILD_*", *words, BUILD_ID=1, PATH=f"v1/gpusnap:{path}")
    value(program, "held = open('held.db', 'a')")
    for name, mode in (
        ("requests.txt", "a"),
        ("status.json", "w"),
        ("made/1", "w"),
        ("new.txt", "w"),
    ):
        value(program, f"print(1, file=open({name!r}, {mode!r}), flush=True)")
    rig.dump(program)
    for name in {*outputs, "made/2", "empty/1", "new.txt"} - {"made/old.png"}:
        with open(rig.folder / name, "a") as file:
            file.write("later")
    instance = dict.fromkeys(
        ["HOSTNAME", "SLURM_JOB_ID", "DB_SERVICE_HOST", "TERM", "RCLONE_CONFIG"], "another"
    )
    instance |= dict.fromkeys(["HOST", "TMP", "TEMP", "SPANK_X"], "/another")
    instance |= {"DB_PORT": "tcp://10.0.0.1:5432", "BUILD_ID": "2", "GPUSNAP_KEEP": "3"}
    instance |= {"CUDA_VISIBLE_DEVICES": "0"}
    assert differences(rig, *words, **instance) == ""
    assert "DB_PORT" in differences(rig, *words, DB_PORT=5432)
    assert "HOST" in differences(rig, *words, HOST="127.0.0.1")
    assert "TEMP" in differences(rig, *words, TEMP=0.7)
    write(rig, {"made/old.png": "new"})
    assert (
        differences(rig, "--ignore", "A", "--ignore=./made", *words, A=1, B=1, GPUSNAP_IGNORE="B,C")
        == ""
    )


def test_a_database_that_is_opened_for_each_request_and_a_pod_s_token_do_not_count(rig):
    token = "secrets/kubernetes.io/serviceaccount/token"
    write(rig, {"server.py": HOLD, token: "one"})
    with contextlib.closing(sqlite3.connect(rig.folder / "users")) as database:
        database.execute("create table a(a)")
    words = PYTHON, "server.py", "users", token
    program = start(rig, *words)
    value(program, "import sqlite3; d = sqlite3.connect('users'); d.execute('create table b(a)')")
    value(program, "d.close()")
    rig.dump(program)
    write(rig, {token: "two"})
    assert differences(rig, *words) == ""


def test_the_record_is_of_the_start_and_outlasts_a_new_title_and_a_restore(rig):
    write(rig, {"server.py": HOLD, "weights": "one"})
    words = PYTHON, "server.py", "weights"
    program = rig.spawn_snapctl("run", *words, KEY="1")
    program.read_reply()
    value(program, "first, *_, last = map(int, open('/proc/self/stat').read().split()[47:51])")
    value(program, "ctypes.memset(first, 0, last - first), os.closerange(100, 1000)")
    write(rig, {"weights": "two"})
    rig.dump(program, "--tag=first")
    rig.dump(rig.copy_of(program), "--tag=it")
    assert re.search("dump, [^,]*weights has changed$", differences(rig, *words, KEY=1))
    write(rig, {"weights": "one"})
    assert value(restore(rig, *words, KEY=1), "count()") == 1


def test_another_image_is_stale(rig):
    def in_image(name):
        text = f'mount -t tmpfs run /run && echo imageid={name} >/run/.containerenv && exec "$@"'
        return ["unshare", "--mount", "sh", "-c", text, "sh"]

    program = start(rig, *HOLDER, through=in_image("a"))
    rig.dump(program)
    assert value(restore(rig, *HOLDER, through=in_image("a")), "count()") == 1
    start(rig, *HOLDER, through=in_image("b")).await_message("starting cold: .*image")


def test_a_dump_with_no_record_restores_for_any_command(rig):
    rig.dump(rig.start(*HOLDER), "--tag=it")
    assert value(restore(rig, "false"), "count()") == 1


def preempt(program):
    program.signal()
    dump = program.await_message(r"gpusnap: dump (\w+)")[1]
    program.wait()
    return dump


def assert_kept(rig, status, cause, *words, **options):
    before = rig.store_files()
    run = rig.spawn_snapctl("run", "--restore", "it", *words, **options)
    run.await_message(f"{cause}.*not started cold.*afresh")
    assert run.wait() == status
    assert rig.store_files() == before


@pytest.mark.parametrize("said_by", ["flag", "variable", "dump", "signal"])
def test_a_job_that_has_changed_is_refused(rig, said_by):
    setting = ["env", "GPUSNAP_ON_SIGNAL=dump-exit"] if said_by == "signal" else []
    first = start(rig, *(JOB if said_by == "dump" else setting), *HOLDER)
    if said_by == "signal":
        value(first, "a, b = map(int, open('/proc/self/stat').read().split()[49:51])")
        value(first, "ctypes.memset(a, 0, b - a)")
        preempt(first)
    else:
        rig.dump(first)
    variables = {"GPUSNAP_ON_SIGNAL": " Dump"} if said_by == "variable" else {}
    flags = JOB if said_by == "flag" else ()
    assert_kept(rig, REFUSED, "RATE is new", *flags, *setting, *HOLDER, RATE=2, **variables)
    if said_by == "flag":
        assert "not be able to dump" in restore(rig, *JOB, *HOLDER).errors.so_far()


def test_a_job_outlasts_its_own_checkpoints_and_finds_its_own_tag(rig):
    write(rig, {"job.py": HOLD, "last.pt": "0", "steps/0.pt": "0", "data/a": "0"})
    words = *JOB, "--tag=own", PYTHON, "job.py", "last.pt", "steps", "data"
    job = start(rig, *words)
    value(job, "count(), open('last.pt', 'w').write('1'), open('steps/1.pt', 'w').write('1')")
    preempt(job)
    write(rig, {"last.pt": "2", "data/b": "0"})
    (rig.folder / "steps/0.pt").unlink()
    assert value(restore(rig, *words), "count()") == 2
    write(rig, {"data/a": "1"})
    assert_kept(rig, REFUSED, "data/a has changed", *words)


@pytest.mark.parametrize("queues", [None, "32"])
def test_a_cold_start_after_a_failed_restore_has_the_users_environment(rig, queues):
    name = "CUDA_DEVICE_MAX_CONNECTIONS"
    rig.environment |= {name: queues} if queues else {}
    server = start(rig, *HOLDER, "start()")
    rig.dump(server)
    cold = start(rig, *HOLDER, "start(), 1")
    cold.await_message("starting cold")
    assert value(cold, f"os.environ.get('{name}')") == queues


def test_a_job_waits_for_a_full_gpu(rig):
    device = {"SIMCUDA_DEVICE_FILE": str(rig.folder / "device"), "SIMCUDA_MEMORY": str(160 * MIB)}
    rig.environment |= device
    words = *HOLDER, "start(64 << 20)"
    job = start(rig, *JOB, *words)
    value(job, "count()")
    preempt(job)
    other = rig.start(*words)
    assert_kept(rig, RETRY, "(GPU memory|another restore)", "--timeout=0.1", *words)
    copy = rig.spawn_snapctl("run", "--restore=it", "--on-signal=dump", *words)
    copy.await_message("waiting.*GPU memory")
    copy.signal()  # a request for a checkpoint
    for _ in range(5):
        rig.error(RETRY, "status", copy.pid, "--timeout=10ms")
    other.kill()
    assert value(copy, "count()") == 2


def test_a_job_that_waited_for_its_last_run_goes_on_from_that_one(rig):
    device = {"SIMCUDA_DEVICE_FILE": str(rig.folder / "device"), "SIMCUDA_MEMORY": str(160 * MIB)}
    rig.environment |= device
    words = *JOB, *HOLDER, "start(64 << 20)"
    job = start(rig, *words)
    rig.dump(job, "--leave-running")
    value(job, "count()")
    waiting = rig.spawn_snapctl("run", "--restore=it", *words)
    waiting.await_message("waiting.*GPU memory")
    preempt(job)
    assert value(waiting, "count()") == 2


def test_a_dump_that_comes_while_a_restore_waits_its_turn_is_the_one_to_go_on_from(rig):
    job = start(rig, *JOB, *HOLDER)
    rig.dump(job, "--leave-running")
    value(job, "count()")
    # It asks CRIU for its version after it has chosen a dump.
    criu = shutil.which(rig.environment.get("GPUSNAP_CRIU", "criu"))
    gate = f"touch {rig.folder}/asked; until [ -e {rig.folder}/go ]; do sleep 0.01; done"
    write(rig, {"slow-criu": f'#!/bin/sh\n{gate}\nexec {criu} "$@"\n'})
    (rig.folder / "slow-criu").chmod(0o755)
    waiting = rig.spawn_snapctl("run", "--restore=it", "--criu=./slow-criu", *JOB, *HOLDER)
    wait_until((rig.folder / "asked").exists, "it has chosen a dump")
    preempt(job)
    (rig.folder / "go").touch()
    assert value(waiting, "count()") == 2


def test_a_copy_dumps_to_where_its_command_will_look(rig):
    """Its original had another store, no tag, and a CRIU and a snapctl that are gone."""
    old = rig.folder / "old"
    for folder, file in ("bin", tree.SNAPCTL), ("lib", tree.SHIM):
        (old / folder).mkdir(parents=True)
        shutil.copy(file, old / folder)
    (old / "criu").symlink_to(shutil.which(rig.environment.get("GPUSNAP_CRIU", "criu")))
    settings = {"GPUSNAP_STORE": old / "store", "GPUSNAP_CRIU": old / "criu"}
    launcher = ["sh", "-c", '"$@"; exit', "sh"]
    job = rig.start(
        *HOLDER,
        through=launcher,
        preload=[old / "lib" / tree.SHIM.name],
        GPUSNAP_ON_SIGNAL="dump-exit",
        **settings,
    )
    rig.dump(job, "--tag=it", "--store", rig.store)
    shutil.rmtree(old)

    ways = [
        preempt,
        lambda copy: copy.send("ctypes.CDLL(None).gpusnap_dump(None, 1, None)"),
        rig.dump,
    ]
    for number, dump in enumerate(ways, 1):
        copy = restore(rig, *HOLDER)
        if number == 3:
            copy.receive()  # that call returns
        assert value(copy, "count()") == number
        dump(copy)
        copy.wait()
    assert value(restore(rig, *HOLDER), "count()") == 4
    assert not old.joinpath("store").exists()


def test_the_tasks_of_an_array_do_not_take_each_other_s_dumps(rig):
    preempt(start(rig, *JOB, *HOLDER, SLURM_ARRAY_TASK_ID=1, SLURM_JOB_ID=7))
    assert_kept(rig, REFUSED, "ARRAY_TASK_ID", *HOLDER, SLURM_ARRAY_TASK_ID=2, SLURM_JOB_ID=7)
    assert differences(rig, *HOLDER, SLURM_ARRAY_TASK_ID=1, SLURM_JOB_ID=8) == ""


def test_a_job_goes_back_from_damage_and_is_kept_when_it_cannot_be_restored(rig):
    job = start(rig, *JOB, *HOLDER)
    value(job, "count(), (listener := listen()).fileno()")
    older = rig.dump(job, "--leave-running")["id"]
    assert_kept(rig, REFUSED, "in use", *HOLDER)
    assert_kept(
        rig,
        REFUSED,
        "CAP_NET_ADMIN",
        *HOLDER,
        through=["setpriv", "--inh-caps=-all", "--bounding-set=-net_admin"],
    )
    packs = set((rig.store / "packs").iterdir())
    value(job, "count()")
    newer = preempt(job)
    for pack in set((rig.store / "packs").iterdir()) - packs:
        pack.unlink()
    copy = restore(rig, *HOLDER)
    assert f"older dump {older}" in copy.errors.so_far()
    assert value(copy, "count()") == 2
    copy.finish()

    for dump in older, newer:
        (rig.store / f"snapshots/{dump}.snapshot").write_text("rot")
    assert_kept(rig, DAMAGED, "cannot be read", *JOB, *HOLDER)
    start(rig, *HOLDER).await_message("starting cold")
    assert_kept(rig, FAILED, "cannot read the store", "--store=/dev/null/x", *JOB, *HOLDER)


@pytest.mark.parametrize("init", [[], ["setsid", "sh", "-c", '"$@"; exit', "sh"]])
def test_a_job_that_ends_its_container_keeps_no_more_dumps_than_it_was_told(rig, init):
    container = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", *init]
    for number, options in enumerate([("--tag=it",), ("--restore=it",), ("--restore=it",)], 1):
        job = rig.spawn_snapctl("run", *options, "--keep=1", *JOB, *HOLDER, through=container)
        job.read_reply() if number == 1 else job.await_message("Restored snapshot")
        assert value(job, "count()") == number
        os.kill(rig.json("status", job.pid)["pid"], signal.SIGUSR2)
        job.wait()
        assert len(rig.listed()) == 1
        assert init or "gpusnap: dump" in job.errors.whole()


@pytest.mark.parametrize(
    ("through", "cause"),
    [
        (["env", "GPUSNAP_CRIU=/none"], "/none"),
        (["env", "GPUSNAP_STORE=/dev/null/x"], "store"),
        (["env", "GPUSNAP_SIGNAL=none"], "none"),
        (["env", "WORLD_SIZE=4", "LOCAL_WORLD_SIZE=2"], "spans hosts"),
        (["unshare", "--map-root-user"], "user namespace"),
        (
            ["unshare", "--mount", "sh", "-c", 'mount -o bind,ro /tmp /tmp && exec "$@"', "sh"],
            "needs a /tmp",
        ),
    ],
)
def test_a_job_that_cannot_dump_is_told_at_its_start(rig, through, cause):
    job = rig.spawn_snapctl("run", *JOB, *HOLDER, through=through)
    job.await_message(f"will not be able to dump.*{cause}")
    job.read_reply()
    status = rig.json("status", job.pid)
    assert "dump" not in status["possible"]
    assert cause in (status["why_no_dump"] or status["reasons"][0])
    assert re.search("Dump +not possible", rig.text("status", job.pid))


def test_a_job_that_gives_up_root_is_told_too(rig):
    with tempfile.TemporaryDirectory() as name:
        public = Path(name)
        tree.share_workload(public)
        job = rig.start(
            public / "buffers",
            through=[*NOBODY, "env", "-C", public, f"LD_LIBRARY_PATH={public}"],
            preload=[public / tree.SHIM.name],
            GPUSNAP_ON_SIGNAL="dump",
        )
        job.await_message("only root's programs")
        assert "dump" not in rig.json("status", job.pid)["possible"]


def test_status_judges_any_other_program_by_its_own_criu(rig):
    program = rig.start("buffers")
    assert "dump" in rig.json("status", program.pid)["possible"]
    assert "dump" not in rig.json("status", program.pid, GPUSNAP_CRIU="/none")["possible"]
