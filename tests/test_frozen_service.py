"""A `traced` that is stopped costs a bounded wait and a clear message, and never the program."""

import contextlib
import os
import pathlib
import signal
import socket

import pytest
from harness import GPUFETTO, wait_for
from harness.lab import finish, need_ftrace
from harness.trace import FTRACE_GAPS

FROZEN = "traced does not answer"


@pytest.fixture(autouse=True)
def short_limits(lab):
    lab.shorten(traced_answer="2s", traced_start="2s", traced_stop="2s")


def freeze(lab, pid):
    os.kill(pid, signal.SIGSTOP)
    wait_for(lambda: "\nState:\tT" in pathlib.Path(f"/proc/{pid}/status").read_text())
    lab.cleanup.callback(thaw, pid)


def thaw(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGCONT)


def fill_backlog(path):
    with pytest.raises(BlockingIOError):
        while True:
            with socket.socket(socket.AF_UNIX) as caller:
                caller.setblocking(False)
                caller.connect(str(path))


def assert_left_nothing(lab, process):
    """Helpers have process groups of their own, but stay in the session."""
    lab.run("pgrep", "--session", process.pid, status=1)
    assert not [*lab.folder.glob(".gpufetto-*"), *lab.folder.glob("gpufetto-*")]


def ftrace_is_off():
    return pathlib.Path("/sys/kernel/tracing/events/sched/sched_switch/enable").read_text() == "0\n"


def start_service(lab):
    traced = lab.start_traced()
    lab.start_probes()
    return traced.pid


def wait_until_written(lab, program):
    """Has a kernel launched, and returns when the file has it."""
    program.do("launch('early'), sync()")
    wait_for(lambda: lab.output.exists() and b"early" in lab.output.read_bytes(), "the kernel")


@pytest.mark.parametrize("full_backlog", [None, "producer", "consumer"])
def test_doctor_names_a_frozen_service_and_goes_on(lab, full_backlog):
    freeze(lab, lab.start_traced().pid)
    if full_backlog:
        fill_backlog(lab.folder / full_backlog)
    doctor = lab.spawn(GPUFETTO, "doctor")
    stdout = finish(doctor).stdout
    assert FROZEN in stdout and "listening" not in stdout and "ftrace" in stdout
    assert_left_nothing(lab, doctor)


@pytest.mark.parametrize("has_full_backlog", [False, True])
def test_record_refuses_a_frozen_service_before_the_program_starts(lab, has_full_backlog):
    lab.output.write_text("older")
    freeze(lab, lab.start_traced().pid)
    if has_full_backlog:
        fill_backlog(lab.folder / "consumer")
    record = lab.spawn(*lab.record_command(["touch", "ran"], "--system"))
    assert FROZEN in finish(record, status=1).stderr
    assert lab.output.read_text() == "older" and not (lab.folder / "ran").exists()
    assert_left_nothing(lab, record)


def test_a_service_that_freezes_during_the_delay_leaves_the_program_running(lab):
    traced = start_service(lab)
    source = f"os.kill({traced}, {signal.SIGSTOP}); input(); sys.exit(7)"
    lab.cleanup.callback(thaw, traced)
    record = lab.spawn(*lab.record_command(source, "--system", "--delay", "3s"))
    assert FROZEN in record.stderr.readline()
    finish(record, status=7, input="\n")
    assert not lab.output.exists()
    assert_left_nothing(lab, record)


@pytest.mark.parametrize("is_private", [False, True])
def test_a_service_that_freezes_in_a_session_leaves_what_it_had_written(lab, is_private):
    lab.output.write_text("older")
    traced = need_ftrace(lab) if is_private else start_service(lab)
    program = lab.dormant("init()", under=lab.record_command([], "--system", "--no-compress"))
    wait_until_written(lab, program)
    freeze(lab, traced or int(lab.run("pgrep", "-P", program.pid, "-f", "traced$").stdout))
    assert f"which ends early: {FROZEN}" in program.finish().stderr
    assert lab.load(tolerating=FTRACE_GAPS).count("name = 'early'") == 1
    assert lab.output.with_name("trace.pftrace.previous").read_text() == "older"
    assert_left_nothing(lab, program.process)
    assert ftrace_is_off() == is_private


def test_with_no_program_a_trace_that_ends_early_is_a_failure(lab):
    traced = start_service(lab)
    record = lab.spawn(*lab.record_command([], "--system"))
    assert "press Ctrl-C" in record.stderr.readline()
    freeze(lab, traced)
    record.send_signal(signal.SIGINT)
    assert f"which ends early: {FROZEN}" in finish(record, status=1).stderr
    assert_left_nothing(lab, record)


def test_a_program_gets_its_signals_while_the_stop_waits_and_a_thaw_saves_the_trace(lab):
    # The wait for the rest of the trace keeps its limit, since the thaw must come within it.
    lab.shorten(traced_answer="2s")
    traced = start_service(lab)
    source = f"init(); launch(); sync(); time.sleep(0.5); os.kill({traced}, {signal.SIGSTOP})"
    lab.cleanup.callback(thaw, traced)
    program = lab.dormant(source, under=lab.record_command([], "--system", "--duration", "4s"))
    pid = program.do("os.getpid()")
    assert FROZEN in program.process.stderr.readline()
    program.process.terminate()
    wait_for(lambda: not os.path.exists(f"/proc/{pid}"), "the program to end")
    thaw(traced)
    stderr = program.finish(status=-signal.SIGTERM).stderr
    assert "wrote" in stderr and "ends early" not in stderr
    assert lab.load(tolerating=FTRACE_GAPS).count() == 1


def test_a_stopped_producer_is_not_taken_for_a_frozen_service(lab):
    # The service itself waits 5 s to flush the producer and 5 s to stop it. We must outlast that.
    lab.shorten(traced_start="2s")
    start_service(lab)
    bystander = lab.dormant("init()")
    lab.wait_for_producers()
    freeze(lab, bystander.pid)
    trace = lab.record("init(); launch(); sync()", "--system", tolerating=FTRACE_GAPS)
    assert trace.count() == 1 and FROZEN not in trace.stderr
