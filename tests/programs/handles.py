"""VMM memory for holder.py, which takes this in with `from handles import *`."""

import ctypes
import os
import resource
import socket
import threading
import time

from holder import call, driver

U64 = ctypes.c_uint64
PIECE = 2 << 20
DEVICE, HOST = 1, 3
NONE, DESCRIPTOR, FABRIC = 0, 1, 8


def create(place=DEVICE, types=DESCRIPTOR):
    properties, handle = (ctypes.c_int * 8)(1, types, place, 0), U64()
    call("cuMemCreate", ctypes.byref(handle), U64(PIECE), properties, U64())
    return handle


def export_handle(handle, kind=DESCRIPTOR):
    room = (ctypes.c_int * 16)()
    call("cuMemExportToShareableHandle", room, handle, kind, U64())
    return room[0]


def grant(address, count=1):
    call("cuMemSetAccess", address, U64(count * PIECE), (ctypes.c_int * 3)(DEVICE, 0, 3), U64(1))


def map_all(handles):
    address = U64()
    call("cuMemAddressReserve", ctypes.byref(address), U64(len(handles) * PIECE), *[U64()] * 3)
    for index, handle in enumerate(handles):
        call("cuMemMap", U64(address.value + index * PIECE), U64(PIECE), U64(), handle, U64())
    grant(address, len(handles))
    return address


def unmap(address, count=1):
    return driver.cuMemUnmap(address, U64(count * PIECE))


def send_handles(handles, name):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.connect(name)
        descriptors = [export_handle(handle) for handle in handles]
        socket.send_fds(sender, [b"."], descriptors)
    for descriptor in descriptors:
        os.close(descriptor)


def open_mailbox(name):
    mailbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    mailbox.bind(name)
    return mailbox


def receive_handles(mailbox):
    handles = []
    with mailbox:
        for descriptor in socket.recv_fds(mailbox, 1, 64)[1]:
            handles.append(handle := U64())
            call(
                "cuMemImportFromShareableHandle", ctypes.byref(handle), U64(descriptor), DESCRIPTOR
            )
            os.close(descriptor)
    return handles


def export_during_capture(handle):
    stream = ctypes.c_void_p()
    call("cuStreamCreate", ctypes.byref(stream), 1)
    call("cuStreamBeginCapture_v2", stream, 2)
    os.close(export_handle(handle))
    call("cuStreamEndCapture", stream, ctypes.byref(ctypes.c_void_p()))


def limit_descriptors(soft):
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (soft, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )


def count_spare_descriptors():
    taken = []
    try:
        while True:
            taken.append(os.dup(0))
    except OSError:
        return len([os.close(descriptor) for descriptor in taken])


def count_descriptors_of_a_child():
    pid = os.fork()
    if not pid:
        os._exit(min(len(os.listdir("/proc/self/fd")), 255))
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def in_thread(work):
    def run():
        call("cuCtxSetCurrent", context)
        work()

    context = ctypes.c_void_p()
    call("cuCtxGetCurrent", ctypes.byref(context))
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def work_forever(microseconds):
    def work():
        while True:
            call("cuLaunchHostFunc", None, ctypes.CDLL(None).usleep, U64(microseconds))
            call("cuCtxSynchronize")

    in_thread(work)


def grant_while_an_unmap_waits():
    """The queued work that the unmap waits for ends only after the grant."""
    host, device = map_all([create(HOST)]), map_all([create()])
    call("cuStreamWaitValue32_v2", None, host, 1, 0)
    thread = in_thread(lambda: unmap(host))
    time.sleep(0.1)
    grant(device)
    ctypes.c_uint32.from_address(host.value).value = 1
    thread.join()
