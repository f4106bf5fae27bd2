"""Other tools beside us on CUPTI 13.3 and later, which `GPUFETTO_TEST_CUPTI` has to name."""

import re

import pytest
from harness import GPUFETTO, MS, ROOT
from harness.build import compile_c
from harness.lab import Puppet

OBEY = """
    print("ready")
    for line in sys.stdin:
        print(eval(line))"""
# As little as a tool needs to count its kernels. It keeps CUPTI's own clock and whole records.
OTHER_TOOL = """
    import ctypes as c
    cupti, handle, kernels, buffers = c.CDLL("libcupti.so.13"), c.c_void_p(), [], []
    size_t, KERNEL = c.c_size_t, 10
    @c.CFUNCTYPE(None, c.POINTER(size_t), c.POINTER(size_t), c.POINTER(size_t), size_t)
    def request(address, size, most, _):
        buffers.append((c.c_uint64 * 2**17)())
        address[0], size[0], most[0] = c.addressof(buffers[-1]), 2**20, 0
    @c.CFUNCTYPE(None, size_t, size_t, size_t, size_t)
    def complete(address, size, used, _):
        record = c.c_void_p()
        arguments = handle, size_t(address), size_t(used), c.byref(record)
        while cupti.cuptiActivityGetNextRecord_v2(*arguments) == 0:
            kernels.append(c.c_uint32.from_address(record.value).value == KERNEL)
    def subscribe():
        wishes = (size_t * 5)(40, 0, 0, 0, 1)
        assert cupti.cuptiSubscribe_v2(c.byref(handle), None, None, wishes) == 0
        assert cupti.cuptiActivityRegisterCallbacks_v2(handle, request, complete) == 0
        assert cupti.cuptiActivityEnable_v2(handle, KERNEL, None) == 0
    def count():
        cupti.cuptiActivityFlushAll(0), cupti.cuptiActivityDisable_v2(handle, KERNEL, None)
        cupti.cuptiActivityFlushAll(1), cupti.cuptiUnsubscribe(handle)
        return sum(kernels)"""
PYTORCH = """
    import time, training
    step = training.make_step()
    def profiled():
        with training.kineto() as profile:
            step()
        return sum(event.device_type.name == "CUDA" for event in profile.events())"""
ON_TIME = f"launch_id IS NOT NULL AND ts - launch_ts BETWEEN -{MS} AND {1000 * MS}"


@pytest.fixture
def start(gpu, cupti, python):
    """Starts a dormant Python program with a CUPTI that can be shared."""
    doctor = gpu.gpufetto("doctor", env=cupti, status=None).stdout
    if tuple(map(int, re.search(r"version (\d+)\.(\d+)", doctor).groups())) < (13, 3):
        pytest.skip("this CUPTI cannot be shared")
    source = ROOT / "tests/gpu/programs/count_finalize.c"
    loader = compile_c(source, gpu.folder / "count_finalize.so", "-O2")
    env = {"LD_PRELOAD": f"{loader} {cupti['LD_PRELOAD']}"}
    gpu.start_traced()
    return lambda source: Puppet(gpu.spawn(GPUFETTO, "run", "--", *python(source + OBEY), env=env))


@pytest.mark.parametrize("first", ["the other", "gpufetto"])
def test_two_subscribers_both_get_the_kernels(gpu, start, first):
    program = start(PYTORCH + OTHER_TOOL)
    if first == "the other":
        program.do("subscribe()")
    session = gpu.session()
    if first == "gpufetto":
        program.do("subscribe()")
    program.do("step()")
    ours = session.stop().load().count(f"kind = 'kernel' AND {ON_TIME}")
    program.do("step(), time.sleep(1), step()")
    assert ours > 400 and int(program.do("count()")) == 3 * ours
    assert "CUPTI stays attached" in program.finish().stderr


@pytest.mark.parametrize("settings", ["", "finalize=on"])
def test_torch_profiler_works_after_a_session_that_shared(gpu, start, settings):
    program = start(PYTORCH)
    session = gpu.session(gpu.config(settings))
    program.do("step()")
    assert session.stop().load().count(ON_TIME) > 400
    program.do("step(), time.sleep(1)")
    assert int(program.do("profiled()")) > 400
    program.finish()


def test_we_give_way_to_torch_profiler_which_does_not_share(gpu, start):
    program = start(PYTORCH)
    session = gpu.session()
    theirs = program.do("profiled()")
    program.do("time.sleep(2), step()")
    trace = session.stop().load()
    program.do("step(), time.sleep(1)")
    program.finish()
    assert int(theirs) > 400 and trace.count(ON_TIME) > 400
