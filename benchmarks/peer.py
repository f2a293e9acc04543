"""The peer: the driver's own checkpoint, which is what cuda-checkpoint calls."""

import ctypes
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.gpusnap import folder_bytes
from benchmarks.processes import TIMEOUT_S, Job, Json, end_processes, run_timed, tree_of

# Each call takes a struct of 64 bytes: all zeros, but for the timeout that starts Lock's.
Arguments = ctypes.c_uint32 * 16


class Peer:
    """Calls the driver from this process, so that the peer pays for no start-up."""

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._call("cuInit", 0)

    def suspend(self, *pids: int) -> Json:
        return self._steps(pids, Lock=Arguments(TIMEOUT_S * 1000), Checkpoint=Arguments())

    def resume(self, *pids: int) -> Json:
        return self._steps(pids, Restore=Arguments(), Unlock=Arguments())

    def _steps(self, pids: Sequence[int], **steps: object) -> Json:
        """All the processes take one step before any takes the next."""
        phases = {
            name.lower(): sum(self._call(f"cuCheckpointProcess{name}", p, arguments) for p in pids)
            for name, arguments in steps.items()
        }
        return {"phases": phases, "wall_s": sum(phases.values())}

    def _call(self, name: str, *arguments: object) -> float:
        """Returns the seconds taken. The call is on a thread, to be abandoned if it hangs."""
        function = getattr(self._driver, name)
        statuses: list[int] = []
        thread = threading.Thread(target=lambda: statuses.append(function(*arguments)), daemon=True)
        start = time.perf_counter()
        thread.start()
        thread.join(2 * TIMEOUT_S)
        if not statuses:
            raise TimeoutError(f"{name} did not return")
        if statuses[0] != 0:
            raise RuntimeError(f"{name} failed with status {statuses[0]}")
        return time.perf_counter() - start


def holds_gpu(pid: int) -> bool:
    return any(fd.resolve().match("/dev/nvidia*") for fd in Path(f"/proc/{pid}/fd").iterdir())


class PeerWithCriu(Peer):
    """The driver moves device memory into the process, and CRIU saves that with the rest."""

    def __init__(self, images: Path):
        super().__init__()
        self._images = images
        self._holders: list[int] = []
        images.mkdir()

    def dump(self, job: Job) -> Json:
        self._holders = [each.pid for each in tree_of(job.pid) if holds_gpu(each.pid)]
        descendants = job.descendants()
        phases = self.suspend(*self._holders)["phases"]
        phases["criu"] = self._criu("dump", "--tree", job.pid)
        job.process.wait(TIMEOUT_S)
        end_processes(descendants)
        stored = folder_bytes(self._images)
        return {"phases": phases, "wall_s": sum(phases.values()), "stored_bytes": stored}

    @contextmanager
    def restored(self) -> Iterator[Json]:
        """Gives the report of a restore, and ends the copy afterwards."""
        pidfile = self._images / "pid"
        pidfile.unlink(missing_ok=True)
        phases = {"criu": self._criu("restore", "--restore-detached", "--pidfile", pidfile)}
        pid = int(pidfile.read_text())
        try:
            phases |= self.resume(*self._holders)["phases"]
            yield {"phases": phases, "wall_s": sum(phases.values())}
        finally:
            end_processes(tree_of(pid))

    def _criu(self, action: str, *options: object) -> float:
        log = self._images / f"{action}.log"
        program = os.environ.get("GPUSNAP_CRIU") or "criu"
        options += "--tcp-close", "--network-lock=skip", "--file-locks", "--link-remap"
        command = [program, action, "--images-dir", self._images, *options]
        with log.open("wb") as output:
            status, seconds = run_timed(command, stdout=output, stderr=output)
        if status != 0:
            raise RuntimeError(f"criu {action} exited {status}: {log.read_text()[-3000:]}")
        return seconds
