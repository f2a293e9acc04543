import tempfile
from pathlib import Path

import pytest

from e2e.agent.host import SYSTEM_PYTHON, Host, install


@pytest.fixture(scope="session")
def prefix():
    if not Path(SYSTEM_PYTHON).exists():
        pytest.skip(f"other users need {SYSTEM_PYTHON}")
    with tempfile.TemporaryDirectory(dir="/opt") as name:
        install(Path(name))
        yield Path(name)


@pytest.fixture
def bare_host(rig, prefix):
    """One whose agent is yet to be started."""
    with tempfile.TemporaryDirectory(dir="/opt") as name:
        host = Host(rig, prefix, Path(name))
        yield host
        for user in host.users:
            user.close()


@pytest.fixture
def host(bare_host):
    bare_host.start_agent()
    return bare_host


@pytest.fixture
def alice(host):
    return host.user()


@pytest.fixture
def vault(host):
    """A folder of root's that anyone may enter, with a file that only root may read."""
    folder = host.folder / "vault"
    folder.mkdir(0o755)
    (folder / "secret").write_text("root's own")
    (folder / "secret").chmod(0o600)
    return folder
