"""Takes a process through an operation's steps as snapctl does, but may pause between them."""

import os
import socket
import struct

BEGIN, STOP, SAVE, PUBLISH, LOAD, RELEASE = 2, 3, 4, 5, 7, 8
SNAPSHOT, RESUME = 1, 3


class Operation:
    def __init__(self, program, operation, *steps):
        namespace = os.stat(f"/proc/{program.pid}/ns/pid").st_ino
        self.operation = operation
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.connect(f"\0gpusnap/{namespace}/{program.pid}")
        for step in steps:
            self.take(step)

    def take(self, step):
        request = struct.pack("IIQQI", 3, step, 30000, 0, self.operation)
        self.socket.send(request.ljust(6488, b"\0"))
        kind = 0
        while kind != 2:
            _, kind, outcome, text = struct.unpack_from("III1024s", self.socket.recv(8192))
        assert outcome == 0, text.rstrip(b"\0")
