"""A program cannot tell that the library is there."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from e2e import tree
from e2e.holding import start_holder, value
from e2e.rig import REFUSED
from e2e.tree import MIB, PROGRAMS, SHIM, SIMULATOR


def test_proc_address_picks_the_variant_that_the_driver_does(rig):
    exports = subprocess.run(
        ["nm", "-D", "--defined-only", SHIM], capture_output=True, text=True, check=True
    )
    names = sorted(set(re.findall(r" (cu[A-Z][A-Za-z0-9]+)", exports.stdout)))
    assert {"cuGetProcAddress", "cuCtxSynchronize", "cuMemAlloc"} <= set(names)
    program = rig.start("proc_address")
    for name in [*names, "cuMemAlloc_v2", "cuNoSuchCall"]:
        program.ask("look_up", name)
    rig.assert_like_plain(program)


def test_old_and_new_variants_from_proc_address_are_tracked(rig):
    rig.assert_replays(rig.start("proc_address"))


def test_statuses_before_there_is_a_context(rig):
    program = rig.start("edge_statuses")
    for command in ["allocate", "init", "allocate", "open", "allocate"]:
        program.ask(command)
    rig.assert_like_plain(program)


@pytest.mark.parametrize(
    "calls", ["null_outputs", "bad_sizes", "bad_frees", "bad_code", "overruns", "reset"]
)
def test_statuses_at_the_edges(rig, calls):
    program = rig.start("edge_statuses")
    program.ask("open")
    assert any(program.ask(calls).values())
    rig.cycle(program)
    program.ask(calls)
    rig.assert_like_plain(program)


def test_a_free_waits_for_the_kernel_that_uses_the_memory(rig):
    program = rig.start("free_in_use")
    for size in [4096, 4 * MIB]:
        program.ask("reuse", size)
    rig.assert_like_plain(program)


@pytest.mark.simulated
def test_a_symbol_that_an_older_driver_lacks_is_not_offered(rig):
    program = rig.start("lookups", LD_LIBRARY_PATH=SIMULATOR / "old")
    assert program.ask("find libcuda.so.1 cuInit") == {"found": 1, "error": 0}
    assert program.ask("find libcuda.so.1 cuGetProcAddress_v2") == {"found": 0, "error": 1}
    program.finish()


@pytest.mark.simulated
@pytest.mark.parametrize("thing", ["graph", "pool", "managed"])
def test_a_program_runs_on_a_driver_that_is_too_old_to_suspend_it(rig, thing):
    program = rig.start("unsupported", LD_LIBRARY_PATH=SIMULATOR / "old")
    for command in thing, "use":
        program.ask(command)
    assert "older than CUDA 12.5" in rig.error(REFUSED, "suspend", program.pid)
    program.ask("release")
    rig.assert_unharmed(program)


FUTURE_USER = f"ctypes.CDLL({str(PROGRAMS / 'libfuture_user.so')!r}, os.RTLD_NOW).call_future"
WAYS_TO_A_NEWER_CALL = {
    "linked before cuInit": [f"future = {FUTURE_USER}", "start()"],
    "linked afterwards": ["start()", f"future = {FUTURE_USER}"],
    "by handle": ["future = driver.cuFutureFeature", "start()"],
    "by RTLD_DEFAULT": [
        "ctypes.CDLL('libcuda.so.1', os.RTLD_GLOBAL)",
        "future = ctypes.CDLL('', handle=0).cuFutureFeature",
        "start()",
    ],
}
CALL_IT = "[future(ctypes.byref(answer := ctypes.c_int())), answer.value]"


@pytest.mark.simulated
@pytest.mark.parametrize("way", WAYS_TO_A_NEWER_CALL)
def test_an_unknown_call_passes_the_gate_and_rules_replay_out(rig, way):
    program = start_holder(rig, *WAYS_TO_A_NEWER_CALL[way])
    rig.suspend(program, "--engine=memory", "--wake-on-use")
    assert value(program, CALL_IT) == [0, 42]
    assert rig.state(program) != "suspended"
    assert "cuFutureFeature" in rig.error(REFUSED, "suspend", program.pid, "--engine=replay")


@pytest.mark.simulated
@pytest.mark.parametrize("way", WAYS_TO_A_NEWER_CALL)
def test_an_unknown_call_never_runs_after_a_replay(rig, way):
    program = start_holder(rig, *WAYS_TO_A_NEWER_CALL[way])
    rig.suspend(program, "--engine=driver")
    rig.resume(program)
    assert value(program, CALL_IT) == [0, 42]

    program = start_holder(rig, *WAYS_TO_A_NEWER_CALL[way])
    rig.cycle(program)
    assert value(program, CALL_IT) == [801, 0]
    program.await_message("cuFutureFeature fails: .* --engine driver")
    rig.cycle(program)


def test_a_lookup_honours_its_handle(rig):
    program = rig.start("lookups")
    for library in ["libc.so.6", "libcuda.so.1"]:
        for name in ["cuInit", "cuserid", "cuNoSuchCall", "malloc"]:
            program.ask("find", library, name)
    program.ask("find default cuNoSuchCall")
    rig.assert_like_plain(program)


@pytest.mark.parametrize("order", [1, -1], ids=["before", "after"])
def test_another_wrapper_finds_the_definition_after_itself(rig, order):
    program = rig.start("lookups", preload=[SHIM, PROGRAMS / "libnext_wrapper.so"][::order])
    for _ in range(2):
        assert program.ask("call_wrapped 5") == {"value": 1007}
    program.finish()


@pytest.mark.parametrize("folder", ["lib", "cudnn/libcuda.so.d"])
def test_a_name_like_the_drivers_is_not_redirected(rig, folder):
    (rig.folder / folder).mkdir(parents=True)
    program = rig.start("lookups", preload=[shutil.copy(SHIM, rig.folder / folder)])
    assert program.ask("call_namesake") == {"value": 123}
    program.finish()


def test_memory_from_a_librarys_constructor_is_in_the_snapshot(rig):
    program = rig.start("early")
    buffer = program.ask_aside("where")
    saved = rig.output("cat", rig.snapshot(program)["id"], hex(buffer["address"]))
    assert saved == b"\x42" * buffer["size"]
    rig.assert_replays(program)


@pytest.mark.unsanitized
def test_the_library_needs_only_the_c_library():
    assert set(tree.libraries_of(SHIM)) <= {"libc.so.6", "libdl.so.2", "libpthread.so.0"}


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["sh", "-c", "printf 'b\\na\\n' | sort | tr a-z A-Z; echo oops >&2; exit 7"], 7),
        (["sh", "-c", "echo 'int main(){return 9;}' | cc -x c -o nine - && ./nine"], 9),
        (
            [sys.executable, "-c", "import ctypes, subprocess; exit(subprocess.call(['ls', '/']))"],
            0,
        ),
    ],
    ids=["pipeline", "compiler", "python"],
)
def test_programs_without_cuda_are_unchanged(rig, command, status):
    if tree.thread_sanitized():
        pytest.skip("ThreadSanitizer cannot be preloaded into programs built without it")

    def run(*preload):
        environment = rig.environment_with(
            preload, LD_LIBRARY_PATH="", ASAN_OPTIONS="detect_leaks=0"
        )
        result = subprocess.run(
            command, env=environment, cwd=rig.folder, capture_output=True, timeout=60
        )
        return result.returncode, result.stdout, result.stderr

    outcome = run(SHIM)
    assert outcome[0] == status
    assert outcome == run()
    assert not rig.store.exists()


def test_no_thread_socket_or_file_appears_before_cuda_is_used(rig):
    def footprint(program):
        return [len(os.listdir(Path("/proc", str(program.pid), part))) for part in ["task", "fd"]]

    program = rig.start("own_handler")
    assert footprint(program) == footprint(rig.start_plain("own_handler"))
    assert not rig.store.exists()


@pytest.fixture
def asan_preload():
    if tree.thread_sanitized():
        pytest.skip("AddressSanitizer and ThreadSanitizer cannot share a process")
    runtime = tree.sanitizer_runtime(PROGRAMS / "buffers_asan")
    assert runtime
    return [*runtime, SHIM]


def test_an_asan_build_is_snapshotted_and_replayed(rig, asan_preload):
    program = rig.start("buffers_asan", preload=asan_preload)
    assert rig.snapshot(program)["device_bytes"] > 6 * MIB
    rig.assert_replays(program)


def test_an_arena_in_asans_shadow_names_the_setting_that_moves_it(rig, asan_preload):
    program = rig.spawn("buffers_asan", preload=asan_preload, GPUSNAP_ARENA="0x40000000000,1G")
    program.await_message("gpusnap: .*GPUSNAP_ARENA")
