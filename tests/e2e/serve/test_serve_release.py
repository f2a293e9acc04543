"""`serve` asks a copy about its work, and that may hold the library of the released commit."""

from contextlib import ExitStack

import pytest

from e2e.serve.test_serve import WORK_IDLE, Service, assert_finishes, dump_backend
from e2e.store.test_release import OLD_LIBRARY, release  # noqa: F401

pytestmark = [pytest.mark.release, pytest.mark.simulated, pytest.mark.timeout(600)]


@pytest.mark.criu
def test_a_copy_with_the_released_library_finishes_its_work_and_goes_idle(rig):
    with ExitStack() as closer:
        service = Service(rig, dump_backend(rig, **OLD_LIBRARY), closer, WORK_IDLE)
        assert_finishes(service, "queues")
