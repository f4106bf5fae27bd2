"""Tests that a job is kept from the faults of ROCm's releases, on stand-ins that have them."""

import shutil

import pytest
from harness import amd

START = "import hip; hip.load('k')\n"
LARGE_GRAPH = (
    START + "hip.call('hipGraphLaunch', 1, 0, works=[hip.work()] * 300); print(hip.has_sdk())"
)
ON_EACH_GPU = """
for gpu in range(8):
    hip.call("hipSetDevice", gpu); hip.launch(0, gpu=gpu, duration=50 * MS)
hip.sync(); print(hip.counted("racing_switches"))"""
# These are parts of the reasons, with the releases that have the fixes.
OVERFLOW = ["can corrupt the job's memory", "ROCm 7.13"]
HANG = ["can hang a job", "ROCPROFILER_QUEUE_INTERPOSITION=0", "ROCm 10.2"]
SAFE = [(10.2, {}), (10, amd.WITHOUT_INTERPOSITION)]


def says(text, parts):
    return all(part in text for part in parts)


def run(lab, source, env):
    result = lab.gpufetto("run", "--", *lab.program(source), env=env)
    assert result.stderr == ""
    return result.stdout


def dormant(lab, source, env):
    lab.start_traced()
    program = lab.dormant(source, env=env)
    lab.wait_for_producers()
    return program


def record_a_kernel(lab, program):
    session = lab.session()
    program.do("hip.launch(0), hip.sync()")
    return session.stop().load()


@pytest.mark.parametrize("release", [7.2, 10])
def test_a_faulty_sdk_is_not_loaded_into_a_dormant_job(lab, builds, release):
    assert run(lab, LARGE_GRAPH, amd.environment(builds, release)) == "False\n"


@pytest.mark.parametrize("release", [7.2, 10])
def test_an_sdk_with_no_version_in_its_name_is_asked_for_it_and_not_started(lab, builds, release):
    installed = amd.installation(builds, release)
    wheel = amd.copy_without_sdk(installed, lab.folder / "wheel/lib")
    shutil.copy(installed / amd.SDK, wheel)
    source = LARGE_GRAPH + "; print(hip.tools())"
    assert run(lab, source, amd.using(wheel)) == "True\n[]\n"


@pytest.mark.parametrize(("release", "fault"), [(7.2, OVERFLOW), (10, HANG)])
def test_recording_is_refused_on_a_faulty_release(lab, builds, release, fault):
    result = lab.run(*lab.record_command(LARGE_GRAPH), env=amd.environment(builds, release))
    assert result.stdout == "False\n" and says(result.stderr, fault)
    assert "nothing lost" not in result.stderr


@pytest.mark.parametrize("interposes", [False, True])
def test_a_newer_sdk_on_that_runtime_is_refused_only_with_intercept_queues(lab, builds, interposes):
    env = amd.environment(builds, 7.2) | {"ROCPROFILER_QUEUE_INTERPOSITION": str(int(interposes))}
    sdk = f"rocprofiler_library={amd.installation(builds, 10.2) / amd.SDK}"
    result = lab.run(*lab.record_command(LARGE_GRAPH, "--set", sdk), env=env)
    assert lab.load().count() == 300 if interposes else says(result.stderr, OVERFLOW)


def test_the_owner_of_a_patched_runtime_can_record(lab, builds):
    env = amd.environment(builds, 7.2)
    assert lab.record(START + "hip.launch(0)", "--set", "rocm_checks=off", env=env).count() == 1


def test_the_programs_own_profiler_works_where_we_refuse(lab, builds):
    source = """
        import amd
        amd.load_profiler(); amd.start()
        amd.start_profiler(); amd.launch("theirs", MS); amd.wait()
        print(amd.stop_profiler())"""
    result = lab.run(*lab.record_command(source), env=amd.environment(builds, 7.2))
    assert result.stdout == "1\n" and says(result.stderr, OVERFLOW) and not lab.output.exists()


@pytest.mark.parametrize(
    "prelude", ["", "import amd; amd.load_profiler()\n"], ids=["alone", "torch"]
)
def test_a_late_start_is_refused_where_it_can_hang(lab, builds, prelude):
    program = dormant(lab, prelude + START + "hip.launch(0)", amd.environment(builds, 10))
    trace = record_a_kernel(lab, program)
    assert trace.count() == 0 and says(trace.notices(), HANG)
    assert program.do("hip.has_sdk() and hip.counted('racing_switches')") in ["False", "0"]


def test_a_session_that_was_there_before_hip_is_recorded_and_so_is_the_next(lab, builds):
    lab.start_traced()
    session = lab.session()
    program = lab.dormant(START + "hip.launch(0); hip.sync()", env=amd.environment(builds, 10.2))
    assert session.stop().load().count() == 1
    assert record_a_kernel(lab, program).count() == 1
    assert program.do("hip.counted('racing_switches')") == "0"


@pytest.mark.parametrize(("release", "variables"), SAFE)
def test_late_sessions_switch_no_live_queue(lab, builds, release, variables):
    program = dormant(lab, START + "hip.launch(0)", amd.environment(builds, release) | variables)
    assert [record_a_kernel(lab, program).count() for _ in range(2)] == [1, 1]
    assert program.do("hip.counted('racing_switches')") == "0"


@pytest.mark.parametrize(("release", "variables"), SAFE)
def test_eight_gpus_of_one_process_are_traced_where_no_pool_of_threads_can_run_out(
    lab, builds, release, variables
):
    env = amd.environment(builds, release) | variables | {"SIM_GPUS": "8"}
    trace = lab.record(START + ON_EACH_GPU, env=env)
    assert (trace.stdout, trace.count()) == ("0\n", 8) and "nothing lost" in trace.stderr


@pytest.mark.parametrize(
    ("release", "faults"), [(7, []), (7.2, [OVERFLOW]), (10, [HANG]), (10.2, [])]
)
def test_doctor_names_the_same_faults(lab, builds, release, faults):
    said = lab.gpufetto("doctor", env=amd.environment(builds, release)).stdout
    lines = [line for line in said.splitlines() if "missing fix for ROCm" in line]
    assert len(lines) == len(faults) and all(map(says, lines, faults))
