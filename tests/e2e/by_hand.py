"""Takes a process through an operation's steps as snapctl does, but may pause between them."""

import os
import socket
import struct

BEGIN, STOP, SAVE, PUBLISH, TEAR_DOWN, LOAD, RELEASE = range(2, 9)
SNAPSHOT, SUSPEND, RESUME = 1, 2, 3
HAS_PEERS_OFFSET = 4437


class Operation:
    def __init__(self, program, operation, *steps, job=0):
        namespace = os.stat(f"/proc/{program.pid}/ns/pid").st_ino
        self.operation, self.job = operation, job
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.connect(f"\0gpusnap/{namespace}/{program.pid}")
        for step in steps:
            self.take(step)

    def take(self, step):
        request = struct.pack("IIQQI", 3, step, 30000, self.job, self.operation)
        request = request.ljust(HAS_PEERS_OFFSET, b"\0") + bytes([self.job != 0])
        self.socket.send(request.ljust(6488, b"\0"))
        kind = 0
        while kind != 2:
            _, kind, outcome, text = struct.unpack_from("III1024s", self.socket.recv(8192))
        assert outcome == 0, text.rstrip(b"\0")
