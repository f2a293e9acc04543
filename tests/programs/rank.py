"""What holder.py needs to be a rank of a job. It takes this in with `from rank import *`."""

import ctypes
import json
import socket
import threading

from holder import call

library = ctypes.CDLL(None)
blocks = []  # its own, and then those that it has opened
sockets = []
stop = threading.Event()


class Handle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]


def allocate(size):
    address = ctypes.c_uint64()
    call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
    call("cuMemsetD8_v2", address, 0, ctypes.c_size_t(4))
    return address


def start_on(device):
    context = ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    blocks.append(allocate(4))


def export():
    handle = Handle()
    call("cuIpcGetMemHandle", ctypes.byref(handle), blocks[0])
    return bytes(handle).hex()


def open_block(text):
    address = ctypes.c_uint64()
    handle = Handle.from_buffer_copy(bytes.fromhex(text))
    call("cuIpcOpenMemHandle_v2", ctypes.byref(address), handle, 1)
    blocks.append(address)


def bump(index=0):
    """Adds one to the number in a block, and gives that; or None if CUDA fails."""
    number = ctypes.c_uint32()
    try:
        call("cuMemcpyDtoH_v2", ctypes.byref(number), blocks[index], ctypes.c_size_t(4))
    except AssertionError:
        return None
    number.value += 1
    call("cuMemcpyHtoD_v2", blocks[index], ctypes.byref(number), ctypes.c_size_t(4))
    return number.value


def keep_busy():
    def work():
        call("cuCtxSetCurrent", context)
        while not stop.wait(0.002):
            call("cuCtxSynchronize")

    context = ctypes.c_void_p()
    call("cuCtxGetCurrent", ctypes.byref(context))
    threading.Thread(target=work, daemon=True).start()


def let_up():
    stop.set()


def load_nccl():
    ptx = b".version 8.0\n.target sm_75\n.address_size 64\n.visible .entry ncclKernel() { ret; }"
    call("cuModuleLoadData", ctypes.byref(ctypes.c_void_p()), ptx)


def offer_port():
    sockets.append(socket.create_server(("127.0.0.1", 0)))
    return sockets[-1].getsockname()[1]


def connect(port):
    sockets.append(socket.create_connection(("127.0.0.1", port)))


def accept():
    with sockets.pop() as listener:
        sockets.append(listener.accept()[0])


def snapshot(tag=None):
    name = ctypes.create_string_buffer(64)
    return library.gpusnap_snapshot(tag, name), name.value.decode()


def dump():
    class Dumped(ctypes.Structure):
        _fields_ = [("restored", ctypes.c_int), ("id", ctypes.c_char * 64)]

    dumped = Dumped()
    return library.gpusnap_dump(None, 0, ctypes.byref(dumped)), dumped.restored, dumped.id.decode()


def post(child, line):
    child.stdin.write(f"{line}\n".encode())
    child.stdin.flush()


def collect(child):
    return json.loads(child.stdout.readline())["value"]


def ask_all(children, line):
    """At once, unlike holder.py's `ask`."""
    for child in children:
        post(child, line)
    return [collect(child) for child in children]
