"""The peer in a process of its own, so that a call that hangs holds up no other job's."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.peer import Peer
from benchmarks.processes import ROOT, Json, Program

ANSWER_TIMEOUT_S = 40  # longer than a lock may wait


class PeerProcess(Program):
    """Acts on `pids`, which are the processes of one job that use the GPU."""

    def __init__(self, pids: Sequence[object], log: Path):
        command = [sys.executable, "-m", "benchmarks.peer_process", *pids]
        super().__init__(command, log, {"PYTHONPATH": str(ROOT)})

    def suspend(self, pid: int) -> Json:
        return self._ask("suspend")

    def resume(self, pid: int) -> Json:
        return self._ask("resume")

    def _ask(self, action: str) -> Json:
        self.send(action)
        answer: Json = json.loads(self.receive(ANSWER_TIMEOUT_S))
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer


def main() -> None:
    peer, pids = Peer(), [int(pid) for pid in sys.argv[1:]]
    for line in sys.stdin:
        try:
            answer = peer.suspend(*pids) if line == "suspend\n" else peer.resume(*pids)
        except (RuntimeError, TimeoutError) as error:
            answer = {"error": str(error)}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
