import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def lasting():
    """A folder that is no cache, nor for temporary files."""
    with tempfile.TemporaryDirectory(dir="/opt") as name:
        yield Path(name)
