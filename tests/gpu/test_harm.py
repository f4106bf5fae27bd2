"""Ends, forks and long runs on a real GPU."""

import contextlib
import os
import pathlib
import signal
import time

import pytest
from harness import MS, wait_for
from harness.lab import Puppet
from harness.trace import LOSSES

LAUNCH = "cudaLaunchKernel"
# Whatever the end, the trace holds all that is older than this.
PROMISED_SECONDS = 1


def has_files_of_ended_threads(pid):
    """The sampler closes a thread's files in /proc only when it next wakes."""
    for link in pathlib.Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            path = os.readlink(link)
            if path.startswith(f"/proc/{pid}/task/") and not os.path.exists(path):
                return True
    return False


def footprint(record):
    """The peak MiB, descriptors and threads of the program that `record` runs."""
    (pid,) = pathlib.Path(f"/proc/{record.pid}/task/{record.pid}/children").read_text().split()
    wait_for(lambda: not has_files_of_ended_threads(pid), "the sampler to close its files")
    peak = int(pathlib.Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
    return peak >> 10, len(os.listdir(f"/proc/{pid}/fd")), len(os.listdir(f"/proc/{pid}/task"))


def test_exit_with_a_kernel_running(gpu, scenes):
    trace = gpu.record([scenes, "unfinished"], status=7)
    assert trace.count("name = 'b'") == 1000
    assert trace.args(trace.work("name = 'a'")[0])["unfinished"] == 1


def test_a_fault_on_the_device_leaves_the_trace_that_led_to_it(gpu, scenes):
    trace = gpu.record([scenes, "fault"], status=1)
    print(trace.stderr)
    assert trace.calls().count(LAUNCH) == 2
    assert trace.args(trace.slices("cudaDeviceSynchronize")[0])["status"] == 700


@pytest.mark.parametrize(
    "number", [0, signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGABRT, signal.SIGSEGV]
)
def test_any_end_loses_under_a_second(gpu, scenes, number):
    trace = gpu.record([scenes, int(number)], status=-number or 7, tolerating=LOSSES)
    assert trace.has_only_lost_in_transit()
    last = trace.value("SELECT max(ts) AS last FROM gpufetto_work")
    assert int(trace.stdout) - last < PROMISED_SECONDS * 1000 * MS


def test_forks_under_load_leave_the_trace_exact(gpu, scenes):
    assert gpu.record([scenes, "forks"]).count("launch_id IS NOT NULL") == 100_000


def test_a_forked_child_that_starts_cuda_is_traced_as_itself(gpu, scenes):
    trace = gpu.record([scenes, "waits", "in-child"])
    launchers = trace.column("""
        SELECT pid FROM gpufetto_work JOIN thread ON utid = launch_utid
        JOIN process p ON p.upid = thread.upid""")
    assert launchers == [int(trace.stdout)] * 4
    assert len(trace.slices("before CUDA")) == 1


def test_tracing_adds_no_descriptor_to_those_that_cross_exec(gpu, scenes):
    trace = gpu.record([scenes, "exec"])
    assert len(trace.stdout.split()) == len(gpu.run(scenes, "exec").stdout.split())
    assert trace.count() == 4


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_record_ends_the_program_and_keeps_the_trace(gpu, scenes, number):
    program = Puppet(gpu.spawn(*gpu.record_command([scenes, "batches"])))
    program.do("")
    time.sleep(PROMISED_SECONDS)
    program.process.send_signal(number)
    program.process.wait()
    program.finish(status=-number)
    assert gpu.load().count("launch_id IS NOT NULL") == 50


def test_the_trace_and_the_program_outlive_record(gpu, scenes):
    program = Puppet(gpu.spawn(*gpu.record_command([scenes, "batches"])))
    program.do("")
    time.sleep(PROMISED_SECONDS)
    program.process.kill()
    assert [program.do("") for _ in range(200)] == ["done"] * 200
    assert gpu.load().count("launch_id IS NOT NULL") == 50


def test_short_lived_threads_streams_and_names_stay_bounded(gpu, scenes):
    program = Puppet(gpu.spawn(*gpu.record_command([scenes, "churn"])))
    program.do(1000)
    memory, *handles = footprint(program)
    program.do(9000)
    later_memory, *later_handles = footprint(program)
    print(f"{memory} MiB, then {later_memory}")
    assert later_memory - memory < 64 and later_handles == handles
    program.finish()
    assert gpu.load().value("SELECT count(DISTINCT range_name) AS n FROM gpufetto_work") == 10_000


def test_max_size_stops_cleanly_and_the_results_stay_right(gpu, scenes):
    command = gpu.record_command([scenes, "threads"], "--max-size", "1M", "--no-compress")
    program = Puppet(gpu.spawn(*command))
    program.do(50_000)
    assert "--max-size was reached" in program.finish().stderr
    assert gpu.output.stat().st_size <= 1 << 20
    assert gpu.load().count("launch_id IS NOT NULL") > 1000
