"""Tests the real SYCL runtime and dpctl with the real PTI and loader, over a stand-in driver."""

import sys

import pytest
from harness import GPUFETTO, MS, intel
from harness.build import SOURCES
from harness.downloads import fetched
from harness.lab import Puppet

FILL, COPY, LAUNCH = "urEnqueueUSMFill", "urEnqueueUSMMemcpy", "urEnqueueKernelLaunchWithArgsExp"
EVENT_WAIT = "zeEventHostSynchronize"
# This maps each program to its work in one round: the kind, direction, size and SYCL call.
WORK = {
    "native": [("fill", None, 128, FILL), ("copy", "HtoD", 256, COPY), ("copy", "DtoH", 64, COPY)],
    "dpctl": [
        ("fill", None, 256, FILL),
        ("copy", "HtoD", 64, COPY),
        ("kernel", None, None, LAUNCH),
    ],
}
# With this driver, the older adapter submits regular command lists and the newer immediate ones.
QUEUE_WAIT = {"v1": "zeCommandQueueSynchronize", "v2": "zeCommandListHostSynchronize"}


class Machine:
    def __init__(self, builds, program="dpctl", adapter="v2", pti="1.2"):
        self.program, self.adapter = program, adapter
        self.env = intel.environment(builds, pti) | {
            "SYCL_UR_USE_LEVEL_ZERO_V2": str(int(adapter == "v2")),
            "PYTHONPATH": str(min(fetched("sycl").glob("lib/python3*/site-packages"))),
        }
        if program == "native":
            self.command = [intel.sycl_program(builds)]
        else:
            self.command = [sys.executable, "-S", SOURCES / "dpctl_program.py"]

    def check_one_round(self, trace):
        work = trace.tuples("""
            SELECT kind, direction, bytes, s.name FROM gpufetto_work w
            LEFT JOIN slice s ON s.id = launch_id WHERE kind != 'barrier' ORDER BY w.ts""")
        assert work == WORK[self.program]
        if self.program == "dpctl":
            assert [(k.name, k.dur) for k in trace.work("kind = 'kernel'")] == [("gemm", 3 * MS)]

        # Each wait must point to the work that it was for. Releasing a queue may wait once more.
        first, second, last = (item.name for item in trace.work("kind != 'barrier'"))
        waits = list(dict.fromkeys(intel.waits(trace)))
        blocking_copy = [(second, EVENT_WAIT)] if self.program == "dpctl" else []
        assert waits == [(first, EVENT_WAIT), *blocking_copy, (last, QUEUE_WAIT[self.adapter])]
        assert trace.slices("Event wait") and trace.slices("urQueueFinish")
        totals = trace.totals()
        for count in ["unresolved_waits", "launches_without_work", "unfinished"]:
            assert totals.get(count, 0) == 0, count


@pytest.fixture(
    params=[
        f"{program}-{adapter}-{pti}"
        for program in WORK
        for adapter in QUEUE_WAIT
        for pti in ["1.2", "0.17"]
    ]
)
def machine(request, builds):
    return Machine(builds, *request.param.split("-"))


def test_a_program_is_recorded_and_exits_with_its_own_status(lab, machine):
    trace = lab.record(machine.command, env=machine.env, status=7)
    machine.check_one_round(trace)
    assert len(trace.slices("urUSMDeviceAlloc")) == 1


def test_other_calls_inside_a_launch_do_not_make_it_two_launches(lab, builds):
    machine = Machine(builds)
    trace = lab.record(machine.command, "--set", "host_calls=all", env=machine.env, status=7)
    inside = (
        f"SELECT s.name FROM slice s JOIN slice p ON p.id = s.parent_id AND p.name = '{LAUNCH}'"
    )
    assert "Launch" not in trace.column(inside + " ORDER BY s.ts")[0]
    machine.check_one_round(trace)


def test_a_dormant_program_is_recorded_twice_through_traced(lab, machine):
    lab.start_traced()
    puppet = Puppet(lab.spawn(GPUFETTO, "run", "--", *machine.command, env=machine.env))
    lab.wait_for_producers()
    for _ in range(2):
        session = lab.session()
        puppet.do("")
        machine.check_one_round(session.stop().load())
        puppet.do("")
    assert puppet.finish(status=7).stderr == ""


@pytest.mark.parametrize("adapter", QUEUE_WAIT)
def test_a_child_forked_after_importing_dpctl_is_traced(lab, builds, adapter):
    machine = Machine(builds, adapter=adapter)
    source = f"""if True:
        import dpctl, os, runpy
        if os.fork():
            os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
        runpy.run_path('{machine.command[-1]}')
    """
    command = [sys.executable, "-S", "-c", source]
    machine.check_one_round(lab.record(command, env=machine.env, status=7))


def test_a_profiler_that_is_loaded_before_sycl_shares_pti(lab, builds):
    """PyTorch does this, because it is linked with libpti_view."""
    machine = Machine(builds)
    source = f"""if True:
        import ctypes, os, runpy
        profiler = ctypes.CDLL(os.environ['SIM_PTI_PROFILER'])
        try:
            runpy.run_path('{machine.command[-1]}', {{'print': lambda *_, **__: None}})
        except SystemExit:
            profiler.start_profiler()
        try:
            runpy.run_path('{machine.command[-1]}', {{'print': lambda *_, **__: None}})
        except SystemExit:
            print(profiler.stop_profiler())
    """
    trace = lab.record([sys.executable, "-S", "-c", source], env=machine.env)
    assert trace.stdout == "1\n" and "has PTI" in trace.stderr
    machine.check_one_round(trace)


def test_without_a_driver_the_program_fails_as_it_does_alone(lab, builds):
    machine = Machine(builds)
    del machine.env["ZE_ENABLE_ALT_DRIVERS"]
    alone = lab.run(*machine.command, env=machine.env, status=1)
    assert "SyclQueueCreationError" in alone.stderr
    under_us = lab.gpufetto("run", "--", *machine.command, env=machine.env, status=1)
    assert under_us.stderr == alone.stderr


def test_another_subscriber_keeps_sycls_calls_and_we_record_level_zero(lab, builds):
    machine = Machine(builds, "native")
    env = machine.env | {"XPTI_SUBSCRIBERS": "libother_tool.so"}
    command = ["sh", "-c", f"echo $XPTI_SUBSCRIBERS; {machine.command[0]}"]
    trace = lab.record(command, env=env, status=7)
    assert "libother_tool.so\n" in trace.stdout
    assert "SYCL's own calls are not recorded" in trace.stderr
    assert trace.count("launch_id IS NOT NULL") == 3
