"""The peer: the driver's own checkpoint, which is what cuda-checkpoint calls."""

import ctypes
import threading
import time

from benchmarks.processes import TIMEOUT_S, Json

# Each call takes a struct of 64 bytes: all zeros, but for the timeout that starts Lock's.
Arguments = ctypes.c_uint32 * 16


class Peer:
    """Calls the driver from this process, so that the peer pays for no start-up."""

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._call("cuInit", 0)

    def suspend(self, pid: int) -> Json:
        return self._steps(pid, Lock=Arguments(TIMEOUT_S * 1000), Checkpoint=Arguments())

    def resume(self, pid: int) -> Json:
        return self._steps(pid, Restore=Arguments(), Unlock=Arguments())

    def _steps(self, pid: int, **steps: object) -> Json:
        phases = {
            name.lower(): self._call(f"cuCheckpointProcess{name}", pid, arguments)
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
