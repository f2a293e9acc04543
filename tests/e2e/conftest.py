import uuid
from pathlib import Path

import pytest


@pytest.fixture
def pool():
    """A name that no other pool has. It is no plain file name."""
    stem = uuid.uuid4().hex
    yield f"{stem} ../é"
    for table in Path("/dev/shm").glob(f"gpusnap-pool*-{stem}*"):
        table.unlink()
