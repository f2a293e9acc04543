"""`snapctl metrics`."""

import http.client
import json
import re
import signal
from contextlib import closing

from e2e.holding import start_holder
from e2e.program import PATIENCE_S
from e2e.rig import DONE, FAILED, REFUSED, USAGE

SAMPLE = re.compile(r'gpusnap_(\w+(?:\{(?:\w+="(?:[^"\\]|\\["\\n])*",?)+\})?) (\S+)')


def samples(text):
    """From each series, without "gpusnap_", to its value."""
    lines = [line for line in text.splitlines() if not re.match("# (HELP|TYPE) ", line)]
    matches = [SAMPLE.fullmatch(line) for line in lines]
    assert all(matches), text
    found = {match[1]: float(match[2]) for match in matches}
    assert len(found) == len(lines), "a series is there twice"
    return found


def fetch(address, path):
    with closing(http.client.HTTPConnection(address, timeout=PATIENCE_S)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_it_covers_processes_and_the_store_despite_a_stopped_process(rig):
    program, stopped = rig.start("buffers"), rig.start("buffers")
    rig.snapshot(program, "--tag", 'a"} 1\\')
    stopped.signal(signal.SIGSTOP)
    found = samples(rig.text("metrics", "--timeout=0.2"))
    assert found[f'process_state{{pid="{stopped.pid}",state="unknown"}}'] == 1
    assert f'process_device_bytes{{pid="{stopped.pid}"}}' not in found
    assert found[f'process_state{{pid="{program.pid}",state="running"}}'] == 1
    assert found[f'process_state{{pid="{program.pid}",state="suspended"}}'] == 0
    status = rig.json("status", program.pid)
    assert found[f'process_device_bytes{{pid="{program.pid}"}}'] == status["device_bytes"]

    store = f'store="{rig.store}"'
    assert found[f'store_snapshots{{{store},kind="gpu"}}'] == 1
    assert found[f'store_snapshots{{{store},kind="process"}}'] == 0
    assert found[f'store_newest_timestamp_seconds{{{store},kind="gpu",tag="a\\"}} 1\\\\"}}'] > 0
    sizes = [path.stat().st_size for path in rig.store.glob("*/*")]
    assert found[f"store_bytes{{{store}}}"] == sum(sizes)
    rig.assert_unharmed(program)


def test_it_names_a_program_by_its_file_and_not_by_its_arguments_or_title(rig):
    titled = ["bash", "-c", 'exec -a "hush-title" "$0" "$@"']
    program = rig.start("buffers", through=titled, MY_KEY="hush-variable")
    holder = start_holder(rig, "start()", "'hush-argument'")
    rig.snapshot(holder)
    text = rig.text("metrics")
    assert samples(text)[f'process_info{{pid="{program.pid}",command="buffers"}}'] == 1
    assert f'process_info{{pid="{holder.pid}",command="python' in text
    assert "hush" not in text + rig.text("metrics", "--json")


def test_it_waits_for_a_store_that_is_not_there_yet(rig):
    exporter = rig.spawn_snapctl("metrics", "--listen=0", "--store=later")
    address = re.search(r"http://(\S+)/metrics", exporter.read_line())[1]
    assert samples(fetch(address, "/metrics")[1])['scrape_success{part="store"}'] == 0
    rig.snapshot(rig.start("buffers"), "--store=later")
    assert samples(fetch(address, "/metrics")[1])['scrape_success{part="store"}'] == 1


def test_it_answers_scrapes_despite_a_bad_store(rig):
    program = rig.start("buffers")
    rig.suspend(program, "--store", rig.folder / "other")
    (rig.folder / "file").touch()
    exporter = rig.spawn_snapctl("metrics", "--listen=0", "--store=file")
    address = re.search(r"http://(127\.0\.0\.1:\d+)/metrics", exporter.read_line())[1]
    found = samples(fetch(address, "/metrics?x=1")[1])
    assert found[f'process_state{{pid="{program.pid}",state="suspended"}}'] == 1
    assert (found['scrape_success{part="processes"}'], found['scrape_success{part="store"}']) == (
        1,
        0,
    )
    assert rig.state(program) == "suspended"
    assert json.loads(fetch(address, "/")[1]) == {"metrics": "/metrics"}

    assert "in use" in rig.error(REFUSED, "metrics", "--listen", address)
    assert "'70000' is not an address" in rig.error(USAGE, "metrics", "--listen=70000")
    exporter.signal(signal.SIGTERM)
    assert exporter.wait() == DONE


def test_it_counts_sleeps_wakes_and_failures(rig):
    program = rig.start("buffers", GPUSNAP_IDLE="20ms")
    rig.await_state(program, "suspended")
    (rig.folder / "file").touch()
    rig.error(FAILED, "snapshot", program.pid, "--store", "file/store")
    rig.await_state(program, "suspended")
    found = samples(rig.text("metrics"))
    pid = f'pid="{program.pid}"'
    wakes = found[f"process_wake_seconds_count{{{pid}}}"]
    assert wakes >= 1 and found[f"process_wake_seconds_sum{{{pid}}}"] > 0
    assert found[f'process_wake_seconds_bucket{{{pid},le="+Inf"}}'] == wakes
    assert found[f"process_idle_sleeps_total{{{pid}}}"] == wakes + 1
    assert found[f"process_evictions_total{{{pid}}}"] == 0
    assert found[f'process_operations_total{{{pid},operation="resume"}}'] == wakes
    assert found[f'process_operation_failures_total{{{pid},operation="snapshot"}}'] == 1
    assert found[f'process_operation_failures_total{{{pid},operation="suspend"}}'] == 0
    assert found[f"process_stored_bytes_total{{{pid}}}"] > 0
