"""JAX with its default preallocation, beside the same program with only the memory that it uses."""

from benchmarks.bench import Bench, say_json
from benchmarks.corpus.catalogue import JAX, Entry
from benchmarks.corpus.trial import ROUNDS, Run
from benchmarks.cycles import Suspender
from benchmarks.peer import Peer
from benchmarks.processes import Json

CYCLES = 3


def start(bench: Bench, name: str, environment: dict[str, str], preallocate: bool) -> Run:
    entry = Entry("jax_weights.py", JAX | {"XLA_PYTHON_CLIENT_PREALLOCATE": str(preallocate)})
    environment = environment | entry.environment(bench.disk / f"{name}-caches")
    run = bench.adopt(Run(entry.command(bench.build), bench.log(name), environment))
    run.send(ROUNDS)
    return run


def time_cycle(suspender: Suspender, run: Run, plain: Run) -> Json:
    cycle: Json = {"suspend": suspender.suspend(run.pid), "resume": suspender.resume(run.pid)}
    run.send(ROUNDS)
    run.note_answer()
    cycle["identical"] = plain.follow(run) is None
    return cycle


def say_cycle(name: str, cycle: Json) -> None:
    brief = {
        step: {"wall_s": cycle[step]["wall_s"], **cycle[step]["phases"]}
        for step in ("suspend", "resume")
    }
    say_json(f"{name}, {'identical' if cycle['identical'] else 'DIFFERENT'}", brief)


def jax(bench: Bench, result: Json) -> None:
    runs = {
        name: start(bench, name, bench.gpusnap(name).environment(), name == "preallocated")
        for name in ("preallocated", "on-demand")
    }
    plain = start(bench, "plain", {}, preallocate=False)
    for run in *runs.values(), plain:
        run.note_answer()
    for _ in range(CYCLES):
        for name, run in runs.items():
            result.setdefault(name, []).append(time_cycle(bench.gpusnap(name), run, plain))
            say_cycle(name, result[name][-1])

    if bench.options.jax_peer:
        runs["preallocated"].close()
        twin = start(bench, "twin", {}, preallocate=True)
        twin.note_answer()
        result["peer"] = time_cycle(Peer(), twin, plain)
        say_cycle("peer", result["peer"])
