"""What a copy needs of its host: files, a driver and a GPU."""

import fcntl
import os
import shutil
from pathlib import Path

import pytest

from e2e import tree
from e2e.dump.verdict import assert_refused_by_all, why_not
from e2e.holding import start_holder, value
from e2e.rig import REFUSED, RETRY

pytestmark = [pytest.mark.criu, pytest.mark.driver_agnostic]
simulated = pytest.mark.simulated

MAP = "it = mmap.mmap(os.open({!r}, os.O_RDONLY), 0, prot=mmap.PROT_READ)"
WAYS_TO_WRITE = {
    "both ways": "it = os.open('out', os.O_RDWR)",
    "write-only": "it = os.open('out', os.O_WRONLY)",
    "mapped": "it = mmap.mmap(os.open('out', os.O_RDWR), 0)",
}


def hold_mapped(rig, path, **options):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text("as it was")
    return start_holder(rig, "start()", MAP.format(str(path)), **options)


@pytest.mark.parametrize("name", ["cache/launcher.so", "cache/odd \n\udcff (deleted)"])
def test_a_cached_file_is_put_back(rig, name):
    path = rig.folder / name
    program = hold_mapped(rig, path)
    rig.dump(program)
    shutil.rmtree(path.parent)
    assert value(rig.copy_of(program), "it[:].decode()") == "as it was"
    assert path.read_text() == "as it was"


def test_a_cache_that_the_environment_names_travels(rig, lasting):
    program = hold_mapped(rig, lasting / "launcher.so", TRITON_CACHE_DIR=lasting)
    rig.dump(program)
    (lasting / "launcher.so").unlink()
    assert value(rig.copy_of(program), "it[:].decode()") == "as it was"


def test_a_cached_file_that_has_changed_is_left_alone(rig):
    path = rig.folder / "launcher.so"
    program = hold_mapped(rig, path)
    rig.dump(program)
    path.write_text("AS IT IS!")
    assert value(rig.copy_of(program), "it[:].decode()") == "as it was"
    assert path.read_text() == "AS IT IS!"


def test_a_file_that_was_deleted_before_the_dump_travels(rig, lasting):
    program = hold_mapped(rig, lasting / "old.so")
    (lasting / "old.so").unlink()
    rig.dump(program)
    assert value(rig.copy_of(program), "it[:].decode()") == "as it was"
    assert not (lasting / "old.so").exists()


def test_other_files_are_compared_by_content(rig, lasting):
    path = lasting / "library.so"
    program = hold_mapped(rig, path)
    rig.dump(program)
    assert {"path": str(path), "size": 9, "travels": False} in rig.json("show", "latest")["files"]
    times = path.stat()
    path.write_text("AS IT IS!")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert_refused_by_all(rig, str(path), "changed")
    path.unlink()
    assert_refused_by_all(rig, str(path), "missing")
    path.write_text("as it was")
    assert why_not(rig) is None
    assert value(rig.copy_of(program), "it[:].decode()") == "as it was"


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_text("AS IT IS!")])
def test_a_dump_that_includes_a_file_outlasts_it(rig, lasting, harm):
    path = lasting / "library.so"
    program = hold_mapped(rig, path)
    rig.dump(program, "--leave-running", "--tag=without")
    rig.dump(program, "--include", path)
    harm(path)
    assert "dump it again with --include" in rig.error(REFUSED, "restore", "without")
    assert value(rig.copy_of(program), "it[:].decode()") == "as it was"


def test_included_files_travel(rig, lasting):
    program = hold_mapped(rig, lasting / "model/held")
    (lasting / "model/config").write_text("settings")
    (lasting / "model/link").symlink_to("config")
    (lasting / "single").write_text("one")
    rig.dump(program, "--include", f"{lasting}/model/", "--include", lasting / "single")
    shutil.rmtree(lasting / "model")
    (lasting / "single").unlink()
    reading = (
        f"it[:].decode(), open('{lasting}/model/link').read(), open('{lasting}/single').read()"
    )
    assert value(rig.copy_of(program), reading) == ["as it was", "settings", "one"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_each_copy_has_its_own_semaphore(rig, method):
    program = start_holder(rig, "start()", f"lock = multiprocessing.get_context('{method}').Lock()")
    name = value(program, "lock._semlock.name")
    paths = [Path(f"/dev/shm/sem.{name[1:]}")] if name else []
    try:
        rig.dump(program, "--leave-running")
        rig.dump(program, "--leave-running")
        assert value(program, "lock.acquire(False)")
        first = rig.copy_of(program)
        assert value(first, "lock.acquire(False), lock.acquire(False)") == [True, False]
        for path in paths:
            path.unlink()
        assert value(rig.copy_of(program), "lock.acquire(False)")
    finally:
        for path in paths:
            path.unlink(missing_ok=True)


@simulated
def test_another_driver_release_is_refused(rig):
    report = rig.dump(rig.start("buffers"))
    assert report["driver"] == "580.0.1"
    assert_refused_by_all(rig, "580.0.1", "580.0.2", LD_LIBRARY_PATH=tree.SIMULATOR / "next")
    assert "580.0.1" in why_not(rig, "--driver", "580.0.2")
    assert "under 580.0.2 the program must be dumped again" in rig.text(
        "list", "--driver", "580.0.2"
    )
    assert why_not(rig, "--driver", "580.0.1") is None
    assert rig.json("doctor", "latest")["ok"]


@simulated
def test_another_model_of_gpu_is_refused(rig):
    rig.dump(rig.start("buffers"))
    assert_refused_by_all(rig, "Simulated GPU", "Other GPU", SIMCUDA_GPUS="1:Other GPU")


@simulated
@pytest.mark.parametrize("engine", ["replay", "driver"])
def test_a_copy_moves_to_another_gpu(rig, engine):
    rig.environment |= {"SIMCUDA_DEVICE_FILE": str(rig.folder / "device"), "SIMCUDA_DEVICES": "2"}
    program = rig.start("buffers", CUDA_VISIBLE_DEVICES=1)
    rig.dump(program, "--engine", engine)
    program.wait()
    watchers = [rig.start_plain("filler", CUDA_VISIBLE_DEVICES=index) for index in (0, 1)]
    before = [watcher.ask_aside("measure")["free"] for watcher in watchers]
    copy = rig.copy_of(program, "--device", "0")
    after = [watcher.ask_aside("measure")["free"] for watcher in watchers]
    assert after[0] < before[0]
    assert after[1] == before[1]
    assert "bus id" in copy.errors.so_far()
    rig.cycle(copy)
    rig.assert_unharmed(copy)


@simulated
def test_a_copy_moves_to_another_host_and_its_new_bus_id_is_reported(rig):
    host = rig.folder / "host"
    rig.environment["SIMCUDA_HOST_FILE"] = str(host)
    program = rig.start("buffers")
    rig.dump(program)
    host.write_text("SIMCUDA_GPUS=7\n")
    copy = rig.copy_of(program)
    assert "0000:01:00.0" in copy.errors.so_far()
    assert "0000:08:00.0" in copy.errors.so_far()
    rig.assert_unharmed(copy)


@simulated
def test_a_driver_before_580_restores_only_on_the_same_gpu(rig):
    host = rig.folder / "host"
    rig.environment |= {"SIMCUDA_HOST_FILE": str(host), "SIMCUDA_VERSION": "12090"}
    program = rig.start("buffers")
    rig.dump(program)
    host.write_text("SIMCUDA_GPUS=7\n")
    assert_refused_by_all(rig, "another GPU needs driver 580")
    host.unlink()
    rig.assert_unharmed(rig.copy_of(program))


@simulated
@pytest.mark.parametrize("later", ["a", "b", "a and more"])
@pytest.mark.parametrize("way", WAYS_TO_WRITE)
def test_a_full_gpu_refuses_a_restore_with_no_file_touched(rig, way, later):
    rig.environment |= {
        "SIMCUDA_DEVICE_FILE": str(rig.folder / "device"),
        "SIMCUDA_MEMORY": str(160 * tree.MIB),
    }
    (rig.folder / "out").write_text("a")
    program = start_holder(rig, "start(64 << 20)", WAYS_TO_WRITE[way])
    rig.dump(program)
    other = start_holder(rig, "start(64 << 20)")
    if later != "a":
        (rig.folder / "out").write_text(later)
    assert "GPU memory" in rig.error(RETRY, "restore", "latest")
    assert [path.read_text() for path in rig.folder.glob("out*")] == [later]
    other.kill()
    assert value(rig.copy_of(program), "open('out').read()") == "a"


def test_shared_memory_comes_along(rig):
    program = start_holder(
        rig,
        "start()",
        "from multiprocessing.shared_memory import SharedMemory",
        "block, number = SharedMemory(create=True, size=4096), multiprocessing.Value('i', 7)",
        "block.buf[0] = 5",
    )
    path = Path("/dev/shm", value(program, "block.name"))
    try:
        rig.dump(program)
        assert value(rig.copy_of(program), "block.buf[0], number.value") == [5, 7]
    finally:
        path.unlink(missing_ok=True)


def test_every_cause_is_named_by_all(rig, lasting):
    program = hold_mapped(rig, lasting / "first")
    (lasting / "second").touch()
    value(program, f"second, it = open('{lasting}/second'), (it, listen())")
    value(program, "import fcntl; pid = open('pid', 'a'); fcntl.flock(pid, fcntl.LOCK_EX)")
    port = value(program, "it[1].getsockname()[1]")
    rig.dump(program, "--leave-running")
    (lasting / "first").unlink()
    (lasting / "second").write_text("other")
    causes = "first open, which is missing", "second open, which has changed", f"port {port}"
    assert_refused_by_all(rig, *causes, f"lock on {rig.folder}/pid")


@pytest.mark.parametrize(
    "name",
    [
        ".cache/huggingface/hub/models--a--b/blobs/1",
        "downloads/model.safetensors",
        "downloads/pytorch_model.bin",
    ],
)
def test_a_model_is_neither_stored_nor_put_back_in_part(rig, name):
    path = rig.folder / name
    rig.dump(hold_mapped(rig, path))
    assert {"path": str(path), "size": 9, "travels": False} in rig.json("show", "latest")["files"]
    shutil.rmtree(path.parent)
    assert_refused_by_all(rig, str(path), "missing")
    assert not path.parent.exists()


def test_a_compilers_cache_travels_from_the_folder_of_models(rig):
    path = rig.folder / "huggingface/triton/launcher.so"
    rig.dump(hold_mapped(rig, path))
    shutil.rmtree(path.parent)
    rig.json("restore", "latest")  # the copy has no input, and ends by itself
    assert path.exists()


def test_the_image_of_a_killed_dump_is_deleted_by_the_next(rig):
    script = 'mount -B "$0" /var/tmp && exec "$@"'
    through = ["unshare", "--mount", "sh", "-c", script, rig.folder]
    left, in_use = (rig.folder / f"gpusnap-scratch-{name}" for name in ("killed", "active"))
    program = start_holder(rig)
    in_use.mkdir()
    with open(in_use / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for words in ["dump", program.pid], ["prune"]:
            left.mkdir()
            (left / "lock").touch()
            (left / "pages-1.img").touch()
            assert rig.spawn_snapctl(*words, through=through).wait() == 0
            assert [*rig.folder.glob("gpusnap-scratch-*")] == [in_use]


@pytest.mark.parametrize("fate", ["replaced", "removed"])
def test_the_library_travels(rig, lasting, fate):
    library = Path(shutil.copy(tree.SHIM, lasting))
    program = start_holder(rig, preload=[library])
    rig.dump(program)
    library.unlink()
    if fate == "replaced":
        library.write_bytes(tree.SHIM.read_bytes() + b"a later release")
    for generation in 1, 2:
        copy = rig.copy_of(program)
        rig.cycle(copy)
        assert value(copy, "count()") == generation
        rig.dump(copy)


def test_many_files_restore_under_the_limit_that_they_had(rig):
    limit = ["prlimit", "--nofile=1024"]
    many = "it = [open(f'{number}', 'w+') for number in range(700)]"
    program = start_holder(rig, "start()", many, through=limit)
    low = ["prlimit", "--nofile=800", "setpriv", "--bounding-set=-sys_resource"]
    refused = rig.spawn_snapctl("dump", program.pid, through=low)
    assert refused.wait() == REFUSED
    assert "ulimit -n" in refused.errors.whole()
    assert rig.spawn_snapctl("dump", program.pid, through=limit).wait() == 0
    for command in "doctor", "restore":
        refused = rig.spawn_snapctl(command, "latest", through=low)
        assert refused.wait() == REFUSED
        assert "ulimit -n" in refused.errors.whole()
    assert value(rig.copy_of(program, through=limit), "sum(file.write('x') for file in it)") == 700
