"""The guards stop no program that does only what its user may."""

import os

import pytest

from e2e.agent.host import BOB, STAFF
from e2e.holding import value
from e2e.rig import REFUSED

pytestmark = [pytest.mark.criu, pytest.mark.driver_agnostic]


@pytest.mark.parametrize("by_root", [False, True])
def test_a_copy_has_what_its_user_may_use_but_not_read(host, by_root):
    project, user = host.folder / "project", host.user(groups=[STAFF])
    project.mkdir()
    (project / "unlisted").mkdir(0o711)
    (project / "log").touch()
    for path, mode in (project, 0o2770), (project / "log", 0o620):
        os.chown(path, BOB, STAFF)
        path.chmod(mode)
    program = user.hold(
        f"os.chdir('{project}/unlisted'); named = os.open('.', os.O_PATH)",
        "log = open('../log', 'ab', buffering=0)",
    )
    dumper = host.root if by_root else user
    dumper.dump(program)
    copy = dumper.copy_of(program)
    view = "os.getcwd(), os.path.samefile(named, '.'), log.write(b'a')"
    assert value(copy, view) == [f"{project}/unlisted", True, 1]
    assert (project / "log").read_text() == "a"


def test_a_copy_has_a_deleted_socket_from_a_private_folder(alice):
    alice.dump_of(
        "path = os.path.abspath('socket'); old = socket.create_server(path, family=socket.AF_UNIX)",
        "ours = socket.socket(socket.AF_UNIX); ours.connect(path); theirs = old.accept()[0]",
        "os.unlink(path)",
    )
    view = "ours.send(b'a'), theirs.recv(9).decode(), os.path.exists(path)"
    assert value(alice.copy(), view) == [1, "a", False]


def test_no_program_is_ended_for_a_dump_that_the_agent_could_not_restore(alice, vault):
    os.mkfifo(vault / "fifo", 0o644)
    program = alice.hold(
        f"fifo = os.open('{vault}/fifo', os.O_NONBLOCK); folder = os.open('{vault}', os.O_RDONLY)"
    )
    vault.chmod(0o711)
    complaint = alice.error(REFUSED, "dump", program.pid)
    assert "named pipe" in complaint and f"{vault}, which you may not open" in complaint
    assert value(program, "count()") == 1
