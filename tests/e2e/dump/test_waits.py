"""A dump ends no sleep or wait, in the original or in a copy."""

import os
import signal
from pathlib import Path

import pytest

from e2e.holding import start_holder, value
from e2e.program import wait_until

pytestmark = pytest.mark.criu

HOUR_MS = 3600_000

# Each waits for an hour, or for ever. Python would make its own calls again after EINTR.
SETUP = """
import signal, threading, time
libc, long = ctypes.CDLL(None), ctypes.c_long
def hour(now=0): return (long * 2)(int(now) + 3600, 0)
def room(): return ctypes.create_string_buffer(128)
def epoll(): return libc.epoll_create1(0)
def raw(*words): return libc.syscall(*(long(w) if isinstance(w, int) else w for w in words))
def receive():
    ends = socket.socketpair()
    ends[0].setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, bytes(hour()))
    return libc.recv(ends[0].fileno(), room(), 1, 0)
def read(): return libc.read(os.pipe()[0], room(), 1)

returned, waiters = mmap.mmap(-1, 64), []
def wait(index, call):
    eval(call)
    returned[index] = 1
def in_thread(index, call):
    thread = threading.Thread(target=wait, args=(index, call), daemon=True)
    thread.start()
    waiters.append(thread.native_id)
def in_process(index, call, bystanders=0):
    signal.signal(signal.SIGUSR1, lambda *_: None)
    if not (pid := os.fork()):
        for _ in range(bystanders):
            threading.Thread(target=threading.Event().wait).start()
        wait(index, call)
        os._exit(0)
    waiters.append(pid)
def in_threaded_process(index, call): in_process(index, call, 8)
def calls_now():
    return [open(f"/proc/{waiter}/syscall").read().split() for waiter in waiters]
def is_blocked(call):
    is_for_gil = call[0] == "202" and call[2] == "0x89" and int(call[1], 16) != semaphore.value
    return call[0] not in ("running", "-1") and not is_for_gil
def has_settled():
    try:
        return all(map(is_blocked, calls_now())) or any(returned[:])
    except OSError:
        return True
semaphore = ctypes.c_void_p(ctypes.addressof(semaphore_room := room()))
libc.sem_init(semaphore, 0, 0)
"""
OF_LIBC = [
    "libc.sleep(3600)",
    "libc.usleep(ctypes.c_uint(3600_000_000))",
    "libc.nanosleep(hour(), None)",
    "libc.clock_nanosleep(1, 0, hour(), hour())",
    "libc.clock_nanosleep(1, 1, hour(time.monotonic()), None)",
    "libc.thrd_sleep(hour(), None)",
    "libc.poll(None, 0, -1)",
    f"libc.poll(None, 0, {HOUR_MS})",
    "libc.ppoll(None, 0, hour(), room())",
    "libc.select(0, None, None, None, hour())",
    "libc.pselect(0, None, None, None, hour(), room())",
    "libc.epoll_wait(epoll(), room(), 1, -1)",
    f"libc.epoll_pwait(epoll(), room(), 1, {HOUR_MS}, room())",
    "libc.sem_timedwait(semaphore, hour(time.time()))",
    "libc.sem_clockwait(semaphore, 1, hour(time.monotonic()))",
    "libc.sigtimedwait(room(), None, hour())",
    "libc.sigwaitinfo(room(), None)",
    "libc.sigsuspend(room())",
    "libc.pause()",
]
OF_KERNEL = [
    "raw(35, hour(), None)",  # nanosleep
    f"raw(7, None, 0, {HOUR_MS})",  # poll
    "raw(202, room(), 128, 0, hour())",  # futex
    f"raw(232, epoll(), room(), 1, {HOUR_MS})",  # epoll_wait
    "raw(128, room(), None, hour(), 8)",  # rt_sigtimedwait
    "receive()",
]


def returned(program, calls):
    """Those that have returned, once all the others are blocked."""
    wait_until(lambda: value(program, "has_settled()"), "every waiter is blocked")
    return [call for index, call in enumerate(calls) if value(program, f"returned[{index}]")]


def start_waiting(rig, where, calls, *lines, **options):
    starts = [f"{where}({index}, {call!r})" for index, call in enumerate(calls)]
    program = start_holder(rig, SETUP, *lines, *starts, "start()", **options)
    assert returned(program, calls) == []
    return program


@pytest.mark.parametrize("where", ["in_thread", "in_process"])
def test_they_go_on_in_the_original_and_in_a_copy_of_a_copy(rig, where):
    calls = OF_LIBC + OF_KERNEL
    program = start_waiting(rig, where, calls)
    rig.dump(program, "--leave-running")
    assert returned(program, calls) == []
    for _ in range(2):
        rig.dump(program)
        program.wait()
        program = rig.copy_of(program)
        assert returned(program, calls) == []
    if where == "in_process":
        value(program, "[os.kill(pid, signal.SIGUSR1) for pid in waiters]")
        assert value(program, "[os.waitpid(pid, 0)[1] for pid in waiters]") == [0] * len(calls)


def test_they_go_on_after_the_signal_that_asks_for_a_snapshot_and_after_a_stop(rig):
    program = start_waiting(rig, "in_process", OF_LIBC)
    for pid in value(program, "waiters"):
        os.kill(pid, signal.SIGUSR2)
        program.await_message("no GPU state yet")
    assert returned(program, OF_LIBC) == []

    # A stop makes the kernel forget which call it was, and itself ends epoll_wait and sigtimedwait.
    sleeper = value(program, "waiters[0]")
    os.kill(sleeper, signal.SIGSTOP)
    wait_until(lambda: "stopped" in Path(f"/proc/{sleeper}/status").read_text(), "it has stopped")
    os.kill(sleeper, signal.SIGCONT)
    assert returned(program, OF_LIBC) == []
    rig.dump(program)
    program.wait()
    assert returned(rig.copy_of(program), OF_LIBC) == []


def test_a_call_that_a_handler_makes_during_a_wait_goes_on_too(rig):
    program = start_waiting(rig, "in_thread", ["libc.pause()"])
    value(program, "handler = ctypes.CFUNCTYPE(None)(receive)")
    value(program, "libc.signal(signal.SIGUSR1, handler), raw(234, os.getpid(), waiters[0], 10)")
    wait_until(lambda: value(program, "calls_now()[0][0]") == "45", "it is in recvfrom")
    rig.dump(program, "--leave-running")
    for each in program, rig.copy_of(program):
        assert returned(each, ["libc.pause()"]) == []
        assert value(each, "calls_now()[0][0]") == "45"


def test_a_cancelled_thread_cleans_up_with_its_own_signal_mask(rig):
    """A handler gives the waiting thread a value, in whose destructor it later sleeps."""
    cancel = """
key, thread, known = ctypes.c_uint(), ctypes.c_ulong(), []
libc.pthread_key_create(ctypes.byref(key), libc.sleep)
@ctypes.CFUNCTYPE(None)
def handler():
    libc.pthread_setspecific(key, long(3600))
    known.append(threading.get_native_id())
def await_call(number):
    while not known or open(f"/proc/{known[0]}/syscall").read().split()[:3:2] != number:
        time.sleep(0.01)
def mask_in_cleanup():
    known.clear()
    libc.pthread_create(ctypes.byref(thread), None, libc.sem_wait, semaphore)
    libc.pthread_kill(thread, signal.SIGUSR1)
    await_call(["202", "0x189"])
    libc.pthread_cancel(thread)
    await_call(["230", "0x0"])
    return int(open(f"/proc/{known[0]}/status").read().split("SigBlk:")[1].split()[0], 16)
libc.signal(signal.SIGUSR1, handler)
"""
    program = start_holder(rig, SETUP, cancel)
    for _ in range(2):  # glibc installs its handler in the first
        assert not value(program, "mask_in_cleanup()") >> (signal.SIGTERM - 1) & 1


def test_a_timeout_does_not_start_again(rig):
    """Or it would never come in a job that is dumped often."""
    calls = [f"libc.poll(None, 0, {HOUR_MS})", f"libc.epoll_wait(epoll(), room(), 1, {HOUR_MS})"]
    question = "[int(call[place], 16) for call, place in zip(calls_now(), (3, 4))]"
    program = start_waiting(rig, "in_thread", calls)
    assert value(program, question) == [HOUR_MS, HOUR_MS]
    rig.dump(program, "--leave-running")
    for each in program, rig.copy_of(program):
        assert returned(each, calls) == []
        assert all(HOUR_MS // 2 < left < HOUR_MS for left in value(each, question))


def test_a_signal_that_comes_during_the_dump_still_ends_a_wait(rig):
    """It is the main thread's wait that it ends, whichever thread then runs the handler."""
    calls = ["libc.pause()", "libc.sleep(3600)", "raw(7, None, 0, -1)", "read()"] * 3
    program = start_waiting(rig, "in_threaded_process", calls)
    value(program, "ballast = b'x' * (64 << 20)")  # so that the freeze lasts
    waiters = value(program, "waiters")

    def are_frozen():
        threads = [each for pid in waiters for each in Path(f"/proc/{pid}/task").glob("*/status")]
        return all("tracing stop" in status.read_text() for status in threads)

    dump = rig.spawn_snapctl("dump", program.pid, "--leave-running")
    wait_until(lambda: are_frozen() or dump.process.poll() is not None, "they are frozen")
    for pid in waiters:
        os.kill(pid, signal.SIGUSR1)
    assert dump.wait() == 0
    assert value(program, "[os.waitpid(pid, 0)[1] for pid in waiters]") == [0] * len(calls)


# Reseeding calls _ssl.RAND_add while it holds the copy's threads, so that is when these signal.
WHILE_HELD = """
def when_held(action):
    def has_our_signal_pending(thread):
        status = open(f"/proc/self/task/{thread}/status").read()
        return int(status.split("SigPnd:")[1].split()[0], 16) >> 31
    def act(*_):
        while any(map(has_our_signal_pending, os.listdir("/proc/self/task"))):
            time.sleep(0.01)
        action()
    sys.modules["_ssl"] = type(sys)("_ssl")
    sys.modules["_ssl"].RAND_add = act
def signal_process():
    for _ in range(3):
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.01)
def signalled(call):
    when_held(signal_process)
    eval(call)
def beside_native_thread(call):  # which is let go first
    libc.pthread_create(room(), None, libc.sem_wait, semaphore)
    signalled(call)
def in_worker(call):
    def work():
        when_held(lambda: signal.pthread_kill(worker.ident, signal.SIGUSR1))
        eval(call)
    (worker := threading.Thread(target=work)).start()
    worker.join()
def unmoved(change):
    eval(change)
    ends = os.pipe()
    when_held(lambda: (signal_process(), os.write(ends[1], b"x")))
    os._exit(libc.read(ends[0], room(), 1) != 1)
"""


def test_a_signal_that_comes_as_a_copy_starts_ends_the_calls_that_it_would_have(rig):
    ended = ["read()", "libc.sem_wait(semaphore)", "libc.pause()", "libc.sleep(3600)", OF_KERNEL[1]]
    changes = [
        "signal.siginterrupt(signal.SIGUSR1, False)",
        "signal.signal(signal.SIGUSR1, signal.SIG_IGN)",
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])",
    ]
    calls = [f"signalled({call!r})" for call in ended] + [f"unmoved({it!r})" for it in changes]
    calls += ["beside_native_thread('read()')", "in_worker('read()')"]
    program = start_waiting(rig, "in_process", calls, WHILE_HELD)
    rig.dump(program)
    program.wait()
    copy = rig.copy_of(program)
    assert value(copy, "[os.waitpid(pid, 0)[1] for pid in waiters]") == [0] * len(calls)


def test_timers_and_the_monotonic_clock_go_on(rig):
    timers = """
timer, posix_timer = libc.timerfd_create(1, 0), ctypes.c_void_p()
setting = (long * 4)(0, 0, 3600, 0)
assert libc.timerfd_settime(timer, 0, setting, None) == 0
assert libc.timer_create(1, None, ctypes.byref(posix_timer)) == 0
assert libc.timer_settime(posix_timer, 0, setting, None) == 0
signal.alarm(3600)
def seconds_left():
    yield signal.getitimer(signal.ITIMER_REAL)[0]
    for get, which in (libc.timerfd_gettime, timer), (libc.timer_gettime, posix_timer):
        assert get(which, setting) == 0
        yield setting[2]
"""
    # A clock that is a day ahead stands for another host's.
    ahead = ["unshare", "--time", "--fork", "--monotonic", "86400"]
    program = start_holder(rig, SETUP, timers, "start()")
    before = value(program, "time.monotonic()")
    rig.dump(program)
    program.wait()
    copy = rig.copy_of(program, through=ahead)
    assert before < value(copy, "time.monotonic()") < before + 1800
    assert all(1800 < left < 3600 for left in value(copy, "[*seconds_left()]"))
