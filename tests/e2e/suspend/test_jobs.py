"""Several processes: a master and its workers, and a forked child."""

import contextlib
import os
from pathlib import Path

from e2e.program import wait_until
from e2e.rig import DAMAGED, REFUSED, RETRY
from e2e.rot import Rot


def states(rig, workers):
    return [rig.state(worker) for worker in workers]


def assert_job_unharmed(rig, master, workers):
    for worker in workers:
        rig.assert_unharmed(worker)
    master.finish()


def test_a_worker_is_saved_alone_or_through_its_master_and_never_signalled(rig):
    master, workers = rig.start_job("-", "-")
    rig.snapshot(workers[0])
    assert [snapshot["pid"] for snapshot in rig.json("list")] == [workers[0].pid]
    rig.snapshot(master)
    saved = [snapshot["pid"] for snapshot in rig.json("list")[1:]]
    assert sorted(saved) == sorted(worker.pid for worker in workers)
    assert_job_unharmed(rig, master, workers)
    assert master.errors.whole() == ""


def test_a_job_suspends_and_resumes_together(rig):
    master, workers = rig.start_job("-", "streams", "buffers")
    workers[0].ask("step")
    rig.suspend(workers[2])
    rig.suspend(master)
    assert states(rig, workers) == ["suspended"] * 3
    rig.resume(master)
    assert_job_unharmed(rig, master, workers)


def test_one_refusal_leaves_the_whole_job_running(rig):
    master, workers = rig.start_job("-", "unsupported")
    workers[1].ask("managed")
    assert str(workers[1].pid) in rig.error(REFUSED, "suspend", master.pid, "--engine=replay")
    assert rig.listed() == []
    assert_job_unharmed(rig, master, workers)


def test_a_refusal_found_while_saving_leaves_the_whole_job_running(rig):
    master, workers = rig.start_job("-", "global_addresses")
    workers[1].ask("leak_from_kernel")
    assert "counter" in rig.error(REFUSED, "suspend", master.pid, "--engine=replay")
    assert rig.listed() == []
    assert_job_unharmed(rig, master, workers)


def test_one_stalled_worker_leaves_the_whole_job_running(rig):
    master, workers = rig.start_job("-", "spinner")
    workers[1].ask("spin")
    rig.error(RETRY, "suspend", master.pid, "--timeout", "0.3")
    assert rig.listed() == []
    workers[1].ask("stop")
    assert_job_unharmed(rig, master, workers)


def test_one_failed_resume_leaves_the_whole_job_suspended(rig):
    master, workers = rig.start_job("pitched", "-")
    content = rig.saved_buffer(workers[1])
    rig.suspend(master)
    rot = Rot(rig.store_files(), content)
    rot.flip()
    rig.error(DAMAGED, "resume", master.pid)
    assert states(rig, workers) == ["suspended"] * 2
    rot.flip()
    rig.resume(master)
    assert_job_unharmed(rig, master, workers)


def gpusnap_sockets():
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
    return {f"socket:[{row[6]}]" for row in rows if row[-1].startswith("@gpusnap")}


def names_in(threads):
    with contextlib.suppress(OSError):  # one has just ended
        return "".join(path.read_text() for path in threads.glob("*/comm"))
    return "gpusnap-client"


def test_a_forked_child_keeps_no_socket_or_pack_and_is_no_obstacle(rig):
    program = rig.start("forker")
    rig.suspend(program)
    threads = Path(f"/proc/{program.pid}/task")
    wait_until(lambda: "gpusnap-client" not in names_in(threads), "it has tidied the store")
    child = program.ask_aside("start_child")["pid"]
    held = {os.readlink(link) for link in Path(f"/proc/{child}/fd").iterdir()}
    assert not [target for target in held if target.startswith(str(rig.store))]
    assert gpusnap_sockets()
    assert not held & gpusnap_sockets()
    rig.resume(program)
    rig.cycle(program)
    assert child not in [process["pid"] for process in rig.json("ps")]
    program.ask_aside("end_child")
    rig.assert_unharmed(program)
