"""The files in deploy/gateway, as they are written, in a network namespace of their own."""

import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys

import pytest

from e2e import tree
from e2e.holding import PYTHON
from e2e.program import PATIENCE_S
from e2e.serve.test_models import ROOM_FOR_ONE
from e2e.serve.test_serve import start_serve

pytestmark = [pytest.mark.criu, pytest.mark.simulated, pytest.mark.gateway]

FILES = tree.SOURCE / "deploy/gateway"
LITELLM = tree.SOURCE / ".tools/litellm"
OFFLINE = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
KEY = f"sk-{secrets.token_hex(32)}"
MODELS = {"chat": "Qwen/Qwen2.5-7B-Instruct", "code": "Qwen/Qwen2.5-Coder-7B-Instruct"}


def command_in(file):
    return shlex.split((FILES / file).read_text().splitlines()[0].removeprefix("#"))


@pytest.mark.skipif(not LITELLM.exists(), reason="needs the LiteLLM that tools/check installs")
def test_two_models_take_turns_behind_litellm(rig):
    path = f"{rig.folder}:{LITELLM / 'bin'}:{os.environ['PATH']}"
    server = shlex.join(
        [sys.executable, "-BS", str(tree.SOURCE / "tests/programs/openai_server.py")]
    )
    (rig.folder / "vllm").write_text(f'#!/bin/sh\nexec {server} "$@"\n')
    (rig.folder / "vllm").chmod(0o755)
    shutil.copytree(FILES, rig.folder, dirs_exist_ok=True)
    gpu = {"SIMCUDA_MEMORY": ROOM_FOR_ONE, "SIMCUDA_DEVICE_FILE": rig.folder / "device"}
    words = command_in("models.yaml")[3:]
    serve, _ = start_serve(rig, *words, through=OFFLINE, PATH=path, **PYTHON, **gpu)
    inside = ["nsenter", f"--net=/proc/{serve.pid}/ns/net"]
    words = f"LITELLM_MASTER_KEY={KEY}", *command_in("litellm.yaml")
    front = rig.spawn(
        "/usr/bin/env", *words, through=inside, preload=(), PATH=path, PYTHONPATH=LITELLM
    )

    def curl(path, *options):
        command = [*inside, "curl", "--silent", "--fail", f"http://127.0.0.1:4000{path}", *options]
        command += ["--oauth2-bearer", KEY]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=3 * PATIENCE_S
        ).stdout

    def complete(name, stream):
        request = {"model": name, "messages": [{"role": "user", "content": "?"}], "stream": stream}
        reply = curl("/v1/chat/completions", "--json", json.dumps(request))
        assert reply, front.errors.so_far() + serve.errors.so_far()
        choice = json.loads(reply.removeprefix("data: ").split("\n\n")[0])["choices"][0]
        return choice["delta" if stream else "message"]["content"]

    assert "code" in curl(
        "/v1/models", "--retry-connrefused", "--retry-delay", "1", "--retry", "99"
    )
    for turn, stream in enumerate([False, True, False], 1):
        for name, model in MODELS.items():
            assert complete(name, stream) == f"{model} {turn}"
    assert "unexpected" not in serve.errors.so_far()
