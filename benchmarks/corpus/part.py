"""Runs many trials at once, until they are done or the time is up."""

import copy
import os
import threading
import time
from collections.abc import Callable, Sequence

from benchmarks.bench import Bench, say
from benchmarks.corpus.catalogue import is_built
from benchmarks.corpus.table import format_programs, trouble_of
from benchmarks.corpus.trial import Trial, engines_of
from benchmarks.cycles import CYCLES
from benchmarks.processes import TIMEOUT_S, Json

LIBRARIES = ["autograd", "triton", "cudnn", "cusolver", "cufft", "cublas", "cupy"]
PEER_CYCLES = 2  # one between steps, and one at a random moment
PEERS_AT_ONCE = 8


def in_background(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def join_all(threads: Sequence[threading.Thread], deadline: float) -> None:
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))


def say_outcome(trial: Trial, side: str) -> None:
    column = trial.result[side]
    if column["verdict"] == "not run":
        return
    how = f" by {'+'.join(engines_of(column)) or 'no engine'}" if side == "ours" else ""
    say(f"{trial.name}, {side}: {column['verdict']}{how} in {column['seconds']:.1f} s")
    if column["verdict"] != "identical":
        is_fault = side != "peer" and column["verdict"] != "refused"
        say("\n".join([trouble_of(column), *(column["programs"] if is_fault else [])]))


def collect(trial: Trial) -> Json:
    result = copy.deepcopy(trial.result)
    result["ours"]["engines"] = engines_of(result["ours"])
    for column in result.values():
        if column["verdict"] == "unfinished":
            column["programs"] = trial.describe()
    return result


def run_trials(
    bench: Bench, names: Sequence[str], cycles: int, with_dump: bool, with_peer: bool
) -> Json:
    """A trial gives up its turn before it goes to the peer, whose hangs then delay none of ours."""
    deadline = time.monotonic() + bench.options.deadline_s
    names = [name for name in names if is_built(name, bench.options.build)]
    trials = [Trial(name, bench.gpusnap(name), bench.disk, bench.disk / "caches") for name in names]
    turns = threading.Semaphore(len(os.sched_getaffinity(0)))
    peer_turns = threading.Semaphore(PEERS_AT_ONCE)
    over = threading.Event()

    def run(trial: Trial) -> None:
        try:
            trial.try_ours(cycles)
            if with_dump:
                trial.try_dump()
            turns.release()
            if not over.is_set():
                say_outcome(trial, "ours")
                say_outcome(trial, "dump")
            if with_peer and trial.result["ours"]["verdict"] != "not installed":
                with peer_turns:
                    trial.try_peer(PEER_CYCLES)
                if not over.is_set():
                    say_outcome(trial, "peer")
        finally:
            trial.close()

    threads = []
    try:
        for trial in trials:
            if turns.acquire(timeout=max(0, deadline - time.monotonic())):
                threads.append(in_background(run, trial))
        join_all(threads, deadline)
        return {trial.name: collect(trial) for trial in trials}
    finally:
        over.set()
        join_all([in_background(trial.close) for trial in trials], time.monotonic() + TIMEOUT_S)


def corpus(bench: Bench, result: Json) -> None:
    options, start = bench.options, time.monotonic()
    result["trials"] = run_trials(
        bench, options.programs, options.cycles, True, options.corpus_peer
    )
    result["seconds"] = time.monotonic() - start
    say(f"the corpus\n{format_programs(result['trials'])}")


def libraries(bench: Bench, result: Json) -> None:
    result["trials"] = run_trials(bench, LIBRARIES, CYCLES, with_dump=False, with_peer=False)
    result["identical"] = {
        name: program["ours"]["verdict"] == "identical"
        for name, program in result["trials"].items()
    }
