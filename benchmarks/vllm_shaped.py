"""Dumps and restores of tests/gpu/vllm_shaped, and what its graphs add to a resume."""

import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from benchmarks.bench import Bench, say, say_json
from benchmarks.processes import ROOT, START_TIMEOUT_S, Json, Server

RESUMES = 3
TOKENS = 2
PLAIN_CACHE_SHARE = 0.002
STATES = ["fresh", "traffic", "discarded", "asleep"]


def start(bench: Bench, name: str, environment: dict[str, str], cache_share: float) -> Server:
    allocator = bench.build / "tests/gpu/libsleeping_allocator.so"
    command = [sys.executable, ROOT / "tests/gpu/vllm_shaped/front.py", allocator]
    environment = environment | {"PYTHONPATH": str(ROOT / "tools/python"), "OMP_NUM_THREADS": "1"}
    return bench.adopt(
        Server([*command, f"--cache-share={cache_share}"], bench.log(name), environment)
    )


def prompts_for(sizes: list[int]) -> list[str]:
    """One for each graph. A prompt's last token goes through the first decoding step."""
    return [(f"{size}-moons-" * size)[: size + 1] for size in sizes]


class Measurement:
    """A server under the library, and the digests that a plain one gave."""

    def __init__(self, bench: Bench, result: Json):
        self._bench, self._result, self._gpusnap = bench, result, bench.gpusnap()
        share = bench.options.cache_share
        self._server = start(bench, "ours", self._gpusnap.environment(), share)
        with closing(start(bench, "plain", {}, PLAIN_CACHE_SHARE)) as plain:
            self._prompts = prompts_for(plain.ask("describe")["sizes"])
            plain.ask("capture", START_TIMEOUT_S)
            self._expected = [plain.generate(text, TOKENS)["digest"] for text in self._prompts]
        if len(set(self._expected)) < len(self._prompts):
            raise RuntimeError("different prompts got the same reply")
        result["cache_share"] = self._server.ask("describe")["cache_share"]
        result |= {"dumps": {}, "restores": {}, "failures": {}}

    @contextmanager
    def _step(self, name: str) -> Iterator[None]:
        """The next steps may still show something if this one fails."""
        try:
            yield
        except Exception as error:
            self._result["failures"][name] = str(error)
            say(f"{name} FAILED: {error}")

    def _status(self) -> Json:
        status = self._gpusnap.snapctl("status", self._server.pid)
        if status["state"] != "running":
            raise RuntimeError(f"the server is {status['state']}")
        return status

    def _check_replies(self) -> Json:
        replies = [self._server.generate(text, TOKENS) for text in self._prompts]
        return {
            "identical": [reply["digest"] for reply in replies] == self._expected,
            "cached": sum(reply["cached"] for reply in replies),
        }

    def time_resumes(self, name: str) -> None:
        with self._step(name):
            cycles = []
            for _ in range(RESUMES):
                suspend = self._gpusnap.snapctl("suspend", self._server.pid, "--engine=replay")
                resume = self._gpusnap.resume(self._server.pid)
                sweeps = [self._server.ask("sweep")["seconds"] for _ in range(2)]
                cycles.append({"suspend": suspend, "resume": resume, "sweeps_s": sweeps})
                times = f"suspend {suspend['wall_s']:.3f} s, resume {resume['wall_s']:.3f} s"
                say_json(f"{name}: {times}", {**resume["phases"], "sweeps_s": sweeps})
            self._result[name] = cycles

    def capture(self) -> None:
        before = self._status()["launches"]
        graphs = self._result["graphs"] = self._server.ask("capture", START_TIMEOUT_S)["graphs"]
        status = self._result["status"] = self._status()
        self._result["kernels_per_graph"] = (status["launches"] - before) / graphs
        say_json("captured", {name: status[name] for name in ("launches", "reasons", "objects")})

    def dump(self, state: str) -> None:
        """Brings it into that state from the one before. Each dump has a store of its own."""
        with self._step(f"dump, {state}"):
            self._status()
            if state == "traffic":
                self._result["original"] = self._check_replies()
                say_json("the original", self._result["original"])
            elif state != "fresh":
                self._server.ask("discard" if state == "discarded" else "sleep")
            store = self._bench.gpusnap(state)
            if state == STATES[-1]:
                report = store.dump(self._server)
            else:
                report = store.snapctl(
                    "dump", self._server.pid, "--store", store.store, "--leave-running"
                )
            self._result["dumps"][state] = report
            names = "wall_s", "engine", "device_bytes", "stored_bytes"
            say_json(f"dump, {state}", {name: report.get(name) for name in names})

    def restore(self, state: str) -> None:
        self._server.close()  # the GPU has room for only one
        store = self._bench.gpusnap(state)
        with self._step(f"restore, {state}"), store.restored("latest") as report:
            if state == "asleep":
                start = time.perf_counter()
                self._server.ask("wake")
                report["wake_s"] = time.perf_counter() - start
            report |= self._check_replies()
            # Otherwise the replies would say nothing of the cache's bytes.
            if report["cached"] != (len(self._prompts) if state == "traffic" else 0):
                raise RuntimeError(f"{report['cached']} prompts were in the cache")
            self._result["restores"][state] = report
            names = "wall_s", "identical", "phases"
            say_json(f"restore, {state}", {name: report[name] for name in names})
        shutil.rmtree(store.store, ignore_errors=True)


def measure(bench: Bench, result: Json) -> None:
    measurement = Measurement(bench, result)
    measurement.time_resumes("without_graphs")
    measurement.capture()
    measurement.time_resumes("with_graphs")
    for state in STATES:
        measurement.dump(state)
    for state in result["dumps"]:
        measurement.restore(state)
    if result["failures"]:
        raise RuntimeError(f"these failed: {'; '.join(result['failures'])}")
