"""Dumps and restores."""

from functools import partial
from statistics import median

from benchmarks.compiled_restore import uses_cuda_graphs
from benchmarks.dump_restore import RESTORES
from benchmarks.figures import times
from benchmarks.figures.rows import (
    MIB,
    Row,
    beside_peer,
    compare,
    identical,
    if_sound,
    loading_limit,
    saving_limit,
    time_at,
)
from benchmarks.figures.times import reply_times
from benchmarks.processes import Json


def all_identical(part: Json) -> bool:
    return identical(part["restores"])


def restore_beside_peer(parts: Json) -> str:
    return compare(*times.restore(parts), "peer", all_identical(parts["restore"]))


def first_restore(parts: Json) -> str:
    ours, peer = (reply_times(parts[name])[0] for name in ("restore", "peer-criu"))
    return compare(ours, peer, "peer", all_identical(parts["restore"]))


def restore_limit(parts: Json, tmpfs_read: str = "tmpfs_read") -> str:
    return loading_limit(parts, parts["restore"]["restores"][0]["device_bytes"], tmpfs_read)


def restore_beside_cold(parts: Json) -> str:
    ours, cold = parts["restore"], parts["cold"]["first_reply_s"]
    return compare(median(reply_times(ours)), cold, "cold", all_identical(ours))


def restores(parts: Json) -> str:
    each_s = reply_times(parts["restore"])
    good = sum(each["identical"] for each in parts["restore"]["restores"])
    figure = f"median {median(each_s):.3f} s, worst {max(each_s):.3f}, first {each_s[0]:.3f}"
    return if_sound(good == RESTORES, f"{good} of {RESTORES}; {figure}")


def compiled(parts: Json) -> str:
    part = parts["compile"]
    figure = compare(median(reply_times(part)), part["first_start_s"], "start")
    if not uses_cuda_graphs(part["compiler"]):
        figure += ", but without CUDA graphs"
    if compiled_again := any(each["compiled_again"] for each in part["restores"]):
        figure += ", compiled again"
    return if_sound(all_identical(part) and not compiled_again, figure)


def second_dump(parts: Json) -> str:
    part = parts["redump"]
    first, added = (part[name]["growth_bytes"] for name in ("first", "second"))
    figure = f"{added / first:.2%} ({added / MIB:.0f} MiB, in {part['second']['wall_s']:.2f} s)"
    return if_sound(part["identical"], figure)


def training(parts: Json) -> str:
    part = parts["train"]
    figure = (
        f"{len(part['differing'])} differ; killed at step {part['killed_at']}, "
        f"then {part['steps']} from {part['restored_at']}"
    )
    return if_sound(not part["differing"] and 1 < part["restored_at"] <= part["killed_at"], figure)


def if_cold(reports: list[Json], figure: str) -> str:
    if any(each["read_bytes"] < 0.9 * each["store_bytes"] for each in reports):
        figure += ", but not all from a disk"
    return if_sound(identical(reports), figure)


def from_disk(parts: Json, name: str) -> str:
    """A byte that was read twice counts once, and one that came from a cache does not count."""
    report, disk = parts["disk"]["restores"][name], parts["disk"]["direct_bytes_per_s"]
    seconds = report["first_reply_s"]
    rate = min(report["read_bytes"], report["store_bytes"]) / seconds
    figure = f"{rate / disk:.0%} of its rate ({rate / 1e9:.2f} GB/s; {seconds:.1f} s)"
    return if_cold([report], figure)


def disk_limit(parts: Json, name: str = "auto") -> str:
    part = parts["disk"]
    return time_at(part["restores"][name]["store_bytes"], part["direct_bytes_per_s"], "from disk")


def compressed_from_disk(parts: Json) -> str:
    auto, none = (parts["disk"]["restores"][name] for name in ("auto", "none"))
    figure = compare(auto["first_reply_s"], none["first_reply_s"], "none")
    return if_cold([auto, none], figure)


def other_io(parts: Json, name: str) -> str:
    report, auto = (parts["disk"]["restores"][each] for each in (name, "auto"))
    if "failure" in report:
        return "failed: " + " ".join(report["failure"].split())[:60]
    figure = f"{report['first_reply_s']:.2f} s (auto {auto['first_reply_s']:.2f} s)"
    return if_sound(report["identical"], figure)


ROWS = [
    Row("Restore to first reply", restore_beside_peer, restore_limit),
    Row(
        "The same, the first time",
        first_restore,
        partial(restore_limit, tmpfs_read="tmpfs_first_read"),
    ),
    Row("Restore, against a cold start", restore_beside_cold),
    Row("Restores in a row", restores),
    Row("Restore of a compiled model", compiled),
    Row(
        "First dump",
        beside_peer(times.first_dump),
        lambda parts: saving_limit(parts, parts["dump"]["device_bytes"]),
    ),
    Row("Added by a second dump", second_dump),
    Row("Training, killed and restored", training),
    Row("Restore from disk", partial(from_disk, name="auto"), disk_limit),
    Row(
        "The same, uncompressed",
        partial(from_disk, name="none"),
        partial(disk_limit, name="none"),
    ),
    Row("The one against the other", compressed_from_disk, disk_limit),
    Row("From disk with --io cached", partial(other_io, name="cached"), disk_limit),
    Row("From disk with --io cufile", partial(other_io, name="cufile"), disk_limit),
]
