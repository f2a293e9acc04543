"""Drives a workload: an endless generator that yields its state, a float32 array, after each round.

Lines on stdin say what to do:

    N     run N rounds
    run   print "running", and go on until the next line, so that a suspend is sure to meet work

Either is answered with the number of rounds run, and a digest of every state so far.
"""

import hashlib
import select
import sys


def drive(library, states):
    """`library` is torch or cupy, whose arrays agree in all that is used here."""
    state = next(states)
    history = library.zeros_like(state.view(library.int32))

    def run_round():
        nonlocal state, history
        state = next(states)
        history = history * 31 + state.view(library.int32)  # an odd factor forgets no bit

    commands = sys.stdin.buffer.raw  # unbuffered, or select could miss a line
    while command := commands.readline():
        if command == b"run\n":
            print("running", flush=True)
            rounds = 0
            while not rounds or not select.select([commands], [], [], 0)[0]:
                run_round()
                rounds += 1
            commands.readline()
        else:
            rounds = int(command)
            for _ in range(rounds):
                run_round()
        assert library.isfinite(state).all() and state.min() < state.max(), "the state is useless"
        print(rounds, hashlib.sha256(repr(history.tolist()).encode()).hexdigest(), flush=True)
