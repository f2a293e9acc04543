"""Which random generators differ between the copies of one dump, and which go on bit for bit."""

import shutil
from pathlib import Path

import pytest

from e2e import holding
from e2e.holding import start_holder, value

pytestmark = pytest.mark.criu

# `everywhere` answers for the process, a thread of it, a forked worker and a child without CUDA.
TREE = """
import concurrent.futures, random, ssl
def evaluate(line): return eval(line)
def everywhere(line):
    return [eval(line), thread.submit(evaluate, line).result(), worker.apply(evaluate, [line]),
            ask(child, line)]
"""
START = """
worker = multiprocessing.get_context("fork").Pool(1)
thread = concurrent.futures.ThreadPoolExecutor(1)
child = start_child(*sys.argv[1:-1])
start()
"""
OPENSSL = "ssl.RAND_bytes(16).hex()"
PYTHON = "random.getrandbits(64)"


def plain_copy(rig, program):
    return rig.copy_of(program)


def new_instance(rig, program):
    copy = rig.spawn_snapctl("run", "--restore", "warm", "--", *program.command, **holding.PYTHON)
    copy.await_message(r"as process \d+")
    return copy


def ask_copies(rig, program, question, restore=plain_copy):
    """Gives the answers of two copies, and then the original's."""
    rig.dump(program, "--leave-running", "--tag", "warm")
    return [value(restore(rig, program), question) for _ in range(2)] + [value(program, question)]


def assert_all_differ(answers):
    drawn = [each for answer in answers for each in answer]
    assert len(set(drawn)) == len(drawn)


def test_each_openssl_is_reseeded_for_every_thread_and_process(rig, tmp_path):
    maps = value(start_holder(rig, "import ssl"), "open('/proc/self/maps').read().split()")
    loaded = next(word for word in maps if "libcrypto.so" in word)
    vendored = shutil.copy(loaded, tmp_path / "libvendored.so")
    second = f"""
vendored = ctypes.CDLL({str(vendored)!r}, os.RTLD_DEEPBIND)
def draw(function):
    assert function(room := ctypes.create_string_buffer(16), 16) == 1
    return room.raw.hex()
"""
    draws = [OPENSSL, "draw(vendored.RAND_bytes)", "draw(vendored.RAND_priv_bytes)"]
    question = f"[each for line in {draws} for each in everywhere(line)]"
    program = start_holder(rig, TREE, second, START)
    value(program, question)
    assert_all_differ(ask_copies(rig, program, question))


def test_so_it_is_in_a_copy_of_a_copy_and_after_a_thread_was_cancelled(rig):
    cancel = """
libc, other = ctypes.CDLL(None), ctypes.c_ulong()
assert libc.pthread_create(ctypes.byref(other), None, libc.pause, None) == 0
assert libc.pthread_cancel(other) == libc.pthread_join(other, None) == 0
"""
    program = start_holder(rig, TREE, "start()", cancel, OPENSSL)
    rig.dump(program)
    program.wait()
    copy = rig.copy_of(program)
    value(copy, OPENSSL)
    assert_all_differ(ask_copies(rig, copy, f"[{OPENSSL}]"))


def test_a_request_that_was_waiting_gets_fresh_bytes(rig):
    program = start_holder(rig, TREE, "start()", OPENSSL)
    rig.dump(program)
    copies = [rig.spawn_snapctl("restore", "latest", "--foreground") for _ in range(3)]
    for copy in copies:
        copy.send(OPENSSL)
    assert_all_differ([copy.read_reply()["value"]] for copy in copies)


@pytest.mark.parametrize("work", ["pass", "bytes(4000) * 20"], ids=["python", "malloc"])
def test_a_process_that_never_waits_is_reseeded_unharmed(rig, work):
    spinner = f"""
import time
shared = mmap.mmap(-1, 17)
if not (pid := os.fork()):
    ssl.RAND_bytes(1)
    while True:
        {work}
        if shared[0]:
            shared[:] = bytes(1) + ssl.RAND_bytes(16)
def ask_spinner():
    shared[0] = 1
    while shared[0]:
        time.sleep(0.01)
    return [shared[:].hex()]
def draw():
    # It runs on after a short hold, so on a busy machine it can outrun the reseeding.
    for _ in range(3):
        ask_spinner()
        while open(f"/proc/{{pid}}/timers").read() or len(os.listdir(f"/proc/{{pid}}/task")) > 1:
            time.sleep(0.01)
    return ask_spinner()
"""
    # Shared memory without a name is each copy's own.
    program = start_holder(rig, TREE, spinner, "start()")
    value(program, "draw()")
    assert_all_differ(ask_copies(rig, program, "draw()"))


def test_a_plain_restore_goes_on_bit_for_bit(rig):
    first, second, original = ask_copies(
        rig, start_holder(rig, TREE, START), f"everywhere({PYTHON!r})"
    )
    assert first == second == original


NUMPY = "__import__('numpy').random"


@pytest.mark.parametrize(
    ("generator", "draw"),
    [("random", "getrandbits(64)"), (NUMPY, "bytes(8).hex()")],
    ids=["random", "numpy"],
)
def test_a_new_instance_draws_afresh_and_stays_in_step(rig, generator, draw):
    path = (
        [str(Path(pytest.importorskip("numpy").__file__).parents[1])] if generator == NUMPY else []
    )
    program = start_holder(rig, TREE, f"sys.path += {path}", START)
    value(program, f"everywhere({f'{generator}.seed(1)'!r})")
    value(program, f"ask(child, {f'{generator}.seed(2)'!r})")
    line = f"{generator}.{draw}"
    question = f"[{line}, worker.apply(evaluate, [{line!r}]), ask(child, {line!r})]"
    answers = ask_copies(rig, program, question, new_instance)
    assert all(ours == workers for ours, workers, _ in answers)
    assert_all_differ(answer[1:] for answer in answers)


def test_a_new_instance_imports_nothing(rig):
    program = start_holder(rig, "import random", "start()")
    first, _, original = ask_copies(rig, program, "sorted(sys.modules)", new_instance)
    assert first == original


def test_a_thread_that_holds_the_gil_until_the_gpu_is_back_draws_afresh(rig):
    busy = """
import threading
def poll_gpu(call=ctypes.PyDLL("libcuda.so.1").cuMemGetInfo_v2, size=ctypes.c_size_t()):
    while True:
        call(ctypes.byref(size), ctypes.byref(size))
threading.Thread(target=poll_gpu, daemon=True).start()
"""
    program = start_holder(rig, TREE, "start()", busy)
    assert_all_differ(ask_copies(rig, program, f"[count() and {PYTHON}]", new_instance))


def test_a_fork_detector_is_cleared_and_a_key_is_kept(rig):
    pages = """
area = mmap.mmap(-1, 3 * 4096, mmap.MAP_PRIVATE)
for place, content in (0, b"\\1"), (2 * 4096, b"k" * 32):
    area.madvise(18, place, 4096)  # MADV_WIPEONFORK
    area[place : place + len(content)] = content
"""
    program = start_holder(rig, pages, "start()")
    copy, _, original = ask_copies(rig, program, "[area[0], area[2 * 4096 :][:32].decode()]")
    assert (copy, original) == ([0, "k" * 32], [1, "k" * 32])


def test_the_vdsos_generator_is_reseeded(rig):
    """glibc calls it from 2.41 on."""
    vdso = """
getrandom = getattr(ctypes.CDLL("linux-vdso.so.1", os.RTLD_NOLOAD), "__vdso_getrandom", None)
if getrandom:
    size = ctypes.c_size_t
    assert getrandom(None, size(0), 0, wanted := (ctypes.c_uint32 * 16)(), size(-1)) == 0
    state_size, protection, flags = wanted[:3]
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    state = ctypes.c_void_p(libc.mmap(None, size(4096), protection, flags, -1, size(0)))
def draw():
    room = ctypes.create_string_buffer(16)
    assert getrandom(room, size(16), 0, state, size(state_size)) == 16
    return [room.raw.hex()]
"""
    program = start_holder(rig, vdso, "start()")
    if not value(program, "bool(getrandom)"):
        pytest.skip("needs Linux 6.11")
    value(program, "draw()")
    assert_all_differ(ask_copies(rig, program, "draw()"))
