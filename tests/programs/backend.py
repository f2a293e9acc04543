"""A server for `snapctl serve` to stand in front of. It takes the host to listen on, and prints its
port. A connection whose first line is "echo" gets its bytes back, and "bye" after their end. Any
other is HTTP, kept alive, and each reply is its path and the next number from the GPU:

    /hold/FILE     it makes FILE.asked, and replies once FILE exists
    /stream/FILE   likewise, but the first chunk of the reply comes at once
    /exit          it exits with status 7
"""

import ctypes
import os
import socket
import sys
import threading
import time

import holder

turn = threading.Lock()
context = ctypes.c_void_p()


def count():
    with turn:
        holder.call("cuCtxSetCurrent", context)
        return holder.count()


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def answer(connection, path):
    kind, _, name = path[1:].partition(b"/")
    start = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + chunk(path + b" ")
    if kind == b"exit":
        os._exit(7)
    if kind == b"stream":
        connection.sendall(start)
        start = b""
    if name:
        open(name + b".asked", "w").close()
    while name and not os.path.exists(name):
        time.sleep(0.01)
    connection.sendall(start + chunk(b"%d" % count()) + chunk(b""))


def converse(connection):
    with connection, connection.makefile("rb") as stream:
        try:
            for line in stream:
                if line == b"echo\n":
                    while data := stream.read1():
                        connection.sendall(data)
                    connection.sendall(b"bye")
                elif line.startswith(b"GET "):
                    path = line.split()[1]
                elif line == b"\r\n":
                    answer(connection, path)
        except ConnectionError:
            pass


holder.start()
holder.call("cuCtxGetCurrent", ctypes.byref(context))
listener = socket.create_server((sys.argv[1], 0), backlog=1)
print(listener.getsockname()[1], flush=True)
while True:
    threading.Thread(target=converse, args=[listener.accept()[0]]).start()
