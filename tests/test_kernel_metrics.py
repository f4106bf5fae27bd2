"""Tests `record --kernel-metrics` against a stand-in for the GPU's side of CUPTI's PM sampling.

The metrics are chosen by CUPTI's real host library, which needs no GPU.
"""

import fcntl
import json
import re
import shlex

import pytest
from harness import amd, intel, nvidia
from harness.lab import need_ftrace
from harness.late import LateRecording
from harness.report import named, report
from harness.trace import FTRACE_GAPS

TRACKS = ["Tensor pipe", "DRAM throughput", "Instruction issue", "Active SMs", "Achieved occupancy"]
# Each kernel has its microseconds, and its percentages of tensor, DRAM and issue. All but the first
# are shorter than a sample.
KERNELS = {
    "product": (610, 94, 24, 12),
    "copy": (90, 0, 91, 14),
    "misaligned": (170, 33, 4, 21),
    "plain": (40, 0, 4, 88),
}
JOB = "import signal\nfrom pm_sampling import *\ninit()\n"
FLAG = "--kernel-metrics"


def set_kernels(lab, kernels):
    (lab.folder / "runs").touch()
    lab.env["KERNELS"] = json.dumps(kernels)
    lab.env["SIM_PM_WORK"] = str(lab.folder / "runs")
    lab.env["SIM_PM_LOG"] = str(lab.folder / "reads")


@pytest.fixture(autouse=True)
def has_cuda(monkeypatch, builds):
    monkeypatch.setenv("LD_LIBRARY_PATH", nvidia.environment(builds)["LD_LIBRARY_PATH"])


@pytest.fixture
def lab(lab):
    set_kernels(lab, KERNELS)
    return lab


def counts_at_the_gpu(lab):
    """Returns how many samples the stand-in has given and dropped."""
    lines = (lab.folder / "reads").read_text().splitlines()
    return [sum(map(int, column)) for column in zip(*map(str.split, lines), strict=True)]


def assert_each_kernel_has_its_metrics(lab, path):
    rows = report(lab, path)["kernels"]
    bounds = {"product": "tensor_cores", "copy": "memory", "misaligned": "nothing"}
    for name, bound in (bounds | {"plain": "instructions"}).items():
        metrics = named(rows, name)["metrics"]
        assert metrics["bound"] == bound
        keys = ["tensor_pipe", "dram_throughput", "issue"]
        for key, truth in zip(keys, KERNELS[name][1:], strict=True):
            error = metrics[key]["error"]
            assert abs(metrics[key]["percent"] - truth) <= error < 20, (name, key)


def test_each_kernel_gets_its_own_metrics_from_samples_that_mix_them(each):
    set_kernels(each, KERNELS)
    trace = each.record(JOB + "run()", FLAG)
    tracks = trace.gpu_counters(trace.work()[0].gpu)
    assert tracks.keys() >= set(TRACKS)
    assert (max(tracks["Tensor pipe"]), max(tracks["Achieved occupancy"])) == (94, 25)
    assert_each_kernel_has_its_metrics(each, each.output)
    assert "mix in work of others" not in str(report(each, each.output)["warnings"])
    assert re.search(r"tensor cores 9\d% +product\n", each.gpufetto("report", each.output).stdout)


def test_the_nodes_of_a_graph_get_theirs_too_and_convert_keeps_them(lab):
    lab.record(JOB + "instantiate(); run(launch_as_graph)", FLAG)
    lab.gpufetto("convert", lab.output, "--layout", "track-event", "-o", "other.pftrace")
    assert_each_kernel_has_its_metrics(lab, "other.pftrace")


def test_a_job_that_stalls_between_two_launches_keeps_its_metrics(lab):
    source = """
pauses = iter([0] * 300 + [1.1])
def stall_once(runs, kernels):
    launch_each(runs, kernels[:2]); time.sleep(next(pauses, 0)); launch_each(runs, kernels[2:])
run(stall_once)"""
    lab.record(JOB + source, FLAG)
    assert_each_kernel_has_its_metrics(lab, lab.output)


def test_a_running_job_is_sampled_from_outside(lab):
    program = lab.dormant(JOB)
    recording = LateRecording(lab, program, FLAG)
    program.do("run()")
    assert program.do("'nvperf' in open('/proc/self/maps').read()") == "False"
    assert "kernel metrics: " in recording.stop()
    assert_each_kernel_has_its_metrics(lab, lab.output)


def test_sampling_ends_with_the_duration_while_the_program_runs_on(lab):
    source = """
import fcntl
def is_free():
    with open(os.environ["SIM_PM_LOG"]) as log, contextlib.suppress(BlockingIOError):
        return fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB) or True
sample_steady_gpu(); wait_for(is_free, "the counters")"""
    assert "Tensor pipe" in lab.record(JOB + source, FLAG, "--duration", "5s").gpu_counters()


def test_a_system_trace_gets_the_samples_through_traced(lab):
    need_ftrace(lab)
    trace = lab.record(JOB + "run()", FLAG, "--system", "--only-command", tolerating=FTRACE_GAPS)
    assert trace.gpu_counters().keys() >= set(TRACKS) and "2 processes" not in trace.stderr
    assert_each_kernel_has_its_metrics(lab, lab.output)


@pytest.mark.parametrize(
    ("release", "chip"),
    [("cuda-13", chip) for chip in ["GA100", "GA102", "AD102", "GH100", "GB100", "GB202"]]
    + [("cuda-12", chip) for chip in ["GA100", "GH100", "GB100"]],
)
def test_cuptis_real_host_library_fits_all_the_metrics_in_one_pass(lab, builds, release, chip):
    (library,) = (builds.cuda / release).glob("libcupti.so.*")
    flags = [FLAG, "--set", f"cupti_library={library}"]
    trace = lab.record(JOB + "sample_steady_gpu()", *flags, env={"SIM_PM_CHIP": chip})
    assert trace.gpu_counters().keys() >= set(TRACKS), trace.stderr


def test_a_metric_that_the_chip_lacks_is_named(lab):
    trace = lab.record(JOB + "sample_steady_gpu()", FLAG, env={"SIM_PM_CHIP": "TU102"})
    assert trace.gpu_counters().keys() == set(TRACKS[1:])
    assert "lack what it cannot sample: Tensor pipe\n" in trace.stderr


def test_a_later_program_is_sampled_too(lab):
    first, later = (lab.program(JOB + source) for source in ["start_sampling()", "run()"])
    # The lock is free once the sampling for the first program has ended.
    commands = [first, ["flock", lab.env["SIM_PM_LOG"], "true"], later]
    lab.record(["sh", "-c", " && ".join(shlex.join(map(str, it)) for it in commands)], FLAG)
    assert_each_kernel_has_its_metrics(lab, lab.output)


def test_the_jobs_own_cupti_serves_if_record_finds_none(lab, builds):
    env = {"LD_LIBRARY_PATH": str(builds.cuda / "driver"), "PATH": "/nowhere", "VIRTUAL_ENV": "/"}
    assert "Tensor pipe" in lab.record(JOB + "sample_steady_gpu()", FLAG, env=env).gpu_counters()


def test_samples_that_cupti_drops_in_silence_are_counted(lab):
    source = """
run(); wait_for_reads(1)
os.kill(os.getppid(), signal.SIGSTOP); time.sleep(2); os.kill(os.getppid(), signal.SIGCONT)"""
    trace = lab.record(JOB + source, FLAG)
    given, dropped = counts_at_the_gpu(lab)
    # The first sample has no true start.
    assert (
        dropped > 0 and f"kernel metrics: {given - 1} samples, and {dropped} lost" in trace.stderr
    )
    assert trace.totals()["dropped_kernel_metrics"] == dropped
    assert f"{dropped} samples of kernel metrics were lost" in str(report(lab, lab.output))
    assert_each_kernel_has_its_metrics(lab, lab.output)


def test_sampling_starts_anew_after_an_overflow(lab):
    source = JOB + "start_sampling(read_count=2); run()"
    trace = lab.record(source, FLAG, env={"SIM_PM_OVERFLOW": "2"})
    assert re.search(r"samples, and \d+ lost", trace.stderr)
    assert_each_kernel_has_its_metrics(lab, lab.output)


def test_sql_has_each_value_at_its_time_though_all_counters_end_at_zero(lab):
    trace = lab.record(JOB + "run(steps=20)", FLAG)
    assert {values[-1] for values in trace.gpu_counters().values()} == {0}
    (first, *_) = trace.work("name = 'product'")
    start = trace.value("SELECT min(ts) AS ts FROM gpufetto_counter WHERE value > 0")
    # The first kernel starts within the first sample that has any activity. A sample lasts 250 us,
    # and the two clocks may differ by 5 us.
    assert -255_000 < start - first.ts < 5_000


def test_an_idle_gpu_adds_nothing_to_the_trace(lab):
    # An idle GPU still uses its memory a little.
    trace = lab.record(JOB + "sample_steady_gpu((0, 0.25, 0), read_count=3)", FLAG)
    assert counts_at_the_gpu(lab)[0] > 1000 and len(trace.gpu_counters().get("Active SMs", [])) < 3


def refusal(lab, source, env):
    """Returns all that `record` says of kernel metrics, for a job that waits for the first line."""
    record = lab.spawn(*lab.record_command(source, FLAG), env=env)
    first = next(line for line in record.stderr if "kernel metrics" in line)
    record.stdin.close()
    said = [first, *(line for line in record.stderr if "kernel metrics" in line)]
    assert record.wait() == 0 and [work.name for work in lab.load().work()] == ["k", "later"]
    return said


@pytest.mark.parametrize(
    ("error", "fix"),
    [(35, "NVreg_RestrictProfilingToAdminUsers=0"), (43, "MIG"), (None, "dcgmi profile --pause")],
)
def test_a_refusal_is_told_with_its_fix_and_the_rest_is_recorded(lab, error, fix):
    with open(lab.folder / "reads", "w") as counters:
        fcntl.flock(counters, fcntl.LOCK_EX)
        source = "init(); launch(); sys.stdin.read(); launch('later')"
        (line,) = refusal(lab, source, {"SIM_PM_REFUSAL": str(error or 0)})
    assert re.search(r"kernel metrics of GPU \d are left out", line) and fix in line
    assert fix in str(lab.load().notices())


@pytest.mark.parametrize(("vendor", "name"), [(amd, "AMD"), (intel, "Intel")])
def test_other_vendors_are_told_to_be_unsupported(lab, builds, vendor, name):
    source = f"""
        import {name.lower()} as gpu
        gpu.start(); gpu.launch("k", MS); gpu.wait()
        sys.stdin.read(); gpu.launch("later", MS); gpu.wait()"""
    (line,) = refusal(lab, source, vendor.environment(builds))
    assert f"kernel metrics are left out: they are not supported on {name}'s GPUs" in line


def test_work_of_another_process_is_told(lab):
    lab.record(JOB + "run(launch_beside_another_process, steps=200)", FLAG)
    assert "ran work that is not in the trace" in str(report(lab, lab.output)["warnings"])


def test_diff_says_what_bounds_a_kernel_before_and_after(lab):
    lab.record(JOB + "run()", FLAG)
    lab.output.rename(lab.folder / "before.pftrace")
    set_kernels(lab, KERNELS | {"misaligned": (170, 90, 20, 12)})
    lab.record(JOB + "run()", FLAG)
    result = json.loads(lab.gpufetto("diff", "--json", "before.pftrace", lab.output).stdout)
    (change,) = [row for row in result["bounds"] if row["kernel"]]
    verdicts = [change[side]["bound"] for side in ["before", "after"]]
    assert (change["kernel"], verdicts) == ("misaligned", ["nothing", "tensor_cores"])
    text = lab.gpufetto("diff", "before.pftrace", lab.output).stdout
    shares = re.search(r"nothing \((\d+)%\) +tensor cores (\d+)% +misaligned\n", text).groups()
    assert [int(share) for share in shares] == pytest.approx([33, 90], abs=5)


@pytest.mark.parametrize(
    ("flags", "why"),
    [([f"{FLAG}=1us"], "from 50us to 100ms"), ([FLAG, "--set", "counters=off"], "counters=off")],
)
def test_flags_that_cannot_work_are_refused_before_the_program_starts(lab, flags, why):
    result = lab.run(*lab.record_command("print('ran')", *flags), status=None)
    assert result.returncode != 0 and why in result.stderr and not result.stdout
