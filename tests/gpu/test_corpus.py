"""Real programs give the same bits through suspends and a dump as they do undisturbed."""

from contextlib import closing
from dataclasses import dataclass, field

import pytest
from e2e import tree

from benchmarks.corpus.catalogue import PROGRAMS, is_built
from benchmarks.corpus.table import trouble_of
from benchmarks.corpus.trial import REFUSED, Trial
from benchmarks.gpusnap import Gpusnap, SnapctlError

from .cycles import CYCLES

pytestmark = pytest.mark.gpu

NO_SUSPEND = {"egl_interop"}
NO_DUMP = NO_SUSPEND | {
    "cupy_managed",
    "green_context",
    "nvdec",
    "nvjpeg",
    "optix",
    "profiler",
}


@dataclass(frozen=True)
class Alternating(Gpusnap):
    """Leaves every other resume to the program's next call, which may be to a private table."""

    dozes: list[bool] = field(default_factory=list)

    def suspend(self, pid, *options):
        self.dozes.append(len(self.dozes) % 2 == 1)
        try:
            return super().suspend(pid, *["--wake-on-use"] * self.dozes[-1])
        except SnapctlError as error:
            if error.status != REFUSED or "resume together" not in str(error):
                raise
        self.dozes[-1] = False
        return super().suspend(pid)

    def resume(self, pid):
        return {} if self.dozes[-1] else super().resume(pid)


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_survive_suspends_and_a_dump(name, gpusnap, tmp_path, run_folder):
    if not is_built(name, gpusnap.build):
        pytest.skip("needs a tree that was configured with -Dold_toolkit")
    alternating = Alternating(gpusnap.build, gpusnap.store)
    with closing(Trial(name, alternating, tmp_path, run_folder / "caches")) as trial:
        trial.try_ours(CYCLES)
        if tree.is_privileged():
            trial.try_dump()
        print(*trial.describe(), sep="\n")
    ours, dump = trial.result["ours"], trial.result["dump"]
    if ours["verdict"] == "not installed":
        pytest.skip("its library is not installed")
    assert ours["verdict"] == ("refused" if name in NO_SUSPEND else "identical"), trouble_of(ours)
    assert len(ours["cycles"]) == (0 if name in NO_SUSPEND else CYCLES)
    if tree.is_privileged():
        assert dump["verdict"] == ("refused" if name in NO_DUMP else "identical"), trouble_of(dump)
