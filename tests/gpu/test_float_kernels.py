"""The float codec's kernels, which the simulated driver cannot run."""

import pytest
from e2e import tree

pytestmark = pytest.mark.gpu


def test_the_gpu_codes_and_decodes_as_the_cpu_does(rig):
    fatbin = tree.BUILD / "common/gpu/kernels.fatbin"
    program = rig.spawn(tree.BUILD / "tests/gpu/float_kernels", fatbin, preload=())
    assert program.wait() == 0, program.errors.whole()
