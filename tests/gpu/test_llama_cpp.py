"""llama.cpp's server at its defaults, but for an option that lets the test empty its cache."""

import json
import shutil

import pytest

from benchmarks.engines import PROMPTS, START_TIMEOUT_S, Engine
from benchmarks.processes import wait_for

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.criu,
    pytest.mark.timeout(START_TIMEOUT_S),
    pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not installed"),
]


class LlamaServer(Engine):
    """Its slots share one cache, and rounding depends on where in it a prompt lies."""

    def completion(self, prompt, tokens):
        # It serves four streams at a time, and the last of them must begin soon.
        return super().completion(prompt, min(tokens, 32))

    def complete(self, prompt, **options):
        return json.loads(self.ask("/v1/completions", self.completion(prompt, 8) | options))

    def slots(self):
        return json.loads(self.ask("/slots"))

    def warm_up(self):
        """The driver may have to compile the kernels of each size of batch, for seconds."""
        self.await_health()
        for size in *range(1, 18), 33:
            self.complete([100] * size, cache_prompt=False)

    def answers(self, cached=True):
        answers = []
        for slot, prompt in enumerate(PROMPTS):
            reply = self.complete(prompt, logprobs=5, id_slot=slot, cache_prompt=cached)
            assert bool(reply["timings"]["cache_n"]) == cached
            answers.append(reply["choices"][0]["logprobs"])
        assert answers[0] != answers[1]
        return answers

    def fresh_answers(self):
        wait_for(lambda: not any(slot["is_processing"] for slot in self.slots()), "idle slots")
        for slot in self.slots():
            self.ask(f"/slots/{slot['id']}?action=erase", {})
        return self.answers(cached=False)


@pytest.fixture
def model(tmp_path):
    from benchmarks.gguf_model import write_gguf

    write_gguf(tmp_path / "model.gguf")
    return tmp_path / "model.gguf"


@pytest.fixture
def server(gpusnap, model, tmp_path):
    command = ["llama-server", "--model", model, "--slot-save-path", tmp_path]
    through = [gpusnap.program, "run", "--store", gpusnap.store]
    server = LlamaServer([*through, *command], tmp_path / "llama-server.log", {})
    yield server
    print(server.describe())
    server.close()


# One test, so that the kernels are compiled once.
def test_llama_server_and_each_copy_answer_as_the_original(gpusnap, model, server):
    server.warm_up()
    fresh, cached = server.fresh_answers(), server.answers()

    def check(pid, keeps_prompts=True):
        before = gpusnap.snapctl("status", pid)
        assert before["device_bytes"] > model.stat().st_size
        if keeps_prompts:
            assert server.answers() == cached
        assert server.fresh_answers() == fresh
        assert gpusnap.snapctl("status", pid)["launches"] > before["launches"]

    check(server.pid)
    for _ in range(2):
        gpusnap.suspend(server.pid)
        assert gpusnap.snapctl("status", server.pid)["state"] == "suspended"
        gpusnap.resume(server.pid)
        check(server.pid)

    with server.traffic():
        gpusnap.snapctl("dump", server.pid, "--tag", "streaming", "--leave-running")
    check(server.pid, keeps_prompts=False)

    gpusnap.dump(server, "--tag", "idle")
    for state in "idle", "streaming":
        with gpusnap.restored(state) as copy:
            check(copy["pid"], keeps_prompts=state == "idle")
