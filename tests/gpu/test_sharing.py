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
JAX = """
    import glob, gzip, jax, jax.numpy as jnp
    product = jax.jit(lambda x: jnp.tanh(x @ x).sum())
    def steps():
        return [product(jnp.ones((512, 512))).block_until_ready() for _ in range(5)] and "done"
    def kernels_in(folder):
        (path,) = glob.glob(f"{folder}/**/*.trace.json.gz", recursive=True)
        return gzip.open(path, "rt").read().count("kernel_details")
    steps()"""
PYTORCH = """
    import training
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
    env = {
        "LD_PRELOAD": f"{loader} {cupti['LD_PRELOAD']}",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    gpu.start_traced()
    return lambda source: Puppet(gpu.spawn(GPUFETTO, "run", "--", *python(source + OBEY), env=env))


@pytest.mark.parametrize("first", ["jax", "gpufetto"])
def test_jax_and_we_both_get_the_kernels(gpu, start, first):
    program = start(JAX)
    if first == "jax":
        program.do("jax.profiler.start_trace('theirs')")
    session = gpu.session()
    if first != "jax":
        program.do("jax.profiler.start_trace('theirs')")
    program.do("steps()")
    trace = session.stop().load()
    program.do("steps(), __import__('time').sleep(1), steps(), jax.profiler.stop_trace()")
    ours, theirs = trace.count(f"kind = 'kernel' AND {ON_TIME}"), program.do("kernels_in('theirs')")
    print(ours, theirs, trace.notices(), program.finish().stderr)
    assert ours >= 10 and int(theirs) == 3 * ours


@pytest.mark.parametrize("settings", ["", "finalize=off"])
def test_torch_profiler_works_after_a_session_that_shared(gpu, start, settings):
    program = start(PYTORCH)
    session = gpu.session(gpu.config(settings))
    program.do("step()")
    assert session.stop().load().count(ON_TIME) > 400
    program.do("step(), __import__('time').sleep(1)")
    assert int(program.do("profiled()")) > 400
    program.finish()


def test_torch_profiler_gets_no_kernels_while_we_share_and_harms_nothing(gpu, start):
    program = start(PYTORCH)
    session = gpu.session()
    theirs = program.do("profiled()")
    program.do("step()")
    trace = session.stop().load(clean=False)
    program.do("step(), __import__('time').sleep(1)")
    print(trace.count(), trace.notices(), program.do("profiled()"), program.finish().stderr)
    assert theirs == "0" and trace.count(ON_TIME) > 400
