"""Runs CRIU with a relay between it and snapctl. Once snapctl has had its last look at a frozen
program, the relay makes FOLDER/go, and holds CRIU until FOLDER/done is there.

Its arguments are FOLDER and CRIU's command.
"""

import os
import select
import socket
import sys
import time
from pathlib import Path

CRIUS_SOCKET = 3
DUMP_SUCCEEDED = b"\x08\x01\x10\x01"


def relay(snapctl, criu, folder):
    previous = b""
    while True:
        source = select.select([snapctl, criu], [], [])[0][0]
        message = source.recv(1 << 20)
        if not message:
            return
        if source is snapctl and b"query-ext-files" in previous:
            (folder / "go").touch()
            deadline = time.monotonic() + 60
            while not (folder / "done").exists() and time.monotonic() < deadline:
                time.sleep(0.005)
        if source is snapctl and b"post-dump" in previous:
            snapctl.send(DUMP_SUCCEEDED)  # or it could see CRIU end before that reply is passed on
        previous = message
        (criu if source is snapctl else snapctl).send(message)


ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
if os.fork() == 0:
    if os.fork() == 0:  # CRIU must have no child but its own
        theirs.close()
        relay(socket.socket(fileno=CRIUS_SOCKET), ours, Path(sys.argv[1]))
    os._exit(0)
os.wait()
os.dup2(theirs.fileno(), CRIUS_SOCKET)
os.execvp(sys.argv[2], sys.argv[2:])
