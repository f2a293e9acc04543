"""Markers and fixtures for every test that runs the built library.

GPUSNAP_BUILD names the build tree, and GPUSNAP_TEST_DRIVER is `simulated` or `real`.
"""

import ctypes
import fcntl
import signal
import subprocess
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

pytest.register_assert_rewrite("e2e")

from e2e import sharing, tree  # noqa: E402
from e2e.rig import Rig  # noqa: E402

NEEDS = {"gpu": "real", "simulated": "simulated"}
CLONE_NEWNET = 0x40000000


def enter_own_network() -> None:
    """Or another worker could take the port of a server that is dumped, before it is restored."""
    if ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "simulated: needs the simulated driver's settings")
    for number in signal.SIGINT, signal.SIGHUP:  # which `&` and nohup would have children ignore
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    if tree.DRIVER not in NEEDS.values():
        raise pytest.UsageError(f"GPUSNAP_TEST_DRIVER is {tree.DRIVER!r}, not simulated or real")
    if not tree.SHIM.exists():
        raise pytest.UsageError(f"{tree.SHIM} is missing: build it, or set GPUSNAP_BUILD")
    if hasattr(config, "workerinput") and tree.DRIVER == "simulated":
        enter_own_network()


def pytest_report_header() -> str:
    return f"gpusnap: {tree.BUILD} on the {tree.DRIVER} driver"


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    is_sanitized = tree.sanitizer_runtime() or tree.sanitizer_runtime(tree.SNAPCTL)
    for item in items:
        for marker, driver in NEEDS.items():
            if item.get_closest_marker(marker) and driver != tree.DRIVER:
                item.add_marker(pytest.mark.skip(reason=f"needs the {driver} driver"))
        if item.get_closest_marker("criu") and not tree.is_privileged():
            item.add_marker(pytest.mark.skip(reason="CRIU needs root, with CAP_SYS_ADMIN"))
        if item.get_closest_marker("criu") and tree.sanitizer_runtime():
            item.add_marker(pytest.mark.skip(reason="CRIU crashes on a sanitizer's shadow memory"))
        if item.get_closest_marker("unsanitized") and is_sanitized:
            item.add_marker(pytest.mark.skip(reason="needs a build with no sanitizer"))
        for marker, program in ("rclone", sharing.RCLONE), ("s3", sharing.WEED):
            if item.get_closest_marker(marker) and not program:
                item.add_marker(pytest.mark.skip(reason="needs what tools/get-storage unpacks"))


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory: pytest.TempPathFactory, pytestconfig: pytest.Config) -> Path:
    """One folder for all the workers of a run."""
    folder = tmp_path_factory.getbasetemp()
    return folder.parent if hasattr(pytestconfig, "workerinput") else folder


@pytest.fixture(autouse=True)
def gpu_turn(request: pytest.FixtureRequest, run_folder: Path) -> Iterator[Callable[[bool], None]]:
    """Gives an `exclusive` test the real GPU to itself. The queue keeps it from starving. A test
    that needs that only later calls this with True."""
    with open(run_folder / "gpu.lock", "w") as gpu:

        def take(alone: bool) -> None:
            fcntl.flock(gpu, fcntl.LOCK_UN)
            with open(run_folder / "queue.lock", "w") as queue:
                fcntl.flock(queue, fcntl.LOCK_EX)
                fcntl.flock(
                    gpu, fcntl.LOCK_EX if alone and tree.DRIVER == "real" else fcntl.LOCK_SH
                )

        take(bool(request.node.get_closest_marker("exclusive")))
        yield take


@pytest.fixture
def rig(tmp_path: Path, gpu_turn: object) -> Iterator[Rig]:
    rig = Rig(tmp_path)
    yield rig
    rig.close()


@pytest.fixture
def pool():
    """A name that no other pool has. It is no plain file name."""
    stem = uuid.uuid4().hex
    yield f"{stem} ../é"
    for table in Path("/dev/shm").glob(f"gpusnap-pool*-{stem}*"):
        table.unlink()
