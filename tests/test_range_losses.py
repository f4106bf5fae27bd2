"""Bursts of ranges, and how ranges come right again after records were lost."""

import signal

import pytest
from harness.nvidia import HOLD_WORKER
from harness.trace import LOSSES


def owners(trace):
    return {item.name: item.range_name for item in trace.work()}


def test_a_burst_of_a_hundred_thousand_ranges_loses_none(lab):
    source = """
    with worker_held():
        n.burst(100_000)"""
    trace = lab.record(HOLD_WORKER + source)
    assert trace.value("SELECT count() AS n FROM slice WHERE name = 'burst'") == 100_000


@pytest.mark.parametrize(
    ("before", "lost", "after"),
    [
        ("n.push(b'closed')", "n.pop()", ""),
        ("", "n.push(b'unseen')", "launch('k'); n.pop()"),
        ("n.push(b'closed')", "n.pop(); n.push(b'unseen'); n.push(b'unseen')", "n.pop(); n.pop()"),
        ("n.push_registered_in(b'domain', b'closed', 0)", "n.pop_in(b'domain')", ""),
        ("number = n.start(b'closed')", "on_a_thread(lambda: n.end(number)).join()", ""),
    ],
)
def test_ranges_come_right_after_a_threads_buffer_overflowed(lab, before, lost, after):
    source = f"""
    n.push(b"outer"); {before}
    with worker_held():
        n.burst(150_000); {lost}
    {after}
    launch("after the loss")
    n.push(b"later"); launch("in a later range"); n.pop()
    n.pop(); launch("outside"); sync()"""
    trace = lab.record(HOLD_WORKER + source, tolerating=LOSSES)
    assert trace.totals()["lost_thread_buffers"] > 0
    right = {"after the loss": "outer", "in a later range": "later", "outside": None}
    assert owners(trace).items() >= right.items()
    assert trace.value("SELECT count() AS n FROM slice WHERE dur < 0") == 0


def test_a_range_whose_end_found_the_sink_full_still_ends(lab):
    traced = lab.start_traced()
    program = lab.dormant("init(); n = nvtx()")
    tiny = f'producer_name: "gpufetto-{program.pid}" shm_size_kb: 64 page_size_kb: 4'
    session = lab.session(lab.config(more=f"producers {{ {tiny} }}"))
    program.do("n.push(b'closed'), time.sleep(0.5)")
    traced.send_signal(signal.SIGSTOP)
    program.do("storm(200_000, period=3000), n.pop(), time.sleep(1)")
    traced.send_signal(signal.SIGCONT)
    program.do("time.sleep(1), n.push(b'later'), n.pop()")
    trace = session.stop().load(tolerating=LOSSES)
    assert trace.totals()["lost_sink"] > 0
    closed, later = trace.slices("closed")[0], trace.slices("later")[0]
    assert closed.dur > 0 and later.depth == 0
