"""Runs tests/programs/holder.py."""

import socket
import sys

from . import tree
from .program import PATIENCE_S

HOLDER = [sys.executable, "-S", str(tree.SOURCE / "tests/programs/holder.py")]
PYTHON = {"ASAN_OPTIONS": "protect_shadow_gap=0:detect_leaks=0"}


def start_holder(rig, *lines, **options):
    return rig.start(*HOLDER, *lines, **PYTHON, **options)


def value(holder, line):
    return holder.ask_aside(line)["value"]


def ask_port(port):
    with socket.create_connection(("127.0.0.1", port), PATIENCE_S) as connection:
        connection.sendall(b"\n")
        return int(connection.recv(100))
