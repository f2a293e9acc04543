"""Keeps a number on the GPU, and runs each line of stdin as Python, so that a test can have it hold
files and sockets. It answers as the programs of harness/dialogue.h do, with an expression's value.

Its arguments are lines to run first.
"""

import ctypes
import json
import mmap  # noqa: F401
import multiprocessing  # noqa: F401
import os
import socket
import subprocess
import sys

driver = ctypes.CDLL("libcuda.so.1")
address = ctypes.c_uint64()


def call(name, *arguments):
    assert getattr(driver, name)(*arguments) == 0, name


def start(size=4):
    context = ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
    call("cuMemsetD8_v2", address, 0, ctypes.c_size_t(size))


def count():
    number = ctypes.c_uint32()
    call("cuMemcpyDtoH_v2", ctypes.byref(number), address, ctypes.c_size_t(4))
    number.value += 1
    call("cuMemcpyHtoD_v2", address, ctypes.byref(number), ctypes.c_size_t(4))
    return number.value


def serve(listener):
    """Answers each line of each connection with the next number, and prints that too."""
    while True:
        with listener.accept()[0] as connection, connection.makefile("rb") as lines:
            for _ in lines:
                number = count()
                os.write(1, b"count %d\n" % number)  # whole, for a terminal has other writers
                connection.sendall(b"%d\n" % number)


def listen(port=0):
    return socket.create_server(("127.0.0.1", port))


def start_child(*lines, **variables):
    """Starts another holder, and waits until it is ready."""
    pipe, command = subprocess.PIPE, [sys.executable, "-S", __file__, *lines]
    child = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | variables)
    child.stdout.readline()
    return child


def ask(child, line):
    child.stdin.write(f"{line}\n".encode())
    child.stdin.flush()
    return json.loads(child.stdout.readline())["value"]


def run(line):
    try:
        expression = compile(line, "<line>", "eval")
    except SyntaxError:
        exec(line, globals())
        return None
    return eval(expression, globals())


if __name__ == "__main__":
    for argument in sys.argv[1:] or ["start()"]:
        run(argument)
    print("{}", flush=True)
    for line in sys.stdin:
        print(json.dumps({"value": run(line)}), flush=True)
