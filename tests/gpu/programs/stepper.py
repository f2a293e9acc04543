"""Drives a workload: an endless generator that yields its state, a float32 array, after each round.

Lines on stdin say what to do:

    N     run N rounds
    run   print "running", and go on until the next line, so that a suspend is sure to meet work
    pids  print the processes that use the GPU

The first two are answered with the number of rounds run, and a digest of every state so far.
stepper.h does the same for CUDA C.
"""

import faulthandler
import hashlib
import os
import select
import signal
import sys

import numpy

faulthandler.register(signal.SIGUSR1)  # the runner asks where a program hangs


def on_host(array):
    if hasattr(array, "cpu"):  # PyTorch
        return array.cpu().numpy()
    return array.get() if hasattr(array, "get") else numpy.asarray(array)


def take_stdout():
    """What libraries and child processes print goes to stderr from now on."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    return answers


def drive(library, states, gpu_pids=lambda: [os.getpid()]):
    """`library` is torch, cupy, jax.numpy or numpy, whose arrays agree in all that is used here.
    The history stays where the states are, so that a round need not wait for the GPU."""
    answers = take_stdout()
    state = next(states)
    history = library.zeros_like(state.view(library.int32))
    seen = None

    def run_round():
        nonlocal state, history
        state = next(states)
        history = history * 31 + state.view(library.int32)  # an odd factor forgets no bit

    commands = sys.stdin.buffer.raw  # unbuffered, or select could miss a line
    while command := commands.readline():
        if command == b"pids\n":
            print(*gpu_pids(), file=answers)
            continue
        if command == b"run\n":
            print("running", file=answers)
            rounds = 0
            while not rounds or not select.select([commands], [], [], 0)[0]:
                run_round()
                rounds += 1
            commands.readline()
        else:
            rounds = int(command)
            for _ in range(rounds):
                run_round()
        before, seen = seen, on_host(state).copy()
        assert numpy.isfinite(seen).all() and seen.min() < seen.max(), "the state is useless"
        assert not numpy.array_equal(before, seen), "the state is stuck"
        print(rounds, hashlib.sha256(on_host(history).tobytes()).hexdigest(), file=answers)
