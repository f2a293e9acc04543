"""One suspend and resume of a server, timed, and checked against a server that is left alone."""

import random
import threading
import time
from concurrent.futures import Future, wait
from typing import Protocol

from benchmarks.processes import START_TIMEOUT_S, Json, Server

CYCLES = 20
REPLY_TOKENS = 16
INTERRUPTED_S = 0.2  # an interrupted request lasts at least this long, if left alone


class Suspender(Protocol):
    def suspend(self, pid: int) -> Json: ...
    def resume(self, pid: int) -> Json: ...


def prompt(number: int) -> str:
    """All have one length, so that after a warm-up no request meets a new tensor shape."""
    return f"Request {number:04}: how far is the moon?"


def ask_in_background(server: Server, text: str, tokens: int = REPLY_TOKENS) -> Future[Json]:
    reply: Future[Json] = Future()

    def ask() -> None:
        try:
            reply.set_result(server.generate(text, tokens, START_TIMEOUT_S))
        except Exception as error:
            reply.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    return reply


def warm_up(*servers: Server) -> None:
    for reply in wait([ask_in_background(server, prompt(9999)) for server in servers]).done:
        reply.result()


def idle_cycle(suspender: Suspender, server: Server, reference: Server, text: str) -> Json:
    suspend = suspender.suspend(server.pid)
    start = time.perf_counter()
    resume = suspender.resume(server.pid)
    first = server.generate(text, 1)
    first_reply_s = time.perf_counter() - start

    expected = ask_in_background(reference, text)
    digests = [first["digest"], server.generate(text, REPLY_TOKENS)["digest"]]
    return {
        "suspend": suspend,
        "resume": resume,
        "first_reply_s": first_reply_s,
        "in_flight": False,
        "identical": digests
        == [reference.generate(text, 1)["digest"], expected.result()["digest"]],
    }


def busy_cycle(suspender: Suspender, server: Server, reference: Server, text: str) -> Json:
    tokens = REPLY_TOKENS
    while (expected := reference.generate(text, tokens))["seconds"] < INTERRUPTED_S:
        tokens *= 2
    reply = ask_in_background(server, text, tokens)
    time.sleep(random.Random(text).uniform(0.1, 0.5) * expected["seconds"])
    suspend = suspender.suspend(server.pid)
    in_flight = not reply.done()
    return {
        "suspend": suspend,
        "resume": suspender.resume(server.pid),
        "in_flight": in_flight,
        "identical": reply.result()["digest"] == expected["digest"],
    }


def run_cycle(number: int, suspender: Suspender, server: Server, reference: Server) -> Json:
    """From the fourth on, every second cycle interrupts a request."""
    cycle = busy_cycle if number >= 3 and number % 2 else idle_cycle
    return cycle(suspender, server, reference, prompt(number))
