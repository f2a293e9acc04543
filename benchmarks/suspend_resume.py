"""Snapshots, suspends and resumes, and what the library costs a running program."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pynvml

from benchmarks.bench import Bench, resident_bytes, say, say_json
from benchmarks.cycles import CYCLES, REPLY_TOKENS, Suspender, prompt, run_cycle
from benchmarks.gpusnap import Gpusnap, folder_bytes
from benchmarks.peer import Peer
from benchmarks.processes import Json, Program, Server

PEER_CYCLES = 3
SNAPSHOTS = 5
RAM_CYCLES = 6
RAM_LIMIT = "32G"
COMPRESSIONS = "none", "auto", "auto", "none"  # so that a drift in speed favours neither
COMPRESSION_CYCLES = 2
LAUNCH_TIMINGS = "time", "turns", "crowd"


@dataclass(frozen=True)
class WithOptions:
    """Gives each suspend the options, and adds what the RAM tier then holds to its report."""

    gpusnap: Gpusnap
    options: tuple[object, ...]

    def suspend(self, pid: int) -> Json:
        report = self.gpusnap.suspend(pid, *self.options)
        return {**report, "ram_bytes": self.gpusnap.snapctl("status", pid)["ram_bytes"]}

    def resume(self, pid: int) -> Json:
        return self.gpusnap.resume(pid)


def run_cycles(bench: Bench, result: Json, tool: Suspender, server: Server, count: int) -> None:
    result["cycles"] = []
    for number in range(count):
        cycle = run_cycle(number, tool, server, bench.servers["plain"])
        cycle["resident_bytes"] = resident_bytes(server)
        result["cycles"].append(cycle)
        say(
            f"cycle {number + 1}: suspend {cycle['suspend']['wall_s']:.3f} s, "
            f"resume {cycle['resume']['wall_s']:.3f} s, "
            + ("identical" if cycle["identical"] else "DIFFERENT")
            + (", in flight" if cycle["in_flight"] else "")
        )
        if number < 2:
            say_json("phases", [cycle["suspend"]["phases"], cycle["resume"]["phases"]])


def cycles(bench: Bench, result: Json) -> None:
    run_cycles(bench, result, bench.gpusnap(), bench.running(), CYCLES)


def peer(bench: Bench, result: Json) -> None:
    run_cycles(bench, result, Peer(), bench.servers["twin"], PEER_CYCLES)


@contextmanager
def ram_tier(bench: Bench, server: Server) -> Iterator[Suspender]:
    """Its memory is what the user asked for, so it is kept out of the peak, and given back."""
    gpusnap = bench.gpusnap()
    for watcher in bench.watchers.values():
        watcher.paused = True
    try:
        yield WithOptions(gpusnap, ("--ram", RAM_LIMIT))
    finally:
        gpusnap.resume(server.pid)  # a failure may have left it suspended
        gpusnap.suspend(server.pid, "--ram", 0)
        gpusnap.resume(server.pid)
        for watcher in bench.watchers.values():
            watcher.paused = False


def ram(bench: Bench, result: Json) -> None:
    server = bench.running()
    with ram_tier(bench, server) as tool:
        run_cycles(bench, result, tool, server, RAM_CYCLES)


def compress(bench: Bench, result: Json) -> None:
    """A store's size is measured here too, so that it does not rest on snapctl's own count."""
    server = bench.running()
    for name in COMPRESSIONS:
        say(f"--compress {name}")
        trial: Json = {}
        with bench.empty_store() as gpusnap:
            tool = WithOptions(gpusnap, ("--store", gpusnap.store, "--compress", name))
            run_cycles(bench, trial, tool, server, COMPRESSION_CYCLES)
            trial["store_bytes"] = folder_bytes(gpusnap.store)
        result.setdefault(name, []).append(trial)


def snapshot(bench: Bench, result: Json) -> None:
    ours = bench.running()
    result["base"] = bench.gpusnap().snapctl("snapshot", ours.pid)
    result["snapshots"] = []
    for number in range(SNAPSHOTS):
        ours.generate(prompt(2000 + number), REPLY_TOKENS)
        result["snapshots"].append(bench.gpusnap().snapctl("snapshot", ours.pid))
    say_json("last snapshot", result["snapshots"][-1])


def launch(bench: Bench, result: Json) -> None:
    def measure(label: str, program: Program) -> None:
        result[label] = {command: program.ask_json(command) for command in LAUNCH_TIMINGS}
        say_json(label, result[label])

    command = [bench.build / "benchmarks/launch"]
    plain = bench.adopt(Program(command, bench.log("launch-plain"), {}))
    measure("plain", plain)
    plain.close()

    gpusnap = bench.gpusnap("launch")
    ours = bench.adopt(Program(command, bench.log("launch-ours"), gpusnap.environment()))
    measure("fresh", ours)
    if not result["fresh"]["time"]["intercepted"]:
        raise RuntimeError("the launches did not pass through the library")
    result["flood"] = ours.ask_json("flood")
    say_json("flood", result["flood"])
    gpusnap.suspend(ours.pid)
    gpusnap.resume(ours.pid)
    measure("resumed", ours)
    ours.close()


def used_device_bytes() -> int:
    time.sleep(0.5)  # the driver frees some memory in the background
    devices = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return sum(pynvml.nvmlDeviceGetMemoryInfo(device).used for device in devices)


def memory(bench: Bench, result: Json) -> None:
    """Ends the server. NVML does not list a process that has no context, nor any in some
    containers, so what it holds is found as what the GPU gains when it ends."""
    ours, plain = bench.running(), bench.servers["plain"]
    bench.gpusnap().snapctl("snapshot", ours.pid)
    result["plain_resident_bytes"] = resident_bytes(plain)
    result["resident_bytes"] = resident_bytes(ours)
    running = used_device_bytes()
    bench.gpusnap().suspend(ours.pid)
    suspended = used_device_bytes()
    result["peak_resident_bytes"] = bench.watchers["ours"].peak_bytes
    ours.close()
    ended = used_device_bytes()
    if running <= ended:
        raise RuntimeError("NVML does not show the server's memory")
    result["running_device_bytes"] = running - ended
    result["suspended_device_bytes"] = suspended - ended
    say_json("memory", result)
