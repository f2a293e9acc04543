"""Each kind of driver object comes back from a suspend as a run without the library has it."""

import random
import shutil
import time

import pytest

from e2e.rig import FAILED, RETRY
from e2e.tree import IMAGES, MIB

FORMATS = [
    "kernels.ptx",
    "kernels.cubin",
    "kernels.fatbin",
    "kernels-lz4.fatbin",
    "kernels-zstd.fatbin",
]


@pytest.mark.parametrize(
    "name",
    [
        "buffers",
        "pitched",
        "attributes",
        "streams",
        "events",
        "pointer_attributes",
        "per_thread_streams",
    ],
)
def test_replay_keeps(rig, name):
    rig.assert_replays(rig.start(name))


def test_contexts_keep_their_settings_stacks_and_retains(rig):
    program = rig.start("contexts")
    rig.step_through_replays(program)
    assert [program.ask("release")["active"] for _ in range(2)] == [1, 0]
    rig.assert_like_plain(program)


def test_a_library_keeps_its_globals_in_each_context(rig):
    rig.assert_replays(rig.start("libraries"))


def test_a_library_that_was_only_launched_keeps_its_globals(rig):
    rig.assert_replays(rig.start("libraries"), "step_unasked")


def test_queries_return_the_handles_that_the_program_holds(rig):
    program = rig.start("queries")
    rig.step_through_replays(program)
    for _, matches in program.transcript:
        assert matches == dict.fromkeys(matches, 1)
    program.finish()


@pytest.mark.parametrize(
    ("call", "image"),
    [
        *(("cuModuleLoadData", image) for image in FORMATS),
        ("cuModuleLoad", "kernels.cubin"),
        ("cuModuleLoadDataEx", "kernels.ptx"),
        ("cuModuleLoadFatBinary", "kernels.fatbin"),
        ("cuLibraryLoadData", "kernels.ptx"),
        ("cuLibraryLoadData", "kernels-zstd.fatbin"),
        ("cuLibraryLoadFromFile", "kernels-lz4.fatbin"),
    ],
)
def test_an_image_and_all_its_globals_outlive_their_source(rig, call, image):
    shutil.copy(IMAGES / image, rig.folder)
    program = rig.start("image_loads", call, image)
    rig.step_through_replays(program)
    assert program.transcript[-1][1] == {
        "count_up": 5,
        "count_hidden": 3,
        "read_constant": 0xC0FFEE,
        "count_through_pointer": 6,
    }
    program.finish()
    original = (IMAGES / image).read_bytes()
    assert any(original in path.read_bytes() for path in rig.store_files())


def test_new_objects_are_never_mistaken_for_those_from_before_a_replay(rig):
    program = rig.start("churn")
    for _ in range(10):
        program.ask("step")
        rig.cycle(program)
    rig.assert_unharmed(program)


def test_pinned_and_registered_memory_can_be_used_and_freed(rig):
    program = rig.start("host_memory")
    rig.step_through_replays(program)
    program.ask("release")
    rig.assert_like_plain(program)


def test_the_host_reads_and_writes_pinned_memory_while_suspended(rig):
    program = rig.start("host_memory")
    program.ask("step")
    rig.suspend(program)
    program.ask("touch")
    program.ask("digest")
    rig.resume(program)
    rig.assert_unharmed(program)


def test_elapsed_time_runs_on_through_a_suspend(rig):
    slack_us = 5000  # between the host's clock and the device's
    started = time.monotonic()
    program = rig.start("events")
    before = program.ask_aside("measure")
    rig.suspend(program)
    suspended = time.monotonic()
    time.sleep(0.2)  # the time to be measured
    away_us = (time.monotonic() - suspended) * 1e6
    rig.resume(program)
    after = program.ask_aside("measure")
    whole_us = (time.monotonic() - started) * 1e6
    assert before["kernel_us"] > 15000
    assert after["kernel_us"] == pytest.approx(before["kernel_us"], abs=100)
    assert away_us - slack_us <= after["since_us"] <= whole_us + slack_us


@pytest.mark.parametrize("seed", [1, 2])
def test_threads_inside_calls_come_through_at_any_moment(rig, seed):
    moments = random.Random(seed)
    program = rig.start("busy_threads")
    for _ in range(6):
        time.sleep(moments.uniform(0, 0.02))
        rig.cycle(program)
        if moments.random() < 0.5:
            rig.snapshot(program)
        program.ask("step")
    rig.assert_like_plain(program)


def test_a_globals_address_on_the_host_keeps_working(rig):
    rig.assert_replays(rig.start("global_addresses"))


def test_a_globals_address_can_be_uploaded_after_a_replay(rig):
    rig.assert_replays(rig.start("global_addresses"), "upload")


def test_a_large_upload_arrives_unchanged_after_a_replay(rig):
    rig.assert_replays(rig.start("global_addresses"), "upload_bulk")


@pytest.mark.simulated
def test_a_globals_old_address_is_fenced_even_after_a_failed_suspend(rig):
    program = rig.start("global_addresses", SIMCUDA_FAIL="cuDevicePrimaryCtxReset:1")
    rig.error(FAILED, "suspend", program.pid)
    rig.cycle(program)
    assert program.ask_aside("squat") == {"mapped": 0}
    rig.assert_unharmed(program)


@pytest.mark.parametrize("small_count", [300, pytest.param(70000, marks=pytest.mark.simulated)])
@pytest.mark.sweep
def test_pinned_blocks_of_any_size_and_number_keep_their_bytes(rig, small_count):
    program = rig.start("pinned_blocks")
    program.ask("allocate", small_count)
    assert program.ask_aside("mappings")["count"] < 2000
    rig.cycle(program)
    rig.assert_unharmed(program)


def test_small_pinned_blocks_keep_their_bounds_and_flags_as_their_neighbours_go(rig):
    program = rig.start("pinned_blocks")
    program.ask("allocate", 600)
    for stride in 7, 2, 1, 5:
        rig.cycle(program)
        program.ask("inspect")
        program.ask("replace", stride)
        program.ask("inspect")
    rig.assert_like_plain(program)


def test_the_pages_of_freed_pinned_blocks_are_used_again(rig):
    program = rig.start("pinned_blocks")
    program.ask("allocate", 100)
    highest = []
    for stride in [2, 1] * 4:
        rig.cycle(program)
        program.ask("replace", stride)
        highest.append(program.ask_aside("highest")["address"])
    assert max(highest) - highest[0] <= 100 * 4096


@pytest.mark.simulated
def test_a_resume_registers_small_pinned_blocks_together(rig):
    program = rig.start("pinned_blocks", SIMCUDA_FAIL="cuMemHostRegister:1020+")
    program.ask("allocate", 1000)
    rig.cycle(program)
    program.ask("inspect")
    rig.assert_like_plain(program)


@pytest.mark.simulated
def test_the_private_calls_of_cublas_and_cufft_work_across_replays(rig):
    program = rig.start("library_tables")
    rig.step_through_replays(program)
    program.ask("take_inner_stream")
    rig.error(RETRY, "suspend", program.pid, "--timeout", "0.3")
    program.ask("use_inner_stream")
    rig.cycle(program)
    rig.assert_unharmed(program)


@pytest.mark.sweep
def test_many_small_blocks_share_granules_and_stay_intact(rig):
    program = rig.start("small_blocks")
    assert program.ask_aside("footprint")["bytes"] < 100 * MIB
    assert rig.suspend(program)["device_bytes"] < 100 * MIB
    rig.resume(program)
    rig.assert_unharmed(program)


@pytest.mark.parametrize("context", ["primary", "created"])
def test_context_storage_is_destroyed_by_the_program_and_not_by_a_suspend(rig, context):
    program = rig.start("context_storage", context)
    rig.suspend(program)
    assert program.ask("count") == {"destructions": 0}
    rig.resume(program)
    rig.step_through_replays(program)
    assert program.ask("end_context") == {"destructions": 1}
    rig.assert_like_plain(program)


@pytest.mark.gpu
def test_the_static_runtime_launches_again_and_can_reset(rig):
    program = rig.start("static_runtime")
    rig.step_through_replays(program)
    program.ask("reset")
    rig.cycle(program)
    rig.assert_unharmed(program)
