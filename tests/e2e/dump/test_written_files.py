"""Files that a program writes, and databases above all, stay true in its copies."""

import contextlib
import os
import shutil
import sqlite3
import stat
from pathlib import Path

import pytest

from e2e import tree
from e2e.dump.verdict import assert_refused_by_all, why_not
from e2e.holding import HOLDER, PYTHON, start_holder, value
from e2e.rig import MISSING, REFUSED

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


def start_with_database(rig, path, mode, *first):
    return start_holder(
        rig,
        "start()",
        *first,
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


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_new_instances_go_on_with_a_query_until_the_database_is_written(rig, lasting, mode):
    program = start_with_database(rig, lasting / "events.db", mode)
    value(program, "add('last'); query = database.execute('select name from events')")
    rig.dump(program)
    copies = [new_instance(rig, program) for _ in range(2)]
    for copy in copies:
        assert value(copy, "query.fetchall()") == [["before"], ["last"]]
    value(copies[0], "add('written')")
    for copy in copies:
        crash(rig, copy)
    rig.error(MISSING, "run", "--restore=latest", "--dry-run", *program.command)
    cold = rig.spawn_snapctl("run", "--restore", "latest", *program.command, **PYTHON)
    cold.await_message("in a transaction, and it has been written since")


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_database_travels_and_later_connections_share_it(rig, mode):
    path = rig.folder / "data/events.db"
    path.parent.mkdir()
    program = copy = start_with_database(rig, path, mode)
    names = ["before"]
    for name in "first", "second":
        rig.dump(copy)
        path.parent.rename(rig.folder / name)  # which keeps its inode from being used again
        copy = rig.copy_of(program)
        value(copy, f"later = sqlite3.connect('{path}', isolation_level=None, timeout=0)")
        value(copy, "sql('begin immediate')")
        value(copy, "import unittest; refusal = unittest.TestCase().assertRaisesRegex")
        value(copy, "refusal(sqlite3.Error, 'locked', later.execute, 'begin immediate')")
        value(copy, f"sql('commit'), later.close(), add({name!r})")
        names.append(name)
        assert rows(path) == names


def test_databases_may_come_back_with_each_others_inodes(rig, lasting):
    paths = [lasting / name for name in "abc"]
    opening = f"every = [sqlite3.connect(f'{lasting}/{{name}}') for name in 'abc']"
    each = "each = lambda text: [it.executescript(text) for it in every] and None"
    program = start_holder(rig, "start()", "import sqlite3", opening, each)
    value(program, "each('create table events(name)')")
    rig.dump(program)
    for old, new in zip("cbax", "xcba", strict=True):
        (lasting / old).rename(lasting / new)
    value(rig.copy_of(program), "each('insert into events values(1)')")
    assert [rows(path) for path in paths] == [[1]] * 3


def test_a_database_that_is_missing_or_is_another_is_refused(rig, lasting):
    path = lasting / "events.db"
    rig.dump(start_with_database(rig, path, "delete"))
    path.rename(lasting / "moved")
    assert_refused_by_all(rig, str(path), "missing")
    path.write_bytes((lasting / "moved").read_bytes().replace(b"before", b"unlike"))
    assert_refused_by_all(rig, str(path), "something else")


def load_unknown_sqlite(folder):
    """A statement that loads SQLite under another name, as if it were built in."""
    maps = Path("/proc/self/maps").read_text().split()
    library = next((word for word in maps if "/libsqlite3" in word), None)
    if not library:
        pytest.skip("needs a Python that loads libsqlite3")
    return f"engine = ctypes.CDLL('{shutil.copy(library, folder / 'engine.so')}')"


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_an_sqlite_that_is_built_in_needs_the_very_same_file(rig, lasting, mode):
    path = lasting / "events.db"
    rig.dump(start_with_database(rig, path, mode, load_unknown_sqlite(lasting)))
    assert why_not(rig) is None
    shutil.copy(path.rename(lasting / "moved"), path)
    assert_refused_by_all(rig, str(path), "another file in its place")


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_an_sqlite_that_is_built_in_needs_the_same_device_number(rig, lasting, mode):
    (lasting / "data").mkdir()
    path = lasting / "data" / "events.db"
    rig.dump(start_with_database(rig, path, mode, load_unknown_sqlite(lasting)))
    script = (
        'cd "$0" && mkdir top && mount -t tmpfs top top && mkdir top/u top/w && '
        "mount -t overlay -o lowerdir=data,upperdir=top/u,workdir=top/w,xino=off overlay data && "
        'stat -c %i data/events.db && exec "$@"'
    )
    through = ["unshare", "--mount", "sh", "-c", script, lasting]
    doctor = rig.spawn(tree.SNAPCTL, "doctor", "latest", preload=(), through=through)
    assert int(doctor.read_line()) == path.stat().st_ino
    assert doctor.wait() == REFUSED
    assert "another file in its place" in doctor.errors.whole()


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


def test_a_new_instance_gets_its_pid_file_as_it_was(rig, lasting):
    path = lasting / "server.pid"
    locking = "import fcntl; fcntl.flock(it, fcntl.LOCK_EX); it.write(b'12')"
    program = start_holder(rig, "start()", f"it = open('{path}', 'w+b', 0)", locking)
    rig.dump(program)
    path.write_text("345")
    new_instance(rig, program)
    assert path.read_text() == "12"


@pytest.mark.parametrize("mode", ["a", "w", "w+"])
def test_a_file_that_cannot_be_written_here_is_named_by_all(rig, lasting, mode):
    path = lasting / "out/file"
    path.parent.mkdir()
    rig.dump(start_holder(rig, "start()", f"it = open('{path}', {mode!r})"))
    read_only = ["unshare", "-m", "sh", "-c", 'mount -Br "$0" "$0" && exec "$@"', lasting]
    for command in "doctor", "restore":
        refused = rig.spawn_snapctl(command, "latest", through=read_only)
        assert refused.wait() == REFUSED
        assert f"{path}, and here that is read-only" in refused.errors.whole()
    shutil.rmtree(path.parent)
    path.parent.touch()
    assert_refused_by_all(rig, f"{path.parent} is not a folder")


def test_a_nameless_draft_can_still_be_given_its_name(rig, lasting):
    draft = f"it = os.open('{lasting}', os.O_TMPFILE | os.O_WRONLY, 0o640); os.write(it, b'half')"
    program = start_holder(rig, "start()", draft)
    rig.dump(program)
    naming = f"os.link(f'/proc/self/fd/{{it}}', '{lasting}/saved', src_dir_fd=it)"
    value(rig.copy_of(program), f"os.write(it, b' and half'), {naming}")
    assert (lasting / "saved").read_text() == "half and half"
    assert stat.S_IMODE((lasting / "saved").stat().st_mode) == 0o640


def test_what_a_job_goes_on_to_move_or_delete_does_not_strand_its_dump(rig, lasting):
    task = lasting / "inbox/task"
    task.parent.mkdir()
    task.write_text("work")
    old = f"os.mkdir('{lasting}/old'); folder = os.open('{lasting}/old', 0)"
    program = start_holder(rig, "start()", f"it = open('{task}')", old)
    rig.dump(program, "--leave-running")
    (lasting / "old").rmdir()
    task.write_text("more")
    assert_refused_by_all(rig, f"{task} open, which has changed")
    shutil.rmtree(task.parent)
    assert_refused_by_all(rig, f"{task} open, which is missing")
    task.parent.mkdir()
    assert value(rig.copy_of(program), "it.read(), os.listdir(folder)") == ["work", []]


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
    tree.share_workload(lasting)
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


def test_each_clone_can_write_its_database_in_shared_memory(rig):
    through, _ = with_own_shared_memory(rig)
    opening = "import sqlite3; database = sqlite3.connect('/dev/shm/db', isolation_level=None)"
    table = "database.execute('create table events(name)')"
    program = start_holder(rig, "start()", opening, table, through=through)
    rig.dump(program)
    for clone in [rig.copy_of(program, through=through) for _ in range(2)]:
        assert value(clone, "database.execute('insert into events values(0)').lastrowid") == 1


def test_a_clone_finds_its_own_mapped_file_by_name_in_any_folder(rig):
    early = "it = block('ring'); it[:] = b'dump'"
    program = start_holder(rig, "start()", BLOCK.replace("/dev/shm/", ""), early)
    rig.dump(program)
    clones = [rig.copy_of(program) for _ in range(2)]
    for number, clone in enumerate(clones):
        value(clone, f"it[:] = b'own{number}'")
    assert [value(clone, "block('ring')[:].decode()") for clone in clones] == ["own0", "own1"]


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
