"""Dumps and restores."""

from functools import partial
from statistics import median

from benchmarks import times
from benchmarks.compiled_restore import uses_cuda_graphs
from benchmarks.dump_restore import RESTORES
from benchmarks.processes import Json
from benchmarks.targets.rows import (
    MIB,
    Finding,
    Row,
    beside_peer,
    compare,
    identical,
    if_sound,
    loading_limit,
    saving_limit,
    time_at,
)
from benchmarks.times import reply_times


def all_identical(part: Json) -> bool:
    return identical(part["restores"])


def restore_beside_peer(parts: Json) -> Finding:
    return compare(*times.restore(parts), "peer", 10, all_identical(parts["restore"]))


def first_restore(parts: Json) -> Finding:
    ours, peer = (reply_times(parts[name])[0] for name in ("restore", "peer-criu"))
    return compare(ours, peer, "peer", 10, all_identical(parts["restore"]))


def restore_beside_aim(parts: Json) -> Finding:
    each_s = reply_times(parts["restore"])
    under = sum(seconds < 1 for seconds in each_s)
    figure = f"median {median(each_s):.3f} s; {under} of {len(each_s)} under 1 s"
    return if_sound(all_identical(parts["restore"]), figure)


def restore_limit(parts: Json, tmpfs_read: str = "tmpfs_read") -> str:
    return loading_limit(parts, parts["restore"]["restores"][0]["device_bytes"], tmpfs_read)


def restore_beside_cold(parts: Json) -> Finding:
    ours, cold = parts["restore"], parts["cold"]["first_reply_s"]
    return compare(median(reply_times(ours)), cold, "cold", 7, all_identical(ours))


def restores(parts: Json) -> Finding:
    each_s = reply_times(parts["restore"])
    good = sum(each["identical"] for each in parts["restore"]["restores"])
    figure = f"median {median(each_s):.3f} s, worst {max(each_s):.3f}, first {each_s[0]:.3f}"
    return f"{good} of {RESTORES}; {figure}", good == RESTORES


def compiled(parts: Json) -> Finding:
    part = parts["compile"]
    sound = all_identical(part)
    figure, met = compare(median(reply_times(part)), part["first_start_s"], "start", 15, sound)
    if any(each["compiled_again"] for each in part["restores"]):
        return f"{figure}, but COMPILED AGAIN", False
    if not uses_cuda_graphs(part["compiler"]):
        return f"{figure}, but without CUDA graphs", None
    return figure, met and "error" not in part


def second_dump(parts: Json) -> Finding:
    part = parts["redump"]
    first, added = (part[name]["growth_bytes"] for name in ("first", "second"))
    figure = f"{added / first:.2%} ({added / MIB:.0f} MiB, in {part['second']['wall_s']:.2f} s)"
    if not part["identical"]:
        return f"{figure}, but WRONG", False
    return figure, added / first <= 0.05


def training(parts: Json) -> Finding:
    part = parts["train"]
    figure = (
        f"{len(part['differing'])} differ; killed at step {part['killed_at']}, "
        f"then {part['steps']} from {part['restored_at']}"
    )
    return figure, not part["differing"] and 1 < part["restored_at"] <= part["killed_at"]


def if_cold(reports: list[Json], figure: str, met: bool | None) -> Finding:
    if any(each["read_bytes"] < 0.9 * each["store_bytes"] for each in reports):
        figure, met = f"{figure}, but not all from a disk", None
    return if_sound(identical(reports), figure, met)


def from_disk(parts: Json, name: str) -> Finding:
    """A byte that was read twice counts once, and one that came from a cache does not count."""
    report, disk = parts["disk"]["restores"][name], parts["disk"]["direct_bytes_per_s"]
    seconds = report["first_reply_s"]
    rate = min(report["read_bytes"], report["store_bytes"]) / seconds
    figure = f"{rate / disk:.0%} ({rate / 1e9:.2f} GB/s; {seconds:.1f} s)"
    return if_cold([report], figure, rate >= 0.85 * disk)


def disk_limit(parts: Json, name: str = "auto") -> str:
    part = parts["disk"]
    return time_at(part["restores"][name]["store_bytes"], part["direct_bytes_per_s"], "from disk")


def compressed_from_disk(parts: Json) -> Finding:
    auto, none = (parts["disk"]["restores"][name] for name in ("auto", "none"))
    figure, met = compare(auto["first_reply_s"], none["first_reply_s"], "none", 1.25)
    return if_cold([auto, none], figure, met)


def other_io(parts: Json, name: str) -> Finding:
    report, auto = (parts["disk"]["restores"][each] for each in (name, "auto"))
    if "failure" in report:
        return "failed: " + " ".join(report["failure"].split())[:60], True
    figure = f"{report['first_reply_s']:.2f} s (auto {auto['first_reply_s']:.2f} s)"
    return if_sound(report["identical"], figure)


ROWS = [
    Row("Restore to first reply", ">= 10x the peer", restore_beside_peer, restore_limit),
    Row(
        "The same, the first time",
        ">= 10x the peer",
        first_restore,
        partial(restore_limit, tmpfs_read="tmpfs_first_read"),
    ),
    Row("The aim of under 1 s", None, restore_beside_aim),
    Row("Restore to first reply", ">= 7x a cold start", restore_beside_cold),
    Row("Restores in a row", "none fails", restores),
    Row("Restore of a compiled model", ">= 15x its start", compiled),
    Row(
        "First dump",
        ">= 4x the peer",
        beside_peer(times.first_dump, 4),
        lambda parts: saving_limit(parts, parts["dump"]["device_bytes"]),
    ),
    Row("Added by a second dump", "<= 5%", second_dump),
    Row("Training, killed and restored", "the same losses", training),
    Row("Restore from disk", ">= 85% of its rate", partial(from_disk, name="auto"), disk_limit),
    Row(
        "The same, uncompressed",
        ">= 85% of its rate",
        partial(from_disk, name="none"),
        partial(disk_limit, name="none"),
    ),
    Row("The one against the other", ">= 1.25x", compressed_from_disk, disk_limit),
    Row("From disk with --io cached", None, partial(other_io, name="cached"), disk_limit),
    Row("From disk with --io cufile", None, partial(other_io, name="cufile"), disk_limit),
]
