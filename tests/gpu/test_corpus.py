"""Real programs give the same bits through suspends and resumes as they do undisturbed."""

from contextlib import closing

import pytest

from benchmarks.corpus.catalogue import PROGRAMS, is_built
from benchmarks.corpus.table import trouble_of
from benchmarks.corpus.trial import Trial

from .cycles import CYCLES

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_survive_suspends(name, gpusnap, tmp_path, run_folder):
    if not is_built(name, gpusnap.build):
        pytest.skip("needs a tree that was configured with -Dold_toolkit")
    with closing(Trial(name, gpusnap, tmp_path, run_folder / "caches")) as trial:
        trial.try_ours(CYCLES)
        print(*trial.describe(), sep="\n")
    ours = trial.result["ours"]
    assert ours["verdict"] == "identical", trouble_of(ours)
    assert len(ours["cycles"]) == CYCLES
