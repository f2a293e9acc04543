"""Files that a program writes, and databases above all, stay true in its copies."""

import contextlib
import os
import shutil
import sqlite3
import stat
from pathlib import Path

import pytest

from e2e import tree
from e2e.dump.verdict import assert_refused_by_all
from e2e.holding import HOLDER, PYTHON, start_holder, value

pytestmark = [pytest.mark.criu, pytest.mark.driver_agnostic]

MODES = ["delete", "truncate", "wal"]


def new_instance(rig, program):
    """A copy such as a server gets."""
    copy = rig.spawn_snapctl("run", "--restore", "latest", *program.command, **PYTHON)
    copy.pid = int(copy.await_message(r"as process (\d+)")[1])
    return copy


def crash(rig, program):
    rig.end(rig.adopt(program.pid))
    program.wait()


def start_with_database(rig, path, mode):
    return start_holder(
        rig,
        "start()",
        f"import sqlite3; database = sqlite3.connect('{path}', isolation_level=None)",
        "sql = lambda text: [row[0] for row in database.execute(text)]",
        f"sql('pragma journal_mode={mode}'), sql('create table events(name, filling)')",
        "add = lambda name: sql(f'insert into events values({name!r}, zeroblob(9000))')",
        "add('before')",
    )


def rows(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
        return [name for (name,) in database.execute("select name from events")]


@pytest.mark.parametrize("mode", MODES)
def test_a_database_keeps_the_rows_of_every_copy(rig, lasting, mode):
    path = lasting / "events.db"
    program = start_with_database(rig, path, mode)
    rig.dump(program, "--leave-running")
    value(program, "add('original')")
    beside = rig.copy_of(program)
    value(beside, "add('beside')")
    value(program, "add('again')")
    crash(rig, beside)
    crash(rig, program)
    names = ["before", "original", "beside", "again"]
    for name in "first", "second", "third":
        copy = new_instance(rig, program)
        assert value(copy, "sql('select name from events')") == names
        value(copy, f"add({name!r})")
        names.append(name)
        crash(rig, copy)
        if name != "first":  # the last reader to leave deletes the journal
            assert rows(path) == names


@pytest.mark.parametrize("mode", MODES)
def test_a_transaction_goes_on_and_later_rows_are_set_aside(rig, lasting, mode):
    path = lasting / "events.db"
    program = start_with_database(rig, path, mode)
    value(program, "sql('begin'), add('open')")
    rig.dump(program, "--leave-running")
    value(program, "sql('commit'), add('later')")
    assert_refused_by_all(rig, str(path), "in a transaction")
    crash(rig, program)
    copy = rig.copy_of(program)
    value(copy, "add('copy'), sql('commit')")
    copy.finish()
    assert rows(path) == ["before", "open", "copy"]
    (later,) = lasting.glob("events.db.later-??????")
    assert rows(later) == ["before", "open", "later"]


def test_a_database_travels_with_its_log(rig):
    path = rig.folder / "data/events.db"
    path.parent.mkdir()
    program = start_with_database(rig, path, "wal")
    rig.dump(program)
    shutil.rmtree(path.parent)
    for name in "first", "second":
        copy = rig.copy_of(program)
        value(copy, f"add({name!r})")
        crash(rig, copy)
    assert rows(path) == ["before", "first", "second"]


@pytest.mark.parametrize(("mode", "cause"), [("delete", "another file"), ("wal", "missing")])
def test_a_database_that_a_copy_could_not_write_is_refused(rig, lasting, mode, cause):
    path = lasting / "events.db"
    rig.dump(start_with_database(rig, path, mode))
    path.rename(lasting / "moved")
    if mode == "delete":
        shutil.copy(lasting / "moved", path)
    assert_refused_by_all(rig, str(path), cause)


def test_a_database_of_many_files_is_not_put_back_in_part(rig, lasting):
    locking = "import fcntl; lock = open('LOCK', 'w+'); fcntl.lockf(lock, fcntl.LOCK_EX)"
    log = "log = open('000003.log', 'wb', 0)"
    program = start_holder(rig, "start()", f"os.chdir('{lasting}')", locking, log)
    rig.dump(program)
    copy = rig.copy_of(program)
    value(copy, "log.write(b'row')")
    copy.finish()
    assert_refused_by_all(rig, "000003.log has been written")


@pytest.mark.parametrize("mode", ["wb", "w+b"])
def test_new_instances_write_on_after_each_other(rig, lasting, mode):
    program = start_holder(rig, "start()", f"it = open('{lasting}/visits', {mode!r}, 0)")
    value(program, "it.write(b'0')")
    rig.dump(program)
    for digit in "123":
        copy = new_instance(rig, program)
        value(copy, f"it.write(b'{digit}')")
        copy.finish()
    assert [path.read_text() for path in lasting.iterdir()] == ["0123"]


def test_a_new_instance_does_not_take_a_file_that_it_had_to_itself(rig, lasting):
    locking = "import fcntl; fcntl.flock(it, fcntl.LOCK_EX)"
    program = start_holder(rig, "start()", f"it = open('{lasting}/table', 'a+b', 0)", locking)
    rig.dump(program)
    (lasting / "table").write_text("row")
    cold = rig.spawn_snapctl("run", "--restore", "latest", *program.command, **PYTHON)
    cold.await_message("table has been written")


@pytest.mark.parametrize("mode", ["wb", "w+b"])
@pytest.mark.parametrize("next_save", [None, b"x", b"another one"])
def test_a_dump_in_the_middle_of_a_save_restores(rig, lasting, mode, next_save):
    draft = lasting / "draft/weights"
    draft.parent.mkdir()
    program = start_holder(rig, "start()", f"it = open('{draft}', {mode!r}, 0); it.write(b'half')")
    rig.dump(program, "--leave-running")
    value(program, "it.write(b' and half'), it.close()")
    draft.parent.rename(lasting / "saved")
    if next_save:
        draft.parent.mkdir()
        draft.write_bytes(next_save)
    value(rig.copy_of(program), "it.write(b' again')")
    assert draft.read_bytes() == b"half again"
    assert (lasting / "saved/weights").read_bytes() == b"half and half"
    assert [path.read_bytes() for path in draft.parent.glob("*.later-*")] == [next_save][
        : bool(next_save)
    ]


def permissions(folder):
    statuses = {path: path.lstat() for path in folder.rglob("*")}
    return {
        path: (stat.filemode(it.st_mode), it.st_uid, it.st_gid) for path, it in statuses.items()
    }


@pytest.mark.simulated
@pytest.mark.parametrize("user", [0, 65534])
def test_modes_and_owners_come_back(rig, lasting, user):
    lasting.chmod(0o755)
    top = lasting / ".cache"
    layout = [
        (".", 0o755, 0, 0),
        ("private", 0o700, user, 7),
        ("private/shared", 0o3775, user, 8),
        ("sealed", 0o555, 9, 9),
        ("sealed/token", 0o644, 0, 9),
        ("private/shared/state", 0o666, 9, 8),
        ("private/shared/log", 0o660, user, 8),
    ]
    for name, mode, uid, gid in layout:
        path = top / name
        path.mkdir() if mode & stat.S_IXUSR else path.touch()
        os.chown(path, uid, gid)
        path.chmod(mode)
    for path in tree.SHIM, tree.PROGRAMS / "buffers", tree.SIMULATOR / "libcuda.so.1":
        shutil.copy(path, lasting)
    shutil.copytree(tree.IMAGES, lasting / "images")
    holding = 'exec 7<sealed/token 8<>private/shared/state 9>>private/shared/log; exec "$@"'
    as_user = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
    opening = ["env", "-C", top, "sh", "-c", holding, "sh"]
    program = rig.start(
        lasting / "buffers",
        through=[*as_user, *opening, "env", "-C", lasting, f"LD_LIBRARY_PATH={lasting}"],
        preload=[lasting / tree.SHIM.name],
    )
    before = permissions(top)
    rig.dump(program)
    shutil.rmtree(top)
    rig.copy_of(program)
    assert permissions(top) == before


BLOCK = (
    "block = lambda name: mmap.mmap("
    "(fd := os.open(f'/dev/shm/{name}', os.O_RDWR | os.O_CREAT), os.ftruncate(fd, 4))[0], 4)"
)


def with_own_shared_memory(rig):
    """A command that enters a mount namespace which has a /dev/shm of its own."""
    script = 'mount -t tmpfs shm /dev/shm && mkdir /dev/shm/data && exec "$@"'
    keeper = rig.start_plain(
        *HOLDER, "0", through=["unshare", "--mount", "sh", "-c", script, "sh"], **PYTHON
    )
    return ["nsenter", f"--target={keeper.pid}", "--mount", "--wd"], Path(
        f"/proc/{keeper.pid}/root/dev/shm"
    )


@pytest.mark.parametrize("held", [True, False])
def test_clones_never_see_each_others_shared_memory(rig, held):
    through, folder = with_own_shared_memory(rig)
    early = "it = block('ring'); it[:] = b'dump'" if held else "0"
    program = start_holder(rig, "start()", BLOCK, early, through=through)
    rig.dump(program)
    clones = [rig.copy_of(program, through=through) for _ in range(3)]
    (folder / "data/set").touch()
    for number, clone in enumerate(clones):
        assert value(clone, "block('ring')[:] == b'dump'") == held
        value(clone, f"block('ring')[:] = b'own{number}'")
        assert value(clone, "os.listdir('/dev/shm/data')") == ["set"]
    for number, clone in enumerate(clones):
        assert value(clone, "block('ring')[:].decode()") == f"own{number}"
        assert not held or value(clone, "it[:].decode()") == f"own{number}"
        value(clone, "os.unlink('/dev/shm/ring')")


def test_a_new_instance_gets_its_shared_memory_as_it_was_and_leaves_no_old_one(rig):
    program = start_holder(
        rig, "start()", BLOCK, f"it = block('{rig.folder.name}-{os.getpid()}'); it[:] = b'dump'"
    )
    pattern = f"{rig.folder.name}-{os.getpid()}*"
    try:
        rig.dump(program)
        for _ in range(2):
            copy = new_instance(rig, program)
            assert value(copy, "it[:].decode()") == "dump"
            value(copy, "it[:] = b'used'")
            copy.finish()
        assert len(list(Path("/dev/shm").glob(pattern))) == 1
    finally:
        for path in Path("/dev/shm").glob(pattern):
            path.unlink()
