"""What the log cannot rebuild is refused by name, and the program comes to no harm."""

import re
import subprocess

import pytest

from e2e import tree
from e2e.holding import start_holder, value
from e2e.rig import REFUSED

simulated = pytest.mark.simulated


def assert_suspend_refused(rig, program, name):
    listed = rig.listed()
    complaint = rig.error(REFUSED, "suspend", program.pid, "--engine=replay")
    assert re.search(name, complaint, re.IGNORECASE)
    assert rig.state(program) == "running"
    assert rig.listed() == listed


@pytest.mark.parametrize(
    ("thing", "name"),
    [
        ("managed", "managed"),
        ("array", "array"),
    ],
)
def test_memory_that_cannot_be_made_again_is_refused_until_it_is_freed(rig, thing, name):
    program = rig.start("unsupported")
    program.ask(thing)
    assert_suspend_refused(rig, program, name)
    assert re.search(name, str(rig.json("status", program.pid)["reasons"]), re.IGNORECASE)
    assert rig.listed() == []
    program.ask("use")
    program.ask("release")
    rig.cycle(program)
    rig.assert_unharmed(program)


def test_a_snapshot_is_never_partial(rig):
    program = rig.start("unsupported")
    program.ask("device_heap")
    assert_suspend_refused(rig, program, "malloc")
    assert "malloc" in rig.error(REFUSED, "snapshot", program.pid)
    rig.assert_unharmed(program)


@simulated
@pytest.mark.parametrize("thing", ["second_gpu", "idle_second_gpu"])
def test_gpus_of_different_kinds_go_to_the_driver(rig, thing):
    rig.environment["SIMCUDA_GPUS"] = "0,1:Other GPU:80"
    program = rig.start("unsupported")
    program.ask(thing)
    assert_suspend_refused(rig, program, "compute capabilities")
    assert rig.suspend(program)["engine"] == "driver"
    rig.resume(program)
    rig.assert_unharmed(program)


@simulated
def test_what_rules_out_replay_still_allows_a_snapshot(rig):
    program = rig.start("unsupported")
    program.ask("newer_entry_point")
    assert_suspend_refused(rig, program, "cuFutureFeature")
    snapshot = rig.snapshot(program)["id"]
    assert "cuFutureFeature" in rig.text("show", snapshot)
    assert "cuFutureFeature" in rig.error(REFUSED, "restore", snapshot, "--", "true")
    rig.assert_unharmed(program)


@pytest.mark.driver_agnostic
def test_a_new_process_cannot_be_given_graphs(rig):
    program = rig.start("unsupported")
    program.ask("graph")
    snapshot = rig.snapshot(program)["id"]
    assert "cuGraphInstantiate(<1 nodes>" in rig.text("log", snapshot)
    assert "graphs" in rig.error(REFUSED, "restore", snapshot, "--", "true")


@pytest.mark.parametrize("leak", ["leak_from_kernel", "leak_from_host", "leak_to_pinned"])
def test_a_stored_address_of_a_global_is_refused_until_it_is_gone(rig, leak):
    program = rig.start("global_addresses")
    program.ask(leak)
    assert_suspend_refused(rig, program, "counter")
    program.ask("use_leak")
    program.ask("free_leak")
    rig.cycle(program)
    rig.assert_unharmed(program)


def assert_spans_hosts(rig, program, evidence):
    status = rig.json("status", program.pid)
    assert status["possible"] == ["snapshot"]
    for text in str(status["reasons"]), rig.error(REFUSED, "suspend", program.pid):
        assert re.search(f"spans hosts .*{evidence}", text)


def assert_on_one_host(rig, program):
    assert rig.json("status", program.pid)["reasons"] == []


@simulated
@pytest.mark.parametrize(
    ("total", "local"),
    [
        ("WORLD_SIZE", "LOCAL_WORLD_SIZE"),
        ("WORLD_SIZE", "LOCAL_SIZE"),
        ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
        ("PMI_SIZE", "MPI_LOCALNRANKS"),
    ],
)
def test_a_launcher_tells_whether_a_job_spans_hosts(rig, total, local):
    assert_on_one_host(rig, rig.start("buffers", **{total: 8, local: 8}))
    program = rig.start("buffers", **{total: 16, local: 8})
    assert_spans_hosts(rig, program, f"{total} is 16, and {local} is 8")
    rig.assert_unharmed(program)


@simulated
def test_mpi_in_a_step_of_several_nodes_spans_hosts_once_it_has_started(rig):
    source = "int started; int MPI_Initialized(int *flag) { *flag = started; return 0; }"
    mpi = rig.folder / "libmpi.so"
    subprocess.check_output(
        ["cc", "-shared", "-fPIC", "-xc", "-o", mpi, "-"], input=source.encode()
    )
    start = "ctypes.c_int.in_dll(ctypes.CDLL(None), 'started').value = 1"
    options = {"preload": [tree.SHIM, mpi]}
    assert_on_one_host(rig, start_holder(rig, "start()", start, SLURM_STEP_NUM_NODES=1, **options))
    program = start_holder(rig, SLURM_STEP_NUM_NODES=2, **options)
    assert_on_one_host(rig, program)
    value(program, start)
    assert_spans_hosts(rig, program, "uses MPI")


# In a network namespace of its own, these bring loopback up, and give it all of 192.0.2.0/24.
TWO_HOSTS = [
    "import fcntl, struct",
    "set_up = lambda call, form, *fields: "
    "fcntl.ioctl(socket.socket(), call, struct.pack(form, *fields).ljust(40, b'\\0'))",
    "set_up(0x8914, '16sH', b'lo', 1)",
    "set_up(0x8916, '16sH2x4B', b'lo:1', socket.AF_INET, 192, 0, 2, 1)",
    "link = lambda source, address, port: (server := socket.create_server((address, port)), "
    "socket.create_connection(server.getsockname(), source_address=(source, 0)), server.accept())",
    "client = link('192.0.2.2', '192.0.2.1', 8000)",
    "neighbours = link('192.0.2.1', '192.0.2.1', 0), link('127.0.0.1', '127.0.1.1', 0)",
    "start()",
]
NCCL = (
    "module = ctypes.c_void_p(); call('cuModuleLoadData', ctypes.byref(module), "
    "b'.version 8.0\\n.target sm_75\\n.address_size 64\\n.visible .entry ncclKernel() { ret; }')"
)


@simulated
@pytest.mark.criu  # for the right to make a namespace
@pytest.mark.parametrize(
    ("variables", "line", "sign"),
    [
        ({"SLURM_STEP_NUM_NODES": 2}, "None", "SLURM_STEP_NUM_NODES"),
        ({"WORLD_SIZE": 2}, "None", "WORLD_SIZE"),
        ({}, NCCL, "NCCL"),
        ({"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "SLURM_JOB_NUM_NODES": 2}, "None", None),
    ],
    ids=["slurm", "ranks", "nccl", "neither"],
)
def test_a_peer_and_a_second_sign_span_hosts_but_a_client_does_not(rig, variables, line, sign):
    program = start_holder(rig, *TWO_HOSTS, line, through=["unshare", "--net"], **variables)
    assert "dump" in rig.json("status", program.pid)["possible"]
    value(program, "peer = link('192.0.2.2', '192.0.2.1', 0)")
    if sign:
        assert_spans_hosts(rig, program, f"{sign}.* peer at 192.0.2.[12]")
    else:
        assert_on_one_host(rig, program)
