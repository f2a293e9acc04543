"""Ranks that share GPU memory, with NCCL's defaults. Each has a GPU if the host has enough."""

import random
import re
import sys
import time

import pytest

from benchmarks import engines, ranks
from benchmarks.corpus.catalogue import SOURCES
from benchmarks.corpus.trial import NOT_INSTALLED, ROUNDS, Dumper, Run, each_process
from benchmarks.cycles import ask_in_background, prompt, warm_up
from benchmarks.processes import Server

from .test_engines import needs

pytestmark = [pytest.mark.gpu, pytest.mark.criu, pytest.mark.timeout(engines.START_TIMEOUT_S)]

SUSPENDS = 20
TOKENS = 3


def require(count):
    if why := ranks.obstacle(count):
        pytest.skip(why)


def engines_in(report):
    return [process["engine"] for process in each_process(report)]


def two_ranks(kind):
    """The shell keeps the standard output that the program moves aside, so that a copy has it."""
    return ["sh", "-c", '"$@"; exit', "sh", sys.executable, SOURCES / "with_ranks.py", kind]


@pytest.fixture
def start(gpusnap, tmp_path):
    """Starts (ours, plain). Ours has NCCL write a log for each rank."""
    jobs = []

    def start(kind, count, command):
        require(count)
        logging = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(tmp_path / "nccl-%p")}
        for name, settings in ("ours", logging), ("plain", {"NCCL_DEBUG": "WARN"}):
            words = [*ranks.launcher(gpusnap, count, plain=name == "plain"), *command]
            jobs.append(kind(words, tmp_path / f"{name}.log", settings))
        return jobs

    yield start
    for job in jobs:
        print(job.describe())
        job.close()
    print(*re.findall(r".*NCCL WARN.*", nccl_log(tmp_path))[:20], sep="\n")


def nccl_log(folder):
    return "".join(path.read_text(errors="replace") for path in folder.glob("nccl-*"))


def assert_shares_memory(folder):
    """Between GPUs of their own, the transport depends on the host."""
    transports = set(re.findall(r" -> .* via (\w+/\w+)", nccl_log(folder)))
    assert transports
    if ranks.gpu_count() == 1:
        assert transports == {"P2P/CUMEM"}


def test_fsdp_training_is_dumped_at_any_moment_and_keeps_its_losses(gpusnap, tmp_path):
    require(ranks.TRAINING_RANKS)
    result = {}
    ranks.dump_training(gpusnap, "small", tmp_path, result)
    assert result["restored_at"] > ranks.DUMPS
    assert result["differing"] == []


@needs("vllm")
def test_each_copy_of_vllm_on_two_ranks_answers_as_the_original(gpusnap, tmp_path):
    require(2)
    options = ["--tensor-parallel-size=2", "--max-num-seqs=64"]
    options += ["--gpu-memory-utilization=0.05", "--kv-cache-memory-bytes=1G"]
    if ranks.gpu_count() == 1:  # vLLM takes one GPU twice only if it is spelled in two ways
        options += ["--distributed-executor-backend=mp", "--device-ids=+0,+00"]
    model = engines.write_model("small", tmp_path / "model")
    through = ranks.launcher(gpusnap, 2)
    server = engines.start_vllm(model, tmp_path / "vllm.log", *options, through=through)
    try:
        dumps = engines.dump_in_each_state(gpusnap, server, engines.AWAKE)
        for state in engines.AWAKE:
            assert dumps[state]["engine"] == "replay"
            copy = engines.try_copy(gpusnap.restored(state), server, dumps["expected"])
            assert copy["identical"], state
    finally:
        print(server.describe())


@pytest.mark.parametrize("count", [4, 2])
def test_a_tensor_parallel_llama_keeps_its_logits(gpusnap, start, tmp_path, count):
    ours, plain = start(Server, count, ranks.llama("small", count))
    warm_up(ours, plain)
    assert_shares_memory(tmp_path)
    expected = [plain.generate(prompt(number), TOKENS) for number in range(SUSPENDS + 1)]
    assert len({reply["digest"] for reply in expected}) == len(expected)
    plain.close()

    moments = random.Random(0)
    for number in range(SUSPENDS):
        reply = ask_in_background(ours, prompt(number), TOKENS) if number % 2 else None
        time.sleep(moments.uniform(0, expected[number]["seconds"] / 2))
        assert engines_in(gpusnap.suspend(ours.pid)) == ["replay"] * count
        gpusnap.resume(ours.pid)
        reply = reply or ask_in_background(ours, prompt(number), TOKENS)
        assert reply.result()["digest"] == expected[number]["digest"], f"suspend {number}"

    assert gpusnap.dump(ours)["engine"] == "replay"
    with gpusnap.restored("latest"):
        assert ours.generate(prompt(SUSPENDS), TOKENS)["digest"] == expected[-1]["digest"]


@pytest.mark.parametrize(
    "kind", ["all_reduce", "symmetric", "window", "suspending", "alone", "shared_host_memory"]
)
def test_a_copy_goes_on_and_is_suspended_amid_its_work(gpusnap, start, tmp_path, monkeypatch, kind):
    if kind == "shared_host_memory":  # NCCL's proxies then share VMM memory on the host too
        monkeypatch.setenv("NCCL_P2P_USE_CUDA_MEMCPY", "1")
    ours, plain = start(Run, 2, two_ranks(kind))

    def compare_after(line):
        ours.send(line)
        ours.note_answer()
        assert plain.follow(ours) is None

    try:
        compare_after(ROUNDS)
    except RuntimeError:
        if ours.process.poll() == NOT_INSTALLED:
            pytest.skip("NCCL lacks this, in this version or on this host")
        raise
    assert_shares_memory(tmp_path)
    dumper = Dumper(gpusnap, ours)
    dumper.suspend(ours.pid)
    dumper.resume(ours.pid)
    compare_after(ROUNDS)

    copy = int(ours.await_output(r"as process (\d+)")[1])
    ours.send("run")
    ours.receive()
    assert set(engines_in(gpusnap.suspend(copy))) == {"replay"}
    gpusnap.resume(copy)
    compare_after("stop")
    compare_after(ROUNDS)


def test_a_suspend_outlasts_pytorchs_heartbeat(gpusnap, start, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", "2")
    monkeypatch.setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "100")
    ours, plain = start(Run, 2, two_ranks("all_reduce"))
    ours.send("run")
    ours.receive(engines.START_TIMEOUT_S)
    time.sleep(0.5)  # so that its watchdog has work to wait for
    gpusnap.suspend(ours.pid)
    time.sleep(8)
    gpusnap.resume(ours.pid)
    ours.send("stop")
    ours.note_answer()
    assert plain.follow(ours) is None
