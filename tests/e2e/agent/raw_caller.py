"""Sends the agent the request in its first argument, and prints the answer.

Other arguments: `long` pads the request, `bare` sends no descriptors, `parent` sends the parent's
pidfd, `use=CODE` runs that with `store` as the answer's descriptor, and `idle=COUNT` only opens so
many silent connections, prints the first answer, and keeps them until stdin ends.
"""

import json
import os
import select
import socket
import sys
import time

options = dict(word.partition("=")[::2] for word in sys.argv[2:])


def connect():
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(os.environ["GPUSNAP_AGENT"])
    return connection


def receive(connection):
    try:
        text, fds, _, _ = socket.recv_fds(connection, 1 << 20, 4)
    except ConnectionResetError:  # which comes before the answer to a request that was not read
        return receive(connection)
    return json.loads(text), fds


if "idle" in options:
    # One by one, or the listener would turn them away before they had workers.
    silent = [time.sleep(0.003) or connect() for _ in range(int(options["idle"]))]
    print(json.dumps(receive(select.select(silent, [], [])[0][0])[0]), flush=True)
    sys.stdin.read()
    sys.exit()

connection = connect()
handle = os.pidfd_open(os.getppid() if "parent" in options else os.getpid())
request = sys.argv[1].encode() + b" " * (150_000 if "long" in options else 0)
try:
    socket.send_fds(connection, [request], [] if "bare" in options else [handle, 0, 1, 2])
except OSError:
    print("the agent has hung up", file=sys.stderr)
answer, fds = receive(connection)
if "use" in options:
    try:
        answer["used"] = repr(eval(options["use"], {"os": os, "store": fds[0]}))
    except OSError as error:
        answer["used"] = type(error).__name__
print(json.dumps(answer))
