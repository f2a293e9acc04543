"""vLLM, beside its own sleep mode and the peer. W is the time of its own wake, to a token."""

from collections.abc import Callable
from statistics import median, quantiles

from benchmarks.engines import AWAKE
from benchmarks.figures.rows import MIB, Row, compare, identical, if_sound, with_noise
from benchmarks.figures.times import reply_times
from benchmarks.processes import Json

FIRST, LATER, ALL = slice(1), slice(1, None), slice(None)


def copies(part: Json, states: list[str]) -> str:
    figure = ", ".join(f"{state} {median(reply_times(part[state])):.2f} s" for state in states)
    return if_sound(all(identical(part[state]["restores"]) for state in states), figure)


def peer(parts: Json) -> str:
    part = parts["vllm-peer"]
    return if_sound(identical(part["restores"]), f"{reply_times(part)[0]:.1f} s")


def start(part: str) -> Callable[[Json], str]:
    return lambda parts: f"{parts[part]['start_s']:.0f} s"


def in_wakes(what: str, find: Callable[[Json], list[Json]], which: slice) -> Row:
    def figure(parts: Json) -> str:
        samples = find(parts["vllm"])
        ours, wake = (
            median(each["first_reply_s"] for each in series)
            for series in (samples[which], parts["vllm-peer"]["sleep"])
        )
        return if_sound(identical(samples), f"{ours / wake:.2f} W ({ours:.3f} s; W {wake:.3f} s)")

    return Row(what, figure)


def restore_beside_peer(parts: Json) -> str:
    ours = parts["vllm"]["first"]
    peers = reply_times(parts["vllm-peer"])[0]
    return compare(median(reply_times(ours)), peers, "peer", identical(ours["restores"]))


def through_agent(parts: Json) -> str:
    user, root = (parts["vllm-agent"][name] for name in ("user", "root"))
    user_s, root_s = median(reply_times(user)), median(reply_times(root))
    figure = f"{user_s / root_s:.2f}x ({user_s:.3f} s; root {root_s:.3f} s)"
    return if_sound(identical(user["restores"] + root["restores"]), figure)


def dump_beside_peer(parts: Json) -> str:
    ours, peers = parts["vllm"]["first"]["dump"], parts["vllm-peer"]["dump"]
    return compare(ours["wall_s"], peers["wall_s"], "peer")


def on_cpus(count: int) -> Row:
    def figure(parts: Json) -> str:
        copy = parts["vllm"]["first"][f"{count} CPUs"]
        ours, read = copy["first_reply_s"], copy["read_s"]
        return if_sound(copy["identical"], f"{ours:.2f} s; read {read:.2f} s")

    return Row(f"Restore of vLLM on {count} CPUs", figure)


def slowest_request(parts: Json) -> str:
    pairs = zip(parts["vllm"]["request_s"], parts["vllm-peer"]["request_s"], strict=True)
    added = max(ours - plain for ours, plain in pairs)
    return f"{added * 1000:.0f} ms more"


def stall(parts: Json) -> str:
    snapshots = parts["vllm"]["snapshots"]
    ours = median(each["stall_s"] for each in snapshots)
    read = snapshots[0]["device_bytes"] / parts["limits"]["device_read"]
    return f"{ours / read:.2f}x a read ({ours * 1000:.0f} ms)"


def swap(parts: Json) -> str:
    """The first two swaps are left out, since they meet a server that has yet to be evicted."""
    swaps, sleeps = parts["vllm-pool"]["swaps"], parts["vllm-peer"]["sleep"][LATER]
    ours = median(each["first_reply_s"] for each in swaps[2:])
    own = median(each["suspend"]["wall_s"] + each["first_reply_s"] for each in sleeps)
    return compare(ours, own, "its sleep and wake", identical(swaps))


def waking_request(parts: Json) -> str:
    part = parts["vllm-models"]
    times = [each["reply_s"] for each in part["requests"] if each["state"] != "running"]
    ours = quantiles(times, n=100, method="inclusive")[-1]
    wake = median(each["first_reply_s"] for each in parts["vllm-peer"]["sleep"])
    figure = f"{ours / wake:.2f} W ({ours:.3f} s; the median of {len(times)} {median(times):.3f} s)"
    return if_sound(identical(part["requests"] + part["at_once"]), figure)


def idle_models(parts: Json) -> str:
    held, left = parts["vllm-models"]["suspended"]["gpu_bytes"], parts["vllm-models"]["ended"]
    return f"{held / MIB:.0f} MiB; {left['processes']}"


def replicas(parts: Json) -> str:
    copies = parts["vllm-replicas"]["copies"]
    return if_sound(identical(copies), f"{len(copies)} copies")


ROWS = [
    Row("Copies of vLLM, to a token", lambda p: copies(p["vllm"], AWAKE)),
    Row("One that was asleep", lambda p: copies(p["vllm-asleep"], ["asleep"])),
    Row("The peer's, which was asleep", peer),
    Row("A start of vLLM, to a token", start("vllm-peer")),
    Row("The same, with its caches filled", start("vllm-asleep")),
    in_wakes("Restore of vLLM", lambda part: part["first"]["restores"], LATER),
    in_wakes("The same, the first time", lambda part: part["first"]["restores"], FIRST),
    Row("The same, against the peer", restore_beside_peer),
    Row("The same through the agent, against root's", through_agent),
    on_cpus(4),
    on_cpus(2),
    Row("First dump of vLLM", dump_beside_peer),
    in_wakes("Resume of vLLM", lambda part: part["replay"], LATER),
    in_wakes("The same, the first time", lambda part: part["replay"], FIRST),
    in_wakes("The same, with its context kept", lambda part: part["memory"], ALL),
    Row("The first 200 requests after it, at worst", slowest_request),
    Row("A snapshot's stall of vLLM", stall),
    Row("Swapping two of them in a pool", swap),
    Row("vLLM's loss of throughput", lambda p: with_noise(p["vllm-throughput"]["fresh"])),
    Row("The same, after a resume", lambda p: with_noise(p["vllm-throughput"]["resumed"])),
    Row("One of 8 behind LiteLLM that must wake, 99th percentile", waking_request),
    Row("Their GPU memory when idle; later, their processes", idle_models),
    Row("Two replicas on one card", replicas),
]
