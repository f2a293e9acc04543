"""Helpers for the tests that use tests/programs/weights.c."""

from .tree import MIB


def start_with(rig, *kinds, size=2 * MIB, **variables):
    program = rig.start("weights", **variables)
    for kind in kinds:
        program.ask("add", kind, size)
    return program


def contents(rig, program):
    """Each block's bytes by its address, as the program reads them."""
    return {name: (rig.folder / name).read_bytes() for name in program.ask_aside("save")}


def assert_holds(rig, snapshot, expected):
    assert expected
    for address, content in expected.items():
        assert rig.output("cat", snapshot, address) == content, address


def assert_intact(rig, program):
    program.ask("digest")
    rig.assert_like_plain(program)


def flip_middle_of_largest_pack(rig):
    pack = max(rig.store_files(), key=lambda path: path.stat().st_size)
    with pack.open("r+b") as file:
        file.seek(pack.stat().st_size // 2)
        found = file.read(256)  # more than any padding
        file.seek(-len(found), 1)
        file.write(bytes(byte ^ 0x10 for byte in found))
