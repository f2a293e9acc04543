"""What list, doctor and restore say of the one dump in a store."""

from e2e.rig import REFUSED


def why_not(rig, *words, **variables):
    (dump,) = rig.json("list", *words, **variables)
    assert dump["restorable"] == (dump["why_not"] is None)
    return dump["why_not"]


def assert_refused_by_all(rig, *causes, **variables):
    for text in (
        rig.error(REFUSED, "restore", "latest", **variables),
        rig.error(REFUSED, "doctor", "latest", **variables),
        why_not(rig, **variables),
    ):
        assert all(cause in text for cause in causes), text
