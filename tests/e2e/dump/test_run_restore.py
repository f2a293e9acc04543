"""`run --restore` serves nothing stale, and throws no progress away."""

import os
import re
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from e2e import tree
from e2e.holding import HOLDER, value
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
    rig.dump(start(rig, *words))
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
    instance = dict.fromkeys(["HOSTNAME", "SLURM_JOB_ID", "DB_SERVICE_HOST", "TERM"], "another")
    instance |= {"DB_PORT": "tcp://10.0.0.1:5432", "BUILD_ID": "2", "GPUSNAP_KEEP": "3"}
    instance |= {"CUDA_VISIBLE_DEVICES": "0"}
    assert differences(rig, *words, **instance) == ""
    assert "DB_PORT" in differences(rig, *words, DB_PORT=5432)
    write(rig, {"made/old.png": "new"})
    assert (
        differences(rig, "--ignore", "A", "--ignore=./made", *words, A=1, B=1, GPUSNAP_IGNORE="B,C")
        == ""
    )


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
    assert re.search("started, [^,]*weights has changed$", differences(rig, *words, KEY=1))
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


def test_a_job_waits_for_a_full_gpu(rig):
    device = {"SIMCUDA_DEVICE_FILE": str(rig.folder / "device"), "SIMCUDA_MEMORY": str(160 * MIB)}
    rig.environment |= device
    words = *HOLDER, "start(64 << 20)"
    job = start(rig, *JOB, *words)
    value(job, "count()")
    preempt(job)
    other = rig.start(*words)
    assert_kept(rig, RETRY, "(GPU memory|another restore)", "--timeout=0.1", *words)
    copy = rig.spawn_snapctl("run", "--restore=it", *words)
    copy.await_message("waiting.*GPU memory")
    other.kill()
    assert value(copy, "count()") == 2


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


def test_a_job_as_pid_1_can_dump(rig):
    container = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    job = rig.spawn_snapctl("run", *JOB, *HOLDER, through=container)
    job.read_reply()
    os.kill(rig.json("status", job.pid)["pid"], signal.SIGUSR2)
    job.wait()
    assert len(rig.listed()) == 1


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--criu=/none", "/none"), ("--store=/dev/null/x", "store"), ("--signal=none", "none")],
)
def test_a_job_that_cannot_dump_is_told_at_its_start(rig, flag, cause):
    job = rig.spawn_snapctl("run", *JOB, flag, *HOLDER)
    job.await_message(f"will not be able to dump.*{cause}")
    job.read_reply()
    status = rig.json("status", job.pid)
    assert "dump" not in status["possible"]
    assert cause in status["why_no_dump"]
    assert re.search("Dump +not possible", rig.text("status", job.pid))


def test_a_job_that_gives_up_root_is_told_too(rig):
    with tempfile.TemporaryDirectory() as name:
        public = Path(name)
        public.chmod(0o755)
        for path in tree.SHIM, tree.PROGRAMS / "buffers", tree.SIMULATOR / "libcuda.so.1":
            shutil.copy(path, public)
        shutil.copytree(tree.IMAGES, public / "images")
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
