"""The limits on how long a program waits for us: 200 ms at its start, and 2 s at its exit."""

import signal

import pytest
from harness import GPUFETTO, ROOT
from harness.build import compile_c


@pytest.fixture
def counting(lab):
    """Makes a program print the milliseconds of its waits that ran out, as its last line."""
    library = compile_c(ROOT / "tests/waits_in_vain.c", lab.folder / "waits_in_vain.so")
    return ["env", f"LD_PRELOAD={library}"]


def waited(result):
    return int(result.stdout.splitlines()[-1])


def in_constructor(lab, body):
    library = compile_c(ROOT / "tests/standin/constructor.c", lab.folder / "constructor.so")
    return lab.program(f"""
        def construct():
            {body}
        callback = c.CFUNCTYPE(None)(construct)
        os.environ["SIM_CONSTRUCTOR"] = str(c.cast(callback, c.c_void_p).value)
        c.CDLL("{library}")
        launch("after"); sync()""")


@pytest.mark.parametrize("first", ["init()", "nvtx().mark(b'first'); init()"])
def test_cuda_may_start_in_a_constructor_and_its_first_kernel_is_recorded(lab, counting, first):
    trace = lab.record([*counting, *in_constructor(lab, f"{first}; launch('inside')")])
    assert waited(trace) <= 200
    assert [item.name for item in trace.work("launch_id IS NOT NULL")] == ["inside", "after"]


@pytest.mark.parametrize("traced", ["absent", "recording"])
def test_a_dormant_program_may_start_cuda_in_a_constructor(lab, counting, traced):
    if traced == "recording":
        lab.start_traced()
        lab.session()
    result = lab.gpufetto("run", "--", *counting, *in_constructor(lab, "init()"))
    assert 0 < waited(result) <= 200


def test_a_frozen_traced_delays_the_start_by_little_and_the_exit_by_nothing(lab, counting):
    lab.start_traced().send_signal(signal.SIGSTOP)
    result = lab.gpufetto("run", "--", *counting, *lab.program("init(); launch()"))
    assert 0 < waited(result) <= 200 and result.stderr == ""


def test_a_start_does_not_wait_for_a_stuck_worker_and_says_what_that_costs(lab, counting):
    program = lab.program("""
        import gpufetto
        cupti(); gpufetto.register()
        cupti().sim_hold_flushes(1); wait_for(lambda: state().flushes_held)
        init(); cupti().sim_hold_flushes(0); launch()""")
    trace = lab.record([*counting, *program])
    assert 0 < waited(trace) <= 200 and "first GPU work may be missing" in trace.notices()


def test_exit_gives_up_on_a_cupti_that_hangs(lab, counting):
    program = lab.program("init(); launch(); cupti().sim_hold_flushes(1); sys.exit(7)")
    result = lab.run(*lab.record_command([*counting, *program]), status=7)
    assert 1000 < waited(result) <= 2200


def test_exit_in_a_session_waits_for_neither_a_frozen_traced_nor_a_kernel(lab, counting):
    traced = lab.start_traced()
    program = lab.dormant("init()", under=[GPUFETTO, "run", "--", *counting])
    lab.wait_for_producers()
    lab.session()
    traced.send_signal(signal.SIGSTOP)
    program.do("storm(150_000, period=3000), launch(duration=600_000 * MS)")
    assert waited(program.finish()) <= 2200
