"""vLLM, beside its own sleep mode and the peer. W is the time of its own wake, to a token."""

from collections.abc import Callable
from statistics import median, quantiles

from benchmarks.engines import AWAKE
from benchmarks.processes import Json
from benchmarks.targets.rows import MIB, Finding, Row, at_most, compare, identical, if_sound
from benchmarks.times import reply_times

FIRST, LATER, ALL = slice(1), slice(1, None), slice(None)


def copies(part: Json, states: list[str]) -> Finding:
    figure = ", ".join(f"{state} {median(reply_times(part[state])):.2f} s" for state in states)
    return if_sound(all(identical(part[state]["restores"]) for state in states), figure)


def peer(parts: Json) -> Finding:
    part = parts["vllm-peer"]
    return if_sound(identical(part["restores"]), f"{reply_times(part)[0]:.1f} s")


def start(part: str) -> Callable[[Json], Finding]:
    return lambda parts: (f"{parts[part]['start_s']:.0f} s", True)


def in_wakes(what: str, most: float, find: Callable[[Json], list[Json]], which: slice) -> Row:
    def judge(parts: Json) -> Finding:
        samples = find(parts["vllm"])
        ours, wake = (
            median(each["first_reply_s"] for each in series)
            for series in (samples[which], parts["vllm-peer"]["sleep"])
        )
        figure = f"{ours / wake:.2f} W ({ours:.3f} s; W {wake:.3f} s)"
        return if_sound(identical(samples), figure, ours <= most * wake)

    return Row(what, f"<= {most} W", judge)


def restore_beside_peer(parts: Json) -> Finding:
    ours = parts["vllm"]["first"]
    peers = reply_times(parts["vllm-peer"])[0]
    return compare(median(reply_times(ours)), peers, "peer", 15, identical(ours["restores"]))


def dump_beside_peer(parts: Json) -> Finding:
    ours, peers = parts["vllm"]["first"]["dump"], parts["vllm-peer"]["dump"]
    return compare(ours["wall_s"], peers["wall_s"], "peer", 12)


def on_cpus(count: int) -> Row:
    def judge(parts: Json) -> Finding:
        copy = parts["vllm"]["first"][f"{count} CPUs"]
        ours, read = copy["first_reply_s"], copy["read_s"]
        return if_sound(copy["identical"], f"{ours:.2f} s; read {read:.2f} s", ours <= read + 0.5)

    return Row(f"Restore of vLLM on {count} CPUs", "<= their read + 0.5 s", judge)


def slowest_request(parts: Json) -> Finding:
    pairs = zip(parts["vllm"]["request_s"], parts["vllm-peer"]["request_s"], strict=True)
    added = max(ours - plain for ours, plain in pairs)
    return f"{added * 1000:.0f} ms more", added <= 0.05


def stall(parts: Json) -> Finding:
    snapshots = parts["vllm"]["snapshots"]
    ours = median(each["stall_s"] for each in snapshots)
    read = snapshots[0]["device_bytes"] / parts["limits"]["device_read"]
    return f"{ours / read:.2f}x ({ours * 1000:.0f} ms)", ours <= 1.5 * read


def swap(parts: Json) -> Finding:
    """The first two swaps are left out, since they meet a server that has yet to be evicted."""
    swaps, sleeps = parts["vllm-pool"]["swaps"], parts["vllm-peer"]["sleep"][LATER]
    ours = median(each["first_reply_s"] for each in swaps[2:])
    own = median(each["suspend"]["wall_s"] + each["first_reply_s"] for each in sleeps)
    return compare(ours, own, "its sleep and wake", 3, identical(swaps))


def throughput(what: str, series: str) -> Row:
    def judge(parts: Json) -> Finding:
        loss, noise = (parts["vllm-throughput"][series][key] for key in ("added", "noise"))
        return f"{loss:+.2%} (noise {noise:.2%})", at_most(0.01, loss, noise)

    return Row(what, "<= 1%", judge)


def waking_request(parts: Json) -> Finding:
    part = parts["vllm-models"]
    times = [each["reply_s"] for each in part["requests"] if each["state"] != "running"]
    ours = quantiles(times, n=100, method="inclusive")[-1]
    wake = median(each["first_reply_s"] for each in parts["vllm-peer"]["sleep"])
    figure = f"{ours / wake:.2f} W ({ours:.3f} s; the median of {len(times)} {median(times):.3f} s)"
    return if_sound(identical(part["requests"] + part["at_once"]), figure, ours <= 2 * wake)


def idle_models(parts: Json) -> Finding:
    held, left = parts["vllm-models"]["suspended"]["gpu_bytes"], parts["vllm-models"]["ended"]
    return f"{held / MIB:.0f} MiB; {left['processes']}", held < MIB and not left["processes"]


def replicas(parts: Json) -> Finding:
    copies = parts["vllm-replicas"]["copies"]
    return if_sound(identical(copies), f"{len(copies)} copies")


ROWS = [
    Row("Copies of vLLM, to a token", "identical", lambda p: copies(p["vllm"], AWAKE)),
    Row("One that was asleep", "identical", lambda p: copies(p["vllm-asleep"], ["asleep"])),
    Row("The peer's, which was asleep", None, peer),
    Row("A start of vLLM, to a token", None, start("vllm-peer")),
    Row("The same, with its caches filled", None, start("vllm-asleep")),
    in_wakes("Restore of vLLM", 1.15, lambda part: part["first"]["restores"], LATER),
    in_wakes("The same, the first time", 1.15, lambda part: part["first"]["restores"], FIRST),
    Row("Restore of vLLM", ">= 15x the peer", restore_beside_peer),
    on_cpus(4),
    on_cpus(2),
    Row("First dump of vLLM", ">= 12x the peer", dump_beside_peer),
    in_wakes("Resume of vLLM", 0.6, lambda part: part["replay"], LATER),
    in_wakes("The same, the first time", 0.75, lambda part: part["replay"], FIRST),
    in_wakes("The same, with its context kept", 0.4, lambda part: part["memory"], ALL),
    Row("The first 200 requests after it", "<= 50 ms more", slowest_request),
    Row("A snapshot's stall of vLLM", "<= 1.5x a read", stall),
    Row("Swapping two of them in a pool", ">= 3x its sleep and wake", swap),
    throughput("vLLM's loss of throughput", "fresh"),
    throughput("The same, after a resume", "resumed"),
    Row("One of 8 behind LiteLLM that must wake, 99th percentile", "<= 2 W", waking_request),
    Row("Their GPU memory when idle; later, their processes", "0; 0", idle_models),
    Row("Two replicas on one card", "identical", replicas),
]
