"""Work that CUPTI does not show, and summaries that say so."""

import signal

import pytest
from harness import wait_for
from harness.late import LateRecording

MAY_BE_MISSING = "GPU work may be missing"
# Numbered as on an H100: a conditional node has a number, and the kernels in it come later.
GRAPHS = """
    def node(name, number, **more):
        return work(name, graph=7, node=7 << 32 | number, **more)
    def branch(turn):
        launch_graph([node("choose", 0), node("if", 2, is_untaken=turn % 2),
                      node("else", 3, is_untaken=1 - turn % 2)], graph=7)
    def loop():
        launch_graph([node("begin", 0), node("body", 2)], graph=7); sync()
    def plain():
        launch_graph([node("first", 0), node("second", 1)], graph=7); sync()
    def branches(count, wait):
        for turn in range(count):
            branch(turn); wait(); time.sleep(0.002)
    init()"""


def test_a_branch_that_was_not_taken_is_not_drawn_and_holds_nothing_back(lab):
    program = lab.dormant(GRAPHS)
    record = LateRecording(lab, program)
    program.do("branches(1000, lambda: sync_stream(7))")
    assert int(program.do("state().buffers_out")) < 10
    said = record.stop()
    trace = lab.load()
    by_name = "SELECT name, count() AS n FROM gpufetto_work GROUP BY 1"
    assert dict(trace.tuples(by_name)) == {"choose": 1000, "if": 500, "else": 500}
    assert trace.totals()["unfinished"] == 0 and "branches of conditional nodes" in said


def test_buffers_come_back_even_if_the_program_never_waits(lab):
    program = lab.dormant(GRAPHS)
    record = LateRecording(lab, program)
    program.do("[(branch(turn), cupti().cuptiActivityFlushAll(0)) for turn in range(250)] and 0")
    program.do("wait_for(lambda: state().buffers_out < 10)")
    record.stop()
    assert lab.load().count() == 500


def test_a_long_kernel_beside_an_older_graph_keeps_its_time(lab):
    program = lab.dormant(GRAPHS)
    record = LateRecording(lab, program)
    program.do("launch('long', stream=8, duration=1500 * MS)")
    replay = "launch_graph([node('first', 0)], graph=7), sync_stream(7), time.sleep(0.01)"
    program.do(f"[({replay}) for _ in range(150)] and sync()")
    assert "nothing lost" in record.stop()
    assert lab.load().work("name = 'long'")[0].dur == 1_500_000_000


@pytest.mark.parametrize(
    ("steps", "is_warned_of"),
    [("loop()", True), ("plain()", False), ("instantiate(7), loop()", False)],
)
def test_an_older_graph_that_may_have_a_loop_is_warned_of(lab, steps, is_warned_of):
    program = lab.dormant(GRAPHS)
    record = LateRecording(lab, program)
    program.do(steps)
    said = record.stop()
    assert ("only one of its passes" in said) == (MAY_BE_MISSING in said) == is_warned_of
    assert ("nothing lost" in said) != is_warned_of
    assert (MAY_BE_MISSING in lab.gpufetto("report", lab.output).stdout) == is_warned_of


@pytest.mark.parametrize(
    ("symbol", "is_warned_of"),
    [("__cudaCDP2LaunchDeviceV2", True), ("cudaGraphLaunch", True), ("vprintf", False)],
)
def test_code_that_launches_from_the_device_is_warned_of(lab, symbol, is_warned_of):
    said = lab.record(f"init(); load_module(b'{symbol}'); launch(); sync()").stderr
    assert ("launches kernels or graphs from the GPU" in said) == is_warned_of
    assert ("nothing lost" in said) != is_warned_of


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "os._exit(0)"])
def test_a_recording_with_no_end_does_not_claim_that_nothing_was_lost(lab, ending):
    said = lab.record(f"init(); launch(); time.sleep(0.5); {ending}", status=None).stderr
    assert "has no end" in said and "records may be missing" in said and "nothing lost" not in said


def test_nor_does_that_of_a_job_that_was_stopped(lab):
    lab.shorten(job_stop="500ms")
    program = lab.dormant("init()")
    record = LateRecording(lab, program)
    program.do("launch(), sync()")
    wait_for(lab.output.exists, "the first records")
    program.process.send_signal(signal.SIGSTOP)
    lab.cleanup.callback(program.process.send_signal, signal.SIGCONT)
    said = record.stop()
    assert "did not end its recording in time" in said and "nothing lost" not in said


def test_a_refused_session_exits_with_1_even_if_it_has_the_program_s_ranges(lab):
    program = lab.dormant("init(); launch(duration=60_000 * MS)")
    record = LateRecording(lab, program, "--set", "attach_wait=100ms")
    program.do("nvtx().mark(b'step')")
    said = record.stop(status=1)
    assert "a kernel has been running" in said and "nothing lost" not in said
    assert len(lab.load().slices("step")) == 1
