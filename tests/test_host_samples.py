"""Samples of the host's threads, on real interpreters and a real kernel. Only the GPU stands in.

A busy machine takes time from any scene, and the report rightly says so. These tests therefore ask
whether a cause is found, and the GPU's tests ask whether it comes first and has the right size.
"""

import contextlib
import pathlib

import pytest
from harness import exhaustive, wait_for
from harness.downloads import conda_python
from harness.report import line_at, report
from harness.upstream import packets

VERSIONS = ["3.9", *exhaustive("3.10", "3.11", "3.12", "3.13", "3.14"), "3.15"]
# A program's scene runs in `stall`, between the launches of four steps.
STEPS = """
init()
for step in range(4):
    nvtx().push(b"step")
    launch(); stall(); launch(); sync()
    nvtx().pop()
"""
SPIN = """
def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end: pass  # spins
"""
SAMPLES = """
    SELECT slice.name, parent.name AS stall, slice.dur,
        extract_arg(slice.arg_set_id, 'debug.state') AS state,
        extract_arg(slice.arg_set_id, 'debug.system_call') AS system_call,
        extract_arg(slice.arg_set_id, 'debug.gil_holder') AS gil_holder,
        extract_arg(slice.arg_set_id, 'debug.throttled') AS throttled
    FROM slice LEFT JOIN slice parent ON parent.id = slice.parent_id
    WHERE slice.category = 'host_sample'"""


@pytest.fixture(params=VERSIONS)
def python(request):
    return conda_python(f"python-{request.param}")


def samples(trace, where="1"):
    return trace.rows(f"SELECT * FROM ({SAMPLES}) WHERE {where}")


def finding(lab, kind):
    findings = report(lab, lab.output)["findings"]
    matching = [finding for finding in findings if finding["kind"] == kind]
    assert matching, findings
    return matching[0]


def blamed_code(lab, kind):
    """Returns the text of the line that the finding of this kind has as its source."""
    return line_at(finding(lab, kind)["source"])


def test_a_stall_is_named_after_its_function_and_blamed_on_its_line(lab, python):
    trace = lab.record(lab.program(f"{SPIN}def stall(): spin(0.2)\n{STEPS}", python))
    spinning = samples(trace, "name = 'spin' AND state = 'running'")
    assert spinning and all(sample.stall for sample in samples(trace))
    (pid,) = trace.column("SELECT DISTINCT pid FROM gpufetto_work JOIN process USING (upid)")
    assert pid in {sample.gil_holder for sample in spinning}
    assert blamed_code(lab, "host_stall").endswith("# spins")


def test_a_sleep_has_its_system_call_and_a_weight_for_the_flame_graph(lab):
    scene = "def stall(): threading.Event().wait(0.3)  # waits\n"
    trace = lab.record(scene + STEPS)
    waits = samples(trace, "name = 'Condition.wait' AND state = 'sleeping'")
    assert {(wait.stall, wait.system_call) for wait in waits} == {("stall", "futex")}
    assert blamed_code(lab, "host_stall").endswith("# waits")
    assert "sleeps in `futex`" in finding(lab, "host_stall")["evidence"]
    # Trace processors before v58 skip these packets.
    weighted = [packet.stack_sample for packet in packets(lab.output.read_bytes())]
    weights = [sample.primary_weight for sample in weighted if sample.callstack_iid]
    assert {wait.dur for wait in waits} <= set(weights)


def test_a_collection_is_told_from_the_line_that_sets_it_off(lab, python):
    scene = """
import gc
kept = [[number] for number in range(1_000_000)]
def stall():
    for _ in range(3): gc.collect()  # collects
"""
    trace = lab.record(lab.program(scene + STEPS, python))
    assert samples(trace, "name = 'garbage collection'")
    assert blamed_code(lab, "garbage_collection").endswith("# collects")


def test_the_thread_that_holds_the_gil_is_blamed(lab, python):
    scene = f"""{SPIN}
sys.setswitchinterval(0.05)
holder = threading.Thread(target=spin, args=[1e9], daemon=True)
holder.start(); print(holder.native_id)
def stall():
    for _ in range(5): time.sleep(0.001)
"""
    trace = lab.record(lab.program(scene + STEPS, python))
    waits = samples(trace, "name = 'waiting for the GIL'")
    assert int(trace.stdout) in {wait.gil_holder for wait in waits}
    assert blamed_code(lab, "gil").endswith("# spins")
    assert f"the thread {int(trace.stdout)}" in finding(lab, "gil")["evidence"]


def test_an_import_in_the_loop_is_named(lab):
    for step in range(4):
        (lab.folder / f"slow{step}.py").write_text("import time; time.sleep(0.3)")
    lab.record("def stall(): __import__(f'slow{step}')\n" + STEPS)
    assert "the host is importing modules" in finding(lab, "host_stall")["evidence"]


def test_a_thread_that_shares_its_cpu_is_starved(lab):
    scene = f"""{SPIN}
import subprocess
from subprocess import DEVNULL
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
rival = "while kill -0 $PPID; do :; done"
for _ in range(3): subprocess.Popen(rival, shell=True, stdout=DEVNULL, stderr=DEVNULL)
def stall(): spin(0.1)
"""
    trace = lab.record(scene + STEPS)
    assert samples(trace, "name = 'waiting for a CPU' AND state = 'runnable'")
    starved = finding(lab, "cpu_starved")
    assert starved["source"] is None and "cgroup" not in starved["evidence"]


@pytest.fixture
def cgroup_with_quota(lab):
    """A cgroup of the test's own, which may use a fifth of a CPU."""
    root = pathlib.Path("/sys/fs/cgroup")
    if (root / "cpu/cpu.cfs_quota_us").exists():
        group, file, quota = root / "cpu" / lab.folder.name, "cpu.cfs_quota_us", "20000"
    else:
        group, file, quota = root / lab.folder.name, "cpu.max", "20000 100000"
    with contextlib.ExitStack() as cleanup:
        try:
            group.mkdir()
            cleanup.callback(group.rmdir)
            (group / file).write_text(quota)
        except OSError as error:
            pytest.skip(f"a cgroup with a CPU quota cannot be made here: {error}")
        yield group


def test_a_cgroups_quota_is_named_although_it_stops_the_sampler_too(lab, cgroup_with_quota):
    joins = f"pathlib.Path('{cgroup_with_quota}/cgroup.procs').write_text('0')"
    trace = lab.record(f"{SPIN}{joins}\ndef stall(): spin(0.1)\n{STEPS}")
    assert samples(trace, "state = 'runnable' AND throttled")
    assert "cgroup has used up its CPU quota" in finding(lab, "cpu_starved")["evidence"]


def test_a_call_that_does_not_return_is_sampled(lab):
    source = "def stuck(): launch(duration=600 * MS); sync()\ninit(); stuck()"
    assert samples(lab.record(source), "stall = 'sync' OR stall = 'call' OR stall = 'stuck'")


def test_host_samples_off_starts_no_thread(lab):
    source = "init(); launch(); time.sleep(0.2); launch(); print(thread_names())"
    for setting, is_sampled in [("host_samples=on", True), ("host_samples=off", False)]:
        trace = lab.record(source, "--set", setting)
        assert ("gpufetto-sample" in trace.stdout, bool(samples(trace))) == (is_sampled,) * 2


def test_with_stacks_off_samples_hold_nothing_of_the_source(lab):
    trace = lab.record("def stall(): time.sleep(0.1)\n" + STEPS, "--set", "stacks=off")
    assert samples(trace, "state = 'sleeping'") and not samples(trace, "gil_holder NOTNULL")
    interned = [packet.interned_data for packet in packets(lab.output.read_bytes())]
    assert not any(data.source_paths or data.function_names for data in interned)
    assert not samples(trace, "name = 'stall' OR stall = 'stall'")


def test_a_dormant_job_is_sampled_only_during_a_session(lab):
    job = lab.dormant("""
        def slow(): time.sleep(0.2)
        def work():
            while True: launch(); slow()
        init(); threading.Thread(target=work, daemon=True).start()""")

    def is_sampling():
        traces = job.do("thread_names(), open_files()")
        return "gpufetto-sample" in traces or "/schedstat" in traces

    assert not is_sampling()
    lab.gpufetto("record", "--pid", job.pid, "--duration", "1500ms", "-o", lab.output)
    assert samples(lab.load(), "name = 'slow'")
    wait_for(lambda: not is_sampling(), "the sampler to end")
