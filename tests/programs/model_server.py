"""A model for `snapctl serve`. It takes its name, its MiB of GPU memory, and a port, and prints the
port if that was 0. Each reply is its name, a word of this copy's own, and a count from the GPU.

    /hold/FILE     it makes FILE.asked, and replies once FILE exists
    /work/FILE     it replies at once, uses the GPU until FILE exists, and then makes FILE.done.
                   It rests while FILE.pauses exists
    /health        the status is 500 if NAME.sick exists

If NAME.dies exists, it exits when it takes a connection. If NAME.breaks exists, it does so when it
reads a request.
"""

import ctypes
import os
import socket
import sys
import threading
import time

import holder

name, mebibytes, port = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
turn = threading.Lock()
context = ctypes.c_void_p()
word = ""


def count():
    with turn:
        holder.call("cuCtxSetCurrent", context)
        return holder.count()


def work(file):
    while not os.path.exists(file):
        if not os.path.exists(f"{file}.pauses"):
            count()
        time.sleep(0.005)
    open(f"{file}.done", "w").close()


def answer(path):
    global word
    if os.path.exists(f"{name}.breaks"):
        os._exit(1)
    kind, _, file = path[1:].partition("/")
    if kind == "health":
        return 500 if os.path.exists(f"{name}.sick") else 200, ""
    if kind == "work":
        threading.Thread(target=work, args=[file]).start()
    if kind == "hold":
        open(f"{file}.asked", "w").close()
        while not os.path.exists(file):
            time.sleep(0.005)
    with turn:
        word = word or os.urandom(8).hex()
    return 200, f"{name} {word} {count()}"


def converse(connection):
    with connection, connection.makefile("r", newline="") as lines:
        try:
            for line in lines:
                if line.startswith("GET "):
                    path = line.split()[1]
                elif line == "\r\n":
                    status, body = answer(path)
                    head = f"HTTP/1.1 {status} -\r\nContent-Length: {len(body)}\r\n\r\n"
                    connection.sendall(f"{head}{body}".encode())
                elif line == "Connection: close\r\n":
                    connection.shutdown(socket.SHUT_RD)
        except ConnectionError:
            pass


holder.start(mebibytes << 20)
holder.call("cuCtxGetCurrent", ctypes.byref(context))
listener = holder.listen(port)
if not port:
    print(listener.getsockname()[1], flush=True)
while True:
    accepted = listener.accept()[0]
    if os.path.exists(f"{name}.dies"):
        os._exit(1)
    threading.Thread(target=converse, args=[accepted]).start()
