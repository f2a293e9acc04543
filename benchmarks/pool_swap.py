"""Six servers take turns on a GPU that holds four, and then all fall asleep."""

import random
import time
from pathlib import Path

from benchmarks.bench import Bench, say_json
from benchmarks.cycles import prompt, warm_up
from benchmarks.processes import START_TIMEOUT_S, Json, Server, wait_for
from benchmarks.suspend_resume import used_device_bytes

SERVERS = 6
REQUESTS = 200
PROMPTS = 20
TOKENS = 4
IDLE_S = 8  # so long that few of the requests find a server that left unasked
WATCH_S = 4


def cpu_seconds(server: Server) -> Json:
    """Of the library's threads, and of the program's and the driver's."""
    seconds = {"library": 0.0, "others": 0.0}
    for thread in Path(f"/proc/{server.pid}/task").iterdir():
        owner = "library" if (thread / "comm").read_text().startswith("gpusnap") else "others"
        seconds[owner] += int((thread / "schedstat").read_text().split()[0]) / 1e9
    return seconds


def start_members(bench: Bench, numbers: range) -> list[Server]:
    settings = {"GPUSNAP_POOL": "benchmark", "GPUSNAP_IDLE": str(IDLE_S), "GPUSNAP_LOG": "debug"}
    environment = bench.gpusnap("pool").environment() | settings
    return [bench.start_server(f"member{n}", environment, "--shape", bench.shape) for n in numbers]


def ask_at_random(servers: list[Server], expected: list[str]) -> list[Json]:
    source, requests = random.Random(0), []
    for _ in range(REQUESTS):
        member, number = source.randrange(len(servers)), source.randrange(PROMPTS)
        wakes = servers[member].output().count("woken by")
        start = time.perf_counter()
        reply = servers[member].generate(prompt(number), TOKENS)
        requests.append(
            {
                "member": member,
                "wall_s": time.perf_counter() - start,
                "woke": servers[member].output().count("woken by") > wakes,
                "identical": reply["digest"] == expected[number],
            }
        )
    return requests


def watch_sleepers(bench: Bench, servers: list[Server]) -> Json:
    def are_asleep() -> bool:
        time.sleep(0.2)
        states = (bench.gpusnap("pool").snapctl("status", each.pid)["state"] for each in servers)
        return all(state == "suspended" for state in states)

    wait_for(are_asleep, "the pool to fall asleep", START_TIMEOUT_S)
    asleep = used_device_bytes()
    before = [cpu_seconds(server) for server in servers]
    time.sleep(WATCH_S)
    after = [cpu_seconds(server) for server in servers]
    shares = {
        owner: max(late[owner] - early[owner] for early, late in zip(before, after, strict=True))
        / WATCH_S
        for owner in before[0]
    }
    for server in servers:
        server.close()
    return {"device_bytes": (asleep - used_device_bytes()) / len(servers), "cpu_shares": shares}


def measure(bench: Bench, result: Json) -> None:
    """The plain server cannot make room, so half of the members start once it has its memory."""
    plain = bench.start_server("plain", {}, "--shape", bench.shape)
    servers = start_members(bench, range(SERVERS // 2))
    warm_up(plain)
    servers += start_members(bench, range(SERVERS // 2, SERVERS))
    expected = [plain.generate(prompt(number), TOKENS)["digest"] for number in range(PROMPTS)]
    plain.close()
    warm_up(*servers)

    statuses = [bench.gpusnap("pool").snapctl("status", server.pid) for server in servers]
    result["device_bytes"] = sum(status["device_bytes"] for status in statuses)
    say_json("the members' bytes", result["device_bytes"])
    result["requests"] = ask_at_random(servers, expected)
    say_json("the slowest", sorted(each["wall_s"] for each in result["requests"])[-10:])
    result["logs"] = [server.output()[-20000:] for server in servers]  # with each wake's phases
    result["restarts"] = sum(server.output().count("starts over") for server in servers)
    say_json("resumes that started over", result["restarts"])
    result["idle"] = watch_sleepers(bench, servers)
    say_json("idle", result["idle"])
