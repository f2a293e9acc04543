"""`run --single-host`, and the advice to use it."""

import pytest

from e2e.holding import HOLDER, PYTHON, value
from e2e.rig import REFUSED

pytestmark = pytest.mark.simulated

# Each chooses as its namesake does.
LIBRARIES = """
def has(attribute):
    answer = ctypes.c_int()
    call("cuDeviceGetAttribute", ctypes.byref(answer), attribute, 0)
    return answer.value

def offered():
    return {"multicast": has(132), "fabric": has(128), "descriptors": has(103)}

def create(handle_types):
    properties, handle = (ctypes.c_int * 8)(1, handle_types, 1, 0), ctypes.c_uint64()
    size, flags = ctypes.c_size_t(2 << 20), ctypes.c_uint64()
    return driver.cuMemCreate(ctypes.byref(handle), size, properties, flags) == 0 and handle

def torch():
    if handle := create(8):
        room, flags = ctypes.create_string_buffer(64), ctypes.c_uint64()
        call("cuMemExportToShareableHandle", room, handle, 8, flags)
    else:
        assert create(1)

def nccl_nvls():
    if has(132):
        zero, size = ctypes.c_size_t(), ctypes.c_size_t(2 << 20)
        call("cuMulticastBindMem", create(1), zero, create(1), zero, size, zero)

def nccl_net():
    global card
    if os.environ.get("NCCL_IB_DISABLE") != "1":
        card = open("/dev/infiniband/uverbs0")
"""

SET_BY_FLAG = {
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_GIN_PLUGIN": "none",
    "NCCL_RMA_PLUGIN": "none",
}


def with_devices(*names):
    steps = ["mount -t tmpfs none /dev", "mkdir /dev/shm"]
    steps += [f"install -D /proc/version /dev/{name}" for name in names]
    return ["unshare", "--mount", "sh", "-ec", "; ".join([*steps, 'exec "$@"']), "sh"]


def run_holder(rig, *flags, **options):
    program = rig.spawn_snapctl(
        "run", *flags, *HOLDER, "start()", LIBRARIES, SIMCUDA_NVSWITCH=1, **PYTHON, **options
    )
    program.read_reply()
    return program


def warnings_of(rig, *flags, **options):
    program = rig.spawn_snapctl("run", *flags, "true", **options)
    assert program.wait() == 0
    return program.errors.whole()


def variables_of(rig, *flags, **variables):
    variables = {"HOME": rig.folder} | variables
    result = rig.run_snapctl("run", *flags, "env", **variables)
    pairs = (line.split("=", 1) for line in result.stdout.decode().splitlines())
    return dict(pair for pair in pairs if pair[0].startswith("NCCL_")), result.stderr.decode()


@pytest.mark.criu  # for the right to mount
@pytest.mark.parametrize("library", ["torch", "nccl_nvls", "nccl_net"])
def test_a_refusal_names_the_flag_that_gets_round_it(rig, library):
    through = with_devices("infiniband/uverbs0")
    refused, flagged = (run_holder(rig, *f, through=through) for f in ([], ["--single-host"]))
    for program in refused, flagged:
        value(program, f"{library}()")
    assert "snapctl run --single-host" in rig.error(REFUSED, "dump", refused.pid)
    assert rig.suspend(flagged)["engine"] == "replay"
    rig.resume(flagged)


@pytest.mark.criu
def test_the_driver_answers_the_same_while_it_sleeps_and_in_a_copy(rig):
    program = run_holder(rig, "--single-host")
    hidden = {"multicast": 0, "fabric": 0, "descriptors": 1}
    rig.suspend(program, "--wake-on-use")
    assert value(program, "offered()") == hidden
    assert rig.state(program) == "suspended"
    rig.resume(program)
    rig.dump(program)
    assert value(rig.copy_of(program), "offered()") == hidden


def test_nothing_implies_it(rig):
    flags = "--idle=1h", "--on-signal=dump", "--restore=warm"
    assert set(value(run_holder(rig, *flags), "offered()").values()) == {1}
    assert variables_of(rig, *flags)[0] == {}


def test_its_variable_does_the_same(rig):
    assert variables_of(rig, "--single-host") == (SET_BY_FLAG, "")
    assert variables_of(rig, GPUSNAP_SINGLE_HOST="yes") == (SET_BY_FLAG, "")
    assert variables_of(rig, GPUSNAP_SINGLE_HOST="0") == ({}, "")
    assert not value(run_holder(rig, GPUSNAP_SINGLE_HOST=1), "offered()")["multicast"]
    run_holder(rig, GPUSNAP_SINGLE_HOST="maybe").await_message("ignoring GPUSNAP_SINGLE_HOST")


@pytest.mark.parametrize(
    ("name", "setting", "warns"),
    [
        ("NCCL_IB_DISABLE", "0", True),
        ("NCCL_IB_DISABLE", "1", False),
        ("NCCL_NET_PLUGIN", "ofi", True),
        ("NCCL_NVLS_ENABLE", "1", True),
        ("NCCL_NVLS_ENABLE", "2", False),
        ("NCCL_NET", "socket", False),
    ],
)
def test_a_users_setting_stays(rig, name, setting, warns):
    variables, errors = variables_of(rig, "--single-host", **{name: setting})
    assert variables == SET_BY_FLAG | {name: setting}
    assert (f"{name}={setting}" in errors) == warns

    (rig.folder / ".nccl.conf").write_text(f"#NCCL_GIN_PLUGIN=x\n{name}={setting}\r\n")
    variables, in_file = variables_of(rig, "--single-host")
    assert variables.keys() == SET_BY_FLAG.keys() - {name}
    assert in_file == errors


def test_a_network_or_a_fabric_that_the_user_insists_on_stays_usable(rig):
    variables, errors = variables_of(rig, "--single-host", NCCL_NET="IB")
    assert variables == {"NCCL_NET": "IB"}
    assert "NCCL_NET=IB" in errors
    program = run_holder(rig, "--single-host", NCCL_MNNVL_ENABLE=1)
    assert value(program, "has(128) and bool(create(8))")


@pytest.mark.criu
@pytest.mark.parametrize(
    ("devices", "has_switch", "named"),
    [
        (["infiniband/uverbs3"], 0, "InfiniBand"),
        (["nvidia-caps-imex-channels/channel0"], 0, "IMEX"),
        (["nvidia-nvswitch0"], 0, "NVSwitch"),
        (["nvidia0", "nvidia1"], 1, "NVSwitch"),
        (["nvidia0", "nvidia1", "nvidia-nvswitchctl"], 0, None),
        (["nvidia0", "nvidiactl"], 1, None),
    ],
)
def test_it_is_recommended_where_the_host_has_such_hardware(rig, devices, has_switch, named):
    errors = warnings_of(
        rig, "--idle=1m", through=with_devices(*devices), SIMCUDA_NVSWITCH=has_switch
    )
    assert (named in errors and "--single-host" in errors) if named else not errors


@pytest.mark.criu
def test_it_is_recommended_only_to_those_that_will_need_it(rig):
    def is_advised(*flags, **variables):
        through = with_devices("infiniband/uverbs0")
        return "add --single-host" in warnings_of(rig, *flags, through=through, **variables)

    for flag in "--restore=warm", "--idle=1m", "--pool=a", "--on-signal=dump-exit":
        assert is_advised(flag)
        assert not is_advised(flag, "--single-host")
    assert is_advised(GPUSNAP_ON_SIGNAL="dump")
    assert not is_advised("--idle=off", "--pool=none", "--on-signal=snapshot")
    assert not is_advised("--idle=1m", GPUSNAP_SINGLE_HOST=0)
