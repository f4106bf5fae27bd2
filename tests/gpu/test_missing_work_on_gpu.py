"""Conditional graph nodes, launches from the device and stuck kernels on a real GPU."""

import os
import pathlib
import signal
import time

from harness import GPUFETTO
from harness.lab import Puppet
from harness.late import LateRecording
from harness.trace import LOSSES

BY_NAME = "SELECT name, count() AS n FROM gpufetto_work WHERE kind = 'kernel' GROUP BY 1"


def test_from_the_start_every_pass_of_a_loop_is_recorded(gpu, hidden_work):
    trace = gpu.record([hidden_work, "loop"], input="100\n")
    assert trace.tuples(BY_NAME) == [("pass", 500)] and "nothing lost" in trace.stderr


def test_a_late_session_warns_of_a_loop(gpu, cupti, hidden_work):
    program = Puppet(gpu.spawn(GPUFETTO, "run", "--", hidden_work, "loop", env=cupti))
    recording = LateRecording(gpu, program)
    program.do(100)
    said = recording.stop()
    assert "only one of its passes" in said and "nothing lost" not in said


def test_a_late_session_has_only_the_branches_that_ran_in_flat_memory(gpu, cupti, hidden_work):
    program = Puppet(gpu.spawn(GPUFETTO, "run", "--", hidden_work, "branch", env=cupti))
    recording = LateRecording(gpu, program)
    sizes = [time.sleep(0.02) or int(program.do(100)) >> 10 for _ in range(300)]
    print(sizes[::20], recording.stop())
    trace = gpu.load()
    assert dict(trace.tuples(BY_NAME)) == {"choose": 30_000, "even": 15_000, "odd": 15_000}
    assert sizes[-1] - sizes[100] < 16


def test_launches_from_the_device_are_warned_of(gpu, device_launches):
    trace = gpu.record([device_launches])
    assert trace.count("name = 'parent'") == 1
    assert "launches kernels or graphs from the GPU" in trace.stderr


def test_a_job_that_is_killed_in_a_stuck_kernel_keeps_its_calls(gpu, hidden_work):
    program = Puppet(gpu.spawn(*gpu.record_command([hidden_work, "stuck"])))
    program.do(20)
    time.sleep(1)
    children = pathlib.Path(f"/proc/{program.pid}/task/{program.pid}/children").read_text()
    os.kill(int(children), signal.SIGKILL)
    said = program.finish(status=-signal.SIGKILL).stderr
    calls = gpu.load(tolerating=LOSSES).calls()
    assert calls.count("cudaGraphLaunch") == 20 and "LaunchKernel" in calls[-1]
    assert "no work in the trace" in said and "nothing lost" not in said
