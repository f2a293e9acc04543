"""A server for `snapctl serve` to stand in front of. It takes the host to listen on, and prints its
port. A connection whose first line is "echo" gets its bytes back, and "bye" after their end. One
that ends without a byte gets a rebuke. Any other is HTTP, kept alive, and each reply is its path
and the next number from the GPU:

    /hold/FILE     it makes FILE.asked, and replies once FILE exists
    /stream/FILE   likewise, but the first chunk of the reply comes at once
    /KIND/FILE     it replies at once, and then works in one of the ways of WORK until FILE exists.
                   Then it makes FILE.done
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


def repeat_until(name, act=lambda: None):
    while not os.path.exists(name):
        act()
        time.sleep(0.005)


def calls(name):
    repeat_until(name, count)


def polls(name):
    repeat_until(name, lambda: holder.call("cuStreamQuery", None))


def queues(name, wait=lambda: None):
    """One long piece of work on a stream."""
    block = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: repeat_until(name))
    holder.call("cuLaunchHostFunc", None, block, None)
    wait()
    while holder.driver.cuStreamQuery(None):
        time.sleep(0.005)


def waits(name):
    queues(name, lambda: holder.call("cuCtxSynchronize"))


def delegates(name):
    holder.ask(child, f"while not os.path.exists({name}): count(); time.sleep(0.005)")


WORK = {way.__name__.encode(): way for way in (calls, polls, queues, waits, delegates)}


def work(kind, name):
    holder.call("cuCtxSetCurrent", context)
    WORK[kind](name)
    open(name + b".done", "w").close()


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def answer(connection, path):
    kind, _, name = path[1:].partition(b"/")
    start = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + chunk(path + b" ")
    if kind == b"exit":
        os._exit(7)
    if kind in WORK:
        threading.Thread(target=work, args=[kind, name]).start()
        connection.sendall(start + chunk(b""))
        return
    if kind == b"stream":
        connection.sendall(start)
        start = b""
    if name:
        open(name + b".asked", "w").close()
        repeat_until(name)
    connection.sendall(start + chunk(b"%d" % count()) + chunk(b""))


def converse(connection):
    with connection, connection.makefile("rb") as stream:
        try:
            is_mute = True
            for line in stream:
                is_mute = False
                if line == b"echo\n":
                    while data := stream.read1():
                        connection.sendall(data)
                    connection.sendall(b"bye")
                elif line.startswith(b"GET "):
                    path = line.split()[1]
                elif line == b"\r\n":
                    answer(connection, path)
            if is_mute:
                connection.sendall(b"say something")
        except ConnectionError:
            pass


holder.start()
holder.call("cuCtxGetCurrent", ctypes.byref(context))
child = holder.start_child("start()", "import time")
listener = socket.create_server((sys.argv[1], 0), backlog=1)
print(listener.getsockname()[1], flush=True)
while True:
    threading.Thread(target=converse, args=[listener.accept()[0]]).start()
