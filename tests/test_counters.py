"""Tests the GPU counters against stand-ins for NVML, amdgpu's files and Sysman."""

import textwrap

import pytest
from harness import GPUFETTO, amd, intel, nvidia
from harness.lab import need_ftrace
from harness.late import LateRecording
from harness.machine import AMD, Machine
from harness.report import kinds, report
from harness.trace import FTRACE_GAPS

OFTEN = ["--set", "counter_interval=10ms"]
# A round makes at most ten calls.
ROUNDS = """
def rounds(count):
    calls = nvml_state().calls; wait_for(lambda: nvml_state().calls > calls + 10 * count)
"""
SAMPLED = ROUNDS + "init(); launch(); rounds(20)\n"
OWN_NVML = """
def count_gpus():
    count = c.c_uint()
    return nvml().nvmlDeviceGetCount_v2(c.byref(count)) or f"{count.value} GPUs"
def has_nvml():
    return "libnvidia-ml" in open("/proc/self/maps").read()
def fork_and_start_nvml():
    import signal
    if not (child := os.fork()):
        nvml_state().call_nanos = 0; signal.alarm(20); os._exit(nvml().nvmlInit_v2())
    return os.waitpid(child, 0)[1]
"""
UNINITIALIZED = 1
SAMPLER_STARTED = "wait_for(lambda: 'gpufetto-poller' in thread_names(os.getppid()))"
H100 = {
    ("Power", "W", 300),
    ("Clock", "Hz", 1980e6),
    ("Memory clock", "Hz", 2619e6),
    ("Temperature", "C", 61),
    ("Throttled by power", "%", 0),
    ("Throttled by heat", "%", 0),
    ("Throttled by hardware", "%", 0),
    ("Memory in use", "B", 5 << 30),
    ("Processes", "", 1),
    ("Busy", "%", 97),
    ("SM activity", "%", 90),
    ("Tensor core activity", "%", 0),
    ("DRAM activity", "%", 30),
    ("PCIe sent", "B/s", 2 << 20),
    ("PCIe received", "B/s", 8 << 20),
    ("NVLink sent", "B/s", 1 << 30),
    ("NVLink received", "B/s", 512 << 20),
}


@pytest.fixture(autouse=True)
def has_nvml(monkeypatch, builds, tmp_path):
    for name, value in nvidia.with_nvml(builds, tmp_path).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def sampling_itself(lab):
    """Returns a program and its session of traced, in which no `record` samples for it."""
    lab.start_traced()
    program = lab.dormant(ROUNDS + OWN_NVML + "init()")
    lab.wait_for_producers()
    session = lab.session(lab.config("counter_interval=10ms"))
    program.do("launch(), rounds(2)")
    assert program.do("nvml_state().last_caller") == str(program.pid)
    return program, session


def distinct(trace):
    return set(trace.tuples("SELECT DISTINCT name, unit, value FROM gpufetto_counter"))


def samples(trace):
    """Returns all samples, with their times measured from the start of the first kernel."""
    origin = trace.work()[0].ts
    columns = f"ts - {origin} AS time, gpu, name, unit, value"
    return sorted(trace.tuples(f"SELECT {columns} FROM gpufetto_counter"))


def left_out(text):
    return [line for line in text.splitlines() if "counters are left out" in line]


def test_each_counter_has_its_unit_and_lies_beside_the_gpu_that_is_used(each):
    trace = each.record(SAMPLED + "assert nvml_state().early_samples == 0", *OFTEN)
    assert distinct(trace) == H100 and not left_out(trace.stderr)
    assert trace.column("SELECT DISTINCT gpu FROM gpufetto_counter") == [trace.work()[0].gpu]


def test_the_gpu_is_found_by_its_address_and_not_by_its_ordinal(lab):
    trace = lab.record(SAMPLED, *OFTEN, env={"CUDA_VISIBLE_DEVICES": "1"})
    assert set(trace.gpu_counters(trace.work()[0].gpu)["Power"]) == {600}


def test_convert_keeps_the_samples_from_either_layout(each):
    before = samples(each.record(SAMPLED, *OFTEN))
    other = "gpu" if each.layout == "track-event" else "track-event"
    each.gpufetto("convert", each.output, "--layout", other, "-o", "other.pftrace")
    each.gpufetto(
        "convert", "other.pftrace", "--layout", each.layout or "gpu", "-o", "back.pftrace"
    )
    assert before and samples(each.load(each.folder / "back.pftrace")) == before


@pytest.mark.parametrize("through", ["record", "traced"])
def test_one_rank_samples_a_shared_gpu_and_another_takes_over(each, through):
    each.start_traced()
    ranks = [each.dormant(ROUNDS + "nvml_state().milliwatts = 1000; init()") for _ in range(2)]
    each.wait_for_producers(2)
    if through == "record":
        flags = [*each.layout_flags, "--pid", ranks[0].pid, "--pid", ranks[1].pid, *OFTEN]
        record = each.spawn(GPUFETTO, "record", "-o", each.output, *flags)
        assert "recording 2 processes" in record.stderr.readline()
        samplers = f"thread_names({record.pid}).count('gpufetto-poller') == 2"
    else:
        session = each.session(each.config("counter_interval=10ms"))
        samplers = "'gpufetto-poller' in thread_names()"
    ranks[0].do("launch(), rounds(3)")
    ranks[1].do(f"launch(), wait_for(lambda: {samplers})")
    ranks[0].do("rounds(10)")
    assert ranks[1].do("nvml_state().users") == "1"
    ranks[0].finish()
    ranks[1].do("setattr(nvml_state(), 'milliwatts', 2000), rounds(5)")
    ranks[1].finish()
    if through == "record":
        assert record.wait() == 0
        trace = each.load()
    else:
        each.wait_for_producers_to_leave()
        trace = session.stop().load()
    power = trace.gpu_counters()["Power"]
    assert set(power) == {1, 2} and power == sorted(power)


def test_counters_off_leaves_nvml_alone(lab):
    wait = "n = state().flushes; wait_for(lambda: state().flushes > n + 3)"
    source = f"init(); launch(); {wait}; assert nvml_state().calls == 0"
    trace = lab.record(source, "--set", "counters=off")
    assert trace.count() == 1 and trace.gpu_counters() == {} and not left_out(trace.stderr)


@pytest.mark.parametrize("how", ["a command", "--pid", "--system"])
def test_record_samples_so_that_the_job_never_loads_nvml_and_finds_it_as_nccl_needs(lab, how):
    source = ROUNDS + OWN_NVML + "init()"
    if how == "--pid":
        program = lab.dormant(source)
        record = LateRecording(lab, program).process
    else:
        flags = []
        if how == "--system":
            need_ftrace(lab)
            flags = ["--system"]
        program = lab.dormant(source, under=lab.record_command([], *flags))
        record = program.process
    program.do("launch(), rounds(2)")
    assert program.do("nvml_state().last_caller, has_nvml()") == f"({record.pid}, False)"
    assert program.do("nvml().nvmlInit_v2(), count_gpus()") == "(0, '2 GPUs')"
    program.finish()
    assert record.wait() == 0 and lab.load(tolerating=FTRACE_GAPS).gpu_counters()["Power"]


def test_a_job_that_samples_itself_finds_nvml_untouched(sampling_itself):
    program, session = sampling_itself
    assert program.do("has_nvml(), count_gpus()") == f"(False, {UNINITIALIZED})"
    assert program.do("nvml().nvmlInit_v2(), count_gpus()") == "(0, '2 GPUs')"
    program.do("nvml().nvmlShutdown(), setattr(nvml_state(), 'milliwatts', 7000), rounds(3)")
    assert 7 in session.stop().load().gpu_counters()["Power"]


def test_a_job_that_is_linked_with_nvml_finds_it_untouched(lab):
    lab.start_traced()
    program = lab.dormant(ROUNDS + OWN_NVML + "init()", env={"LD_PRELOAD": "libnvidia-ml.so.1"})
    lab.wait_for_producers()
    session = lab.session(lab.config("counter_interval=10ms"))
    program.do("launch(), rounds(2)")
    assert program.do("has_nvml(), count_gpus()") == f"(True, {UNINITIALIZED})"
    assert 300 in session.stop().load().gpu_counters()["Power"]


def test_a_child_that_is_forked_during_a_slow_call_can_use_nvml(sampling_itself):
    program, _ = sampling_itself
    program.do("nvml(), setattr(nvml_state(), 'call_nanos', 1500 * MS), time.sleep(0.1)")
    assert program.do("fork_and_start_nvml()") == "0"


def test_an_interval_that_would_load_the_driver_is_refused(lab):
    result = lab.gpufetto("record", "--set", "counter_interval=1ms", "true", status=2)
    assert "the shortest is 10ms" in result.stderr


def test_each_session_lets_its_thread_go_and_all_share_one_initialization_of_nvml(lab):
    lab.start_traced()
    program = lab.dormant(ROUNDS + "init()")
    lab.wait_for_producers()
    for _ in range(3):
        session = lab.session()
        # Perfetto v55 loses each counter's first value.
        program.do("launch(), rounds(3)")
        assert session.stop().load().gpu_counters()["Power"]
        program.do("wait_for(lambda: 'gpufetto-poller' not in thread_names())")
        assert program.do("nvml_state().users") == "1"


def test_sessions_that_overlap_take_turns_with_nvml(lab, sampling_itself):
    program, first = sampling_itself
    # A sample now outlasts the interval, so each session's thread always wants to be in one.
    program.do("setattr(nvml_state(), 'sample_nanos', 200 * MS)")
    second = lab.session(lab.config("counter_interval=10ms"))
    program.do("launch(), wait_for(lambda: thread_names().count('gpufetto-poller') == 2)")
    program.do("rounds(8)")
    for session in (first, second):
        assert 90 in session.stop().load().gpu_counters()["SM activity"]


def test_what_is_not_supported_or_not_permitted_gets_one_notice(lab):
    source = "nvml_state().has_gpm = 0; nvml_state().memory_status = 4" + SAMPLED
    trace = lab.record(source, *OFTEN)
    (notice,) = left_out(trace.stderr)
    assert "Memory in use (not permitted); SM activity, " in notice and "(not supported)" in notice
    assert trace.notices().count("counters are left out") == 1
    assert len(trace.gpu_counters()) == len(H100) - 8


def test_without_nvml_the_rest_is_recorded(lab):
    source = f"init(); launch(); {SAMPLER_STARTED}; time.sleep(1)"
    trace = lab.record(source, env={"LD_LIBRARY_PATH": ""})
    (notice,) = left_out(trace.stderr)
    assert "libnvidia-ml.so.1 was not found" in notice and trace.count() == 1


def test_a_capture_range_has_only_its_own_samples(lab):
    source = """
        n = nvtx(); init(); n.push(b"wanted"); launch(); rounds(3); n.pop()
        nvml_state().milliwatts = 1000; rounds(3)"""
    trace = lab.record(ROUNDS + textwrap.dedent(source), *OFTEN, "--capture-range", "wanted")
    wanted, times = trace.slices("wanted")[0], trace.column("SELECT ts FROM gpufetto_counter")
    assert times and wanted.ts <= min(times) and max(times) <= wanted.ts + wanted.dur


def test_an_exit_never_falls_into_a_call_of_nvml(sampling_itself):
    program, _ = sampling_itself
    program.do("setattr(nvml_state(), 'call_nanos', 30 * MS), rounds(1)")
    assert "panicked" not in program.finish(status=0).stderr


def steps(lab, **values):
    source = f"""
        for key, value in {values}.items(): setattr(nvml_state(), key, value)
        n = nvtx(); init(); launch(); rounds(2)
        for _ in range(12):
            n.push(b"step"); launch("gemm", duration=40 * MS); sync(); n.pop()
        rounds(2)"""
    lab.record(ROUNDS + textwrap.dedent(source), *OFTEN)
    return report(lab, lab.output, "--step", "step")


def test_report_gives_means_and_the_energy_of_a_step(each):
    result = steps(each, tensor_percent=55, reasons=0x1)
    (means,), (times,) = result["counters"], result["steps"]
    expected = {"power_w": 300, "clock_hz": 1980e6, "tensor_percent": 55, "temperature_c": 61}
    assert {key: means[key] for key in expected} == pytest.approx(expected)
    assert 300 * 0.04 <= means["energy_j"] <= 300 * times["max_ns"] / 1e9
    assert "throttled" not in kinds(result["findings"])
    text = each.gpufetto("report", "--all", each.output, "--step", "step").stdout
    assert "300 W" in text and "1980 MHz" in text and "55%" in text
    assert means["nvlink_sent_bytes_per_s"] == pytest.approx(1 << 30) and "NVLink" in text


@pytest.mark.parametrize("reasons, cause", [(0x4, "power limit"), (0x48, "temperature")])
def test_report_finds_throttling_and_what_it_costs(lab, reasons, cause):
    findings = steps(lab, megahertz=990, reasons=reasons)["findings"]
    (finding,) = [found for found in findings if found["kind"] == "throttled"]
    assert f"throttled by its {cause} 100% of the time" in finding["summary"]
    assert "990 MHz, of 1980 MHz" in finding["evidence"]
    assert finding["cost_ns"] == pytest.approx(20e6, rel=0.01)


def test_a_power_limit_that_costs_little_is_no_finding(lab):
    result = steps(lab, megahertz=1950, reasons=0x4)
    assert result["counters"][0]["throttled_by_power_percent"] == pytest.approx(100)
    assert "throttled" not in kinds(result["findings"])


def program_for(vendor):
    return f"""
        import {vendor} as gpu
        gpu.start(); gpu.launch("k", MS); gpu.wait()
        {SAMPLER_STARTED}; time.sleep(1)
        gpu.launch("later", MS); gpu.wait()"""


def test_amd_counters_come_from_the_drivers_files(lab, builds):
    # The files are named and scaled as in the kernel's Documentation/gpu/amdgpu/thermal.rst.
    files = {
        "hwmon/hwmon4/power1_average": 410_000_000,
        "hwmon/hwmon4/freq1_input": 2_100_000_000,
        "hwmon/hwmon4/temp1_input": 40_000,
        "hwmon/hwmon4/temp2_input": 72_000,
        "mem_info_vram_used": 1 << 30,
        "gpu_busy_percent": 88,
        "mem_busy_percent": 12,
    }
    machine = Machine(lab)
    machine.add_card(AMD, 5, **files)
    command = machine.command(*lab.record_command(program_for("amd"), *OFTEN))
    stderr = lab.run(*command, env=amd.environment(builds)).stderr
    trace = lab.load()
    assert {name: values[0] for name, values in trace.gpu_counters().items()} == pytest.approx(
        {
            "Power": 410,
            "Clock": 2100e6,
            "Temperature": 72,
            "Memory in use": 1 << 30,
            "Busy": 88,
            "DRAM activity": 12,
        }
    )
    assert "Memory clock (not supported)" in stderr


def test_intel_counters_come_from_sysman_through_the_real_loader(lab, builds):
    trace = lab.record(program_for("intel"), *OFTEN, env=intel.environment(builds))
    assert {name: values[0] for name, values in trace.gpu_counters().items()} == pytest.approx(
        {
            "Power": 250,
            "Busy": 50,
            "Clock": 1600e6,
            "Memory clock": 3200e6,
            "Throttled by power": 0,
            "Throttled by heat": 100,
            "Throttled by hardware": 0,
            "Memory in use": 6 << 30,
        },
        rel=0.01,
    )
    assert "Temperature (not permitted)" in trace.stderr
    assert [work.name for work in trace.work()] == ["k", "later"]


@pytest.mark.parametrize(
    ("env", "is_sampled"),
    [
        ({}, False),
        ({"GPUFETTO_SETTINGS": "counters=on"}, True),
        ({"GPUFETTO_SETTINGS": "counters=on", "ZES_ENABLE_SYSMAN": "1"}, False),
    ],
)
def test_sysman_is_started_in_a_job_only_if_that_asks_for_it(lab, builds, env, is_sampled):
    lab.start_traced()
    program = lab.dormant("import intel; intel.start()", env=intel.environment(builds) | env)
    lab.wait_for_producers()
    session = lab.session(lab.config("counter_interval=10ms"))
    program.do("intel.launch('k', MS), intel.wait()")
    program.do("wait_for(lambda: 'gpufetto-poller' in thread_names()), time.sleep(1)")
    trace = session.stop().load()
    assert trace.count() == 1 and ("Power" in trace.gpu_counters()) == is_sampled
    assert ("started with counters=on" in trace.notices()) != is_sampled


def test_a_gpu_that_nvml_does_not_know_by_its_address_is_found_by_its_uuid(lab):
    source = ROUNDS + "init(); launch(device=1); rounds(5)"
    trace = lab.record(source, *OFTEN, env={"SIM_NO_ADDRESSES": "1"})
    assert set(trace.gpu_counters()["Power"]) == {600}
