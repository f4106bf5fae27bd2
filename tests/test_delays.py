"""The limits on how long a program waits for us: 200 ms at its start, and 2 s at its exit."""

import signal

import pytest
from harness import GPUFETTO
from harness.waits import counting, in_constructor, waited


def test_a_range_may_come_before_cuda_in_a_constructor(lab):
    source = in_constructor(lab, "nvtx().mark(b'first'); init(); launch('inside')")
    trace = lab.record([*counting(lab), *lab.program(source + "launch('after'); sync()")])
    assert waited(trace) <= 200
    assert [item.name for item in trace.work("launch_id IS NOT NULL")] == ["inside", "after"]


@pytest.mark.parametrize("traced", ["absent", "recording"])
def test_a_dormant_program_may_start_cuda_in_a_constructor(lab, traced):
    if traced == "recording":
        lab.start_traced()
        lab.session()
    program = lab.program(in_constructor(lab, "init()") + "launch('after'); sync()")
    result = lab.gpufetto("run", "--", *counting(lab), *program)
    assert 0 < waited(result) <= 200


def test_a_frozen_traced_delays_the_start_by_little_and_the_exit_by_nothing(lab):
    lab.start_traced().send_signal(signal.SIGSTOP)
    result = lab.gpufetto("run", "--", *counting(lab), *lab.program("init(); launch()"))
    assert 0 < waited(result) <= 200 and result.stderr == ""


def test_a_start_does_not_wait_for_a_stuck_worker_and_says_what_that_costs(lab):
    program = lab.program("""
        import gpufetto
        cupti(); gpufetto.register()
        cupti().sim_hold_flushes(1); wait_for(lambda: state().flushes_held)
        init(); cupti().sim_hold_flushes(0); launch()""")
    trace = lab.record([*counting(lab), *program])
    assert 0 < waited(trace) <= 200 and "first GPU work may be missing" in trace.notices()


def test_exit_gives_up_on_a_cupti_that_hangs(lab):
    program = lab.program("init(); launch(); cupti().sim_hold_flushes(1); sys.exit(7)")
    result = lab.run(*lab.record_command([*counting(lab), *program]), status=7)
    assert 1000 < waited(result) <= 2200


def test_exit_in_a_session_waits_for_neither_a_frozen_traced_nor_a_kernel(lab):
    traced = lab.start_traced()
    program = lab.dormant("init()", under=[GPUFETTO, "run", "--", *counting(lab)])
    lab.wait_for_producers()
    lab.session()
    traced.send_signal(signal.SIGSTOP)
    program.do("storm(150_000, period=3000), launch(duration=600_000 * MS)")
    assert waited(program.finish()) <= 2200
