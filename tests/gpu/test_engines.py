"""Real inference servers at their defaults, but for a share of the GPU that lets tests share it."""

import fcntl
import os
import shutil
import signal
from contextlib import closing

import pytest

from benchmarks import engines
from benchmarks.processes import Job, wait_for

pytestmark = [pytest.mark.gpu, pytest.mark.criu, pytest.mark.timeout(engines.START_TIMEOUT_S)]

KINDS = {
    "plain": [],
    "fp8": ["--quantization=fp8"],
    "lora": ["--enable-lora", "--lora-modules=adapter={model}/adapter"],
    "moe": [],
}


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


@pytest.fixture
def start_vllm(gpusnap, tmp_path, run_folder):
    servers = []

    def start(kind, *options, run=(), **environment):
        shape = "moe" if kind == "moe" else "small"
        model = run_folder / shape
        options += tuple(each.format(model=model) for each in KINDS[kind])
        with open(run_folder / f"{shape}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not model.exists():
                engines.write_model(shape, model)
        # Its own measure of free memory would count the other tests'.
        share = "--gpu-memory-utilization=0.05", "--kv-cache-memory-bytes=1G"
        through = [gpusnap.program, "run", "--store", gpusnap.store, *run]
        log = tmp_path / "vllm.log"
        servers.append(
            engines.start_vllm(model, log, *share, *options, through=through, **environment)
        )
        if kind == "lora":
            servers[-1].model = "adapter"
        return servers[-1]

    yield start
    for server in servers:
        print(server.describe())
        server.close()


@needs("vllm")
@pytest.mark.parametrize("kind", KINDS)
def test_each_copy_of_vllm_answers_as_the_original(gpusnap, start_vllm, gpu_turn, kind):
    if kind == "plain":
        server, states = start_vllm(kind), engines.AWAKE
    else:
        server = start_vllm(kind, "--enable-sleep-mode", **engines.SLEEP_MODE)
        states = [*engines.AWAKE, "asleep"]
        server.await_health()
        gpu_turn(True)  # its sleep fails if anyone allocates meanwhile
    dumps = engines.dump_in_each_state(gpusnap, server, states)
    expected = dumps["expected"]
    for state in states:
        assert dumps[state]["engine"] == "replay"
        copy = engines.try_copy(gpusnap.restored(state), server, expected, state == "asleep")
        assert copy["identical"], state


def stream_through_openai(server, address):
    import openai

    with openai.OpenAI(base_url=f"http://{address}/v1", api_key="none", max_retries=0) as client:
        chunks = client.completions.create(
            model=server.model, prompt=engines.PROMPTS[0], temperature=0, logprobs=1, stream=True
        )
        logprobs = [each for c in chunks for each in c.choices[0].logprobs.token_logprobs]
    assert len(set(logprobs)) > 1
    return logprobs


@needs("vllm")
def test_vllm_sleeps_when_idle_and_behind_serve_and_answers_a_signal(gpusnap, start_vllm, tmp_path):
    server = start_vllm("plain", run=["--idle", "5s"])
    server.await_health()
    expected = stream_through_openai(server, f"127.0.0.1:{server.port}")
    for _ in range(2):
        wait_for(lambda: gpusnap.snapctl("status", server.pid)["state"] == "suspended", "its sleep")
        assert stream_through_openai(server, f"127.0.0.1:{server.port}") == expected

    worker = gpusnap.snapctl("status", server.pid)["pid"]
    assert worker != server.pid
    for count, pid in enumerate([server.pid, worker], 1):
        os.kill(pid, signal.SIGUSR2)
        wait_for(lambda n=count: server.output().count("gpusnap: snapshot") == n, "a snapshot")
        assert stream_through_openai(server, f"127.0.0.1:{server.port}") == expected

    gpusnap.dump(server, "--tag", "ready")
    snapctl, run, *rest = server.process.args
    with closing(Job([snapctl, run, "--restore=ready", *rest], tmp_path / "run.log", {})) as again:
        assert again.await_output(r"(?i)restored|starting cold.*")[0].lower() == "restored"
        assert stream_through_openai(server, f"127.0.0.1:{server.port}") == expected

    port = engines.free_port()  # one of the kernel's choosing could be among vLLM's own
    words = "serve", "ready", f"--listen={port}", f"--to={server.port}", "--idle=1s"
    command = [gpusnap.program, *words, "--store", gpusnap.store]
    with closing(Job(command, tmp_path / "serve.log", {})) as serve:
        front = serve.await_output(r"^Serving .* on (\S+),")[1]
        for _ in range(2):
            assert stream_through_openai(server, front) == expected
            wait_for(lambda: not serve.descendants(), "the copy's end")
