"""vLLM under `snapctl serve`: many models behind LiteLLM, and two replicas on one card."""

import copy
import json
import random
import secrets
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import engines, vllm_restore
from benchmarks.bench import Bench, say_json
from benchmarks.engines import PROMPTS, Engine
from benchmarks.gpusnap import Gpusnap
from benchmarks.processes import START_TIMEOUT_S, Job, Json, tree_of, wait_for
from benchmarks.serve_latency import ask
from benchmarks.suspend_resume import used_device_bytes

MODELS = [f"model-{number}" for number in range(8)]
REQUESTS = 120
SHORT_IDLE = "10s"


@dataclass(frozen=True)
class Serve:
    job: Job
    file: Path
    health: str
    ports: dict[str, int]

    def models(self) -> Json:
        models: Json = ask(self.health, "/")["models"]
        return models

    def states(self) -> set[str]:
        return {model["state"] for model in self.models().values()}

    def change(self, **keys: object) -> None:
        self.file.write_text(json.dumps(json.loads(self.file.read_text()) | keys))
        self.job.process.send_signal(signal.SIGHUP)


@contextmanager
def serving(bench: Bench, gpusnap: Gpusnap, names: list[str], **keys: object) -> Iterator[Serve]:
    """Each model is the dump `fresh`."""
    file = bench.disk / "models.yaml"
    models = {name: {"listen": 0} for name in names}
    file.write_text(json.dumps({"dump": "fresh", "models": models, **keys}))
    command = [gpusnap.program, "serve", "--store", gpusnap.store, "--config", file, "--health=0"]
    with closing(bench.adopt(Job(command, bench.log(f"serve-{len(names)}"), {}))) as job:
        health = job.await_output(r"^Answering .* on (\S+)\n")[1]
        listens = {name: each["listen"] for name, each in ask(health, "/")["models"].items()}
        yield Serve(job, file, health, {n: int(a.rsplit(":")[-1]) for n, a in listens.items()})


def start_gateway(bench: Bench, serve: Serve, model: str) -> Engine:
    def route(name: str, port: int) -> Json:
        target = {"model": f"hosted_vllm/{model}", "api_base": f"http://127.0.0.1:{port}/v1"}
        return {"model_name": name, "litellm_params": target}

    file, key = bench.disk / "litellm.yaml", f"sk-{secrets.token_hex(32)}"
    routes = [route(*each) for each in serve.ports.items()]
    settings = {
        "general_settings": {"disable_model_info_refresh": True},  # it would wake every model
        "router_settings": {"num_retries": 0},  # so that a failure shows
    }
    file.write_text(json.dumps({"model_list": routes, **settings}))
    command = "litellm", "--config", file, "--host=127.0.0.1", "--telemetry=False"
    environment = {"LITELLM_MASTER_KEY": key, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    gateway = bench.adopt(Engine(command, bench.log("litellm"), environment))
    gateway.headers["Authorization"] = f"Bearer {key}"
    gateway.await_health("/health/liveliness")  # its /health would wake every model
    return gateway


def client_of(server: Engine, **changes: object) -> Engine:
    client = copy.copy(server)
    vars(client).update(changes)
    return client


def dump_fresh(bench: Bench, gpusnap: Gpusnap, name: str, *more: str) -> tuple[Engine, list[Json]]:
    """As serve would dump it. Gives the server, which has ended, and its answers."""
    through = gpusnap.program, "run", "--store", gpusnap.store
    with closing(vllm_restore.start(bench, name, through, False, *more)) as server:
        engines.dump_when_ready(gpusnap, server)
        return server, server.answers()


def send_requests(serve: Serve, gateway: Engine, expected: Json, result: Json) -> None:
    def request(name: str) -> Json:
        sample = {"state": serve.models()[name]["state"]}
        start = time.perf_counter()
        logprobs = client_of(gateway, model=name).logprobs(PROMPTS[0], len(expected["tokens"]))
        return sample | {"reply_s": time.perf_counter() - start, "identical": logprobs == expected}

    samples = result["requests"] = []
    for name in random.Random(0).choices(MODELS, k=REQUESTS):
        samples.append(request(name))
        say_json(name, samples[-1])
    with ThreadPoolExecutor(len(MODELS)) as clients:
        result["at_once"] = list(clients.map(request, MODELS))
    say_json("all at once", result["at_once"])


def fall_idle(serve: Serve, before: int, result: Json) -> None:
    def note(moment: str) -> None:
        processes = len(tree_of(serve.job.pid)) - 1
        result[moment] = {"gpu_bytes": used_device_bytes() - before, "processes": processes}
        say_json(moment, result[moment])

    serve.change(idle=SHORT_IDLE)
    wait_for(lambda: serve.states() <= {"suspended", "down"}, "all to be suspended")
    note("suspended")
    wait_for(lambda: serve.states() == {"down"}, "all to be ended")
    note("ended")


def behind_gateway(
    bench: Bench, gpusnap: Gpusnap, model: str, expected: Json, result: Json
) -> None:
    before = used_device_bytes()
    with serving(bench, gpusnap, MODELS) as serve:
        with closing(start_gateway(bench, serve, model)) as gateway:
            send_requests(serve, gateway, expected, result)
        fall_idle(serve, before, result)
        result["failures"] = sum(each["failures"] for each in serve.models().values())


def many(bench: Bench, result: Json) -> None:
    with bench.empty_store() as gpusnap:
        server, expected = dump_fresh(bench, gpusnap, "many")
        behind_gateway(bench, gpusnap, server.model, expected[0], result)


def public_port(pid: int) -> int:
    sockets = psutil.Process(pid).net_connections()
    (port,) = {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}
    return port


def replicas(bench: Bench, result: Json) -> None:
    """A batch is rounded otherwise than one request, so each copy is then asked by itself."""
    with bench.empty_store() as gpusnap:
        server, expected = dump_fresh(bench, gpusnap, "replicas", "--gpu-memory-utilization=0.4")
        with serving(bench, gpusnap, ["chat"], replicas=2, concurrency=8) as serve:

            def busy_copies() -> list[int] | None:
                pids = [
                    each["pid"] for each in serve.models()["chat"]["copies"] if each["requests"]
                ]
                return pids if len(pids) > 1 else None

            with client_of(server, port=serve.ports["chat"]).traffic():
                pids = wait_for(busy_copies, "two copies to have requests", START_TIMEOUT_S)
            copies = [client_of(server, port=public_port(pid)) for pid in pids]
            with ThreadPoolExecutor(len(copies)) as clients:
                answers = clients.map(Engine.answers, copies)
            result["copies"] = [{"identical": each == expected} for each in answers]
    say_json("replicas", result)
