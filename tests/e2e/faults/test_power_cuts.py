"""Wherever the power fails, each acknowledged snapshot is whole, and the store still works."""

import json
import shutil
import uuid

import pytest

from e2e import sharing, tree
from e2e.power import WATCHER, Disk, unpack
from e2e.rig import DAMAGED, DONE
from e2e.sabotage import SWEEP_MARKS
from e2e.weights import assert_holds, contents, start_with

pytestmark = SWEEP_MARKS

SIZE = 128 * 1024
STORE = "new/store"


class Scene:
    """A program whose store is on a watched disk, and its twin in the next boot."""

    def __init__(self, rig, deaf_to=None):
        self.rig, self.disk = rig, Disk(rig.folder / "disk", deaf_to)
        self.acknowledged, self.cuts = {}, 0
        boot = rig.folder / "boot"
        boot.write_text(str(uuid.uuid4()))
        self.twin = start_with(rig, preload=[WATCHER, tree.SHIM], BOOT_FILE=boot)
        self.watched = {"DISK_WATCHER": self.disk.name, "GPUSNAP_STORE": self.disk.path / STORE}
        self.program = start_with(rig, preload=[WATCHER, tree.SHIM], **self.watched)

    def grow(self):
        for program in self.program, self.twin:
            program.ask("add", "noise", SIZE)

    def run(self, *words):
        return self.rig.json(*words, LD_PRELOAD=WATCHER, **self.watched)

    def save(self, operation, *words):
        saved = self.run(operation, self.program.pid, *words)
        return {saved["id"]: contents(self.rig, self.program)}

    def survive(self, act):
        """`act` gives the snapshots that it was promised, with their contents."""
        with self.disk.cut_at_every_step() as wrecks:
            promised = act()
        for wreck, fate in wrecks.items():
            self.inspect(wreck, fate)
        self.acknowledged |= promised
        for wreck, fate in self.disk.wrecks().items():
            self.inspect(wreck, fate)

    def inspect(self, wreck, fate):
        rig, folder = self.rig, self.rig.folder / "wreck"
        print(fate, [(str(path), content and len(content)) for path, content, _ in wreck])
        self.cuts += 1
        shutil.rmtree(folder, ignore_errors=True)
        unpack(wreck, folder)
        rig.environment["GPUSNAP_STORE"] = str(folder / STORE)
        listing = rig.run_snapctl("list")
        if b"gpusnap-store is damaged; delete it" in listing.stderr and not self.acknowledged:
            (folder / STORE / "gpusnap-store").unlink()
        for snapshot, expected in self.acknowledged.items():
            assert_holds(rig, snapshot, expected)
        listing = rig.run_snapctl("list", "--json")
        assert listing.returncode in (DONE, DAMAGED)
        for listed in json.loads(listing.stdout):
            if not listed["for_suspend"]:
                rig.output("verify", listed["id"])
        # It has the same bytes, so it would share what the cut has spoilt.
        rig.output("verify", rig.snapshot(self.twin, "--store", folder / STORE)["id"])


@pytest.fixture
def scene(rig, request):
    scene = Scene(rig, getattr(request, "param", None))
    scene.grow()
    yield scene
    scene.disk.close()
    print(f"swept {scene.cuts} cuts")


def test_the_first_snapshot_and_a_later_one(scene):
    for _ in range(2):
        scene.survive(lambda: scene.save("snapshot"))
        scene.grow()


def test_suspends_and_a_snapshot_that_relies_on_their_packs(scene):
    def cycle():
        for operation in "suspend", "resume":
            scene.run(operation, scene.program.pid)
        return {}

    for _ in range(2):
        scene.survive(cycle)
        scene.grow()
        scene.survive(lambda: scene.save("snapshot"))
        scene.grow()


def test_a_prune(scene):
    def prune():
        assert scene.run("prune", "--keep-last=1")["freed_bytes"] > SIZE
        return {}

    scene.save("snapshot")
    scene.program.ask("add", "bf16", 8 * SIZE)
    scene.save("snapshot")
    scene.program.ask("drop")
    scene.acknowledged = scene.save("snapshot")
    scene.survive(prune)


@pytest.mark.criu
def test_a_dump(scene):
    scene.survive(lambda: scene.save("dump", "--leave-running"))


@pytest.mark.rclone
def test_a_pull(rig, scene):
    def pull():
        scene.run("pull", rig.folder / "remote")
        return {snapshot: contents(rig, scene.twin)}

    sharing.isolate(rig)
    rig.environment |= sharing.imitating(rig)
    snapshot = rig.snapshot(scene.twin)["id"]
    rig.output("push", snapshot, "remote")
    scene.survive(pull)


@pytest.mark.parametrize(
    "scene", ["*.pack", "packs", "*.part", "snapshots", "store", "new", "disk"], indirect=True
)
def test_a_missing_sync_is_found(scene):
    with pytest.raises(AssertionError, match="snapctl"):
        scene.survive(lambda: scene.save("snapshot"))


def test_a_name(rig, scene):
    def meanings(wrecks):
        for wreck in wrecks:
            shutil.rmtree(rig.folder / "wreck", ignore_errors=True)
            unpack(wreck, rig.folder / "wreck")
            names = rig.json("tag", "--store", rig.folder / "wreck" / STORE)
            assert not any(name["error"] for name in names)
            yield names[0]["id"] if names else None

    (old,), (new,) = scene.save("snapshot"), scene.save("snapshot")
    for before, after in (None, old), (old, new), (new, None):
        with scene.disk.cut_at_every_step() as wrecks:
            scene.run("tag", after or "--remove", "prod")
        assert set(meanings(wrecks)) <= {before, after}
        assert set(meanings(scene.disk.wrecks())) == {after}
