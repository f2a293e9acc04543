"""The hash kernel, on either driver."""


def test_hashes_equal_those_of_libxxhash(rig):
    program = rig.spawn("hash_kernel", preload=())
    assert program.wait() == 0, program.errors.whole()
