"""Who holds the GPU's memory. PyTorch's allocator is the real one, on a stand-in GPU."""

import json
import os
import platform
import signal
import struct
import textwrap

import pytest
from harness import GPUFETTO, ROOT, allocator, amd, exhaustive, nvidia
from harness.build import SOURCES, compile_c
from harness.lab import finish
from harness.late import LateRecording
from harness.memory import GIB, MIB, counter, finding, heaps, memory_kinds
from harness.report import comment_at, kinds, report
from harness.trace import LOSSES

START = "from allocator import *; start()"
TRAINING = """
    weights = torch.allocate(GIB)  # weights
    def forward():
        return [torch.allocate(64 * MIB) for _ in range(4)]  # activations
    def head():
        return torch.allocate(OUTPUT)  # output
    def train(count, kept=0):
        outputs = []
        for _ in steps(count):
            activations = forward()
            outputs.append(head())  # loop
            if not outputs[-1]: raise MemoryError
            for block in activations: torch.release(block)
            if len(outputs) > kept: torch.release(outputs.pop(0))
    OUTPUT = 32 * MIB
"""
pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the wheel is for x86-64")


@pytest.fixture(autouse=True)
def machine(monkeypatch, builds, tmp_path):
    """Gives the machine NVML, which PyTorch asks about a failure, and PyTorch's allocator."""
    (tmp_path / "nvml").write_bytes(struct.pack("6Q48x", 300_000, 1980, 0, 0, 0, 0))
    monkeypatch.setenv("SIM_NVML", str(tmp_path / "nvml"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(builds.cuda / "nvml"))
    monkeypatch.setenv("SIM_ALLOCATOR", str(allocator.allocator(builds, allocator.RELEASE)))


def source_of(*parts):
    return "\n".join([START, *map(textwrap.dedent, parts)])


def by_comment(memory):
    lines = memory["lines"]
    return {comment_at(it["source"]) if it["source"] else it["origin"]: it["bytes"] for it in lines}


def in_functions(heap):
    return {function.partition(" ")[0]: size for (function, _), size in heap.items()}


@pytest.mark.parametrize("release", [allocator.RELEASE, *exhaustive("2.16.0")])
def test_the_peak_is_pytorchs_own_and_is_divided_by_line(lab, builds, release):
    source = source_of(
        TRAINING, "train(20); print(torch.max_memory_allocated(), torch.max_memory_reserved())"
    )
    trace = lab.record(source, env={"SIM_ALLOCATOR": str(allocator.allocator(builds, release))})
    allocated, reserved = map(int, trace.stdout.split())
    assert max(counter(trace, "Allocated by PyTorch")) == allocated
    assert max(counter(trace, "Reserved by PyTorch")) == reserved
    assert max(counter(trace, "Memory allocated")) == reserved

    result = report(lab, lab.output)
    (memory,) = result["memory"]
    assert (memory["measure"], memory["peak_bytes"]) == ("pytorch", allocated)
    assert (memory["reserved_bytes"], memory["unused_bytes"]) == (reserved, reserved - allocated)
    assert by_comment(memory) == {"weights": GIB, "activations": 256 * MIB, "output": 32 * MIB}
    assert (memory["step"], memory["range"], memory["growth_bytes_per_step"]) == (0, "step", 0)
    assert not memory["is_uncertain"] and not memory_kinds(result)

    found = heaps(trace)
    assert found.keys() == {"at the peak", "at the end"}
    assert sum(found["at the peak"].values()) == allocated
    assert in_functions(found["at the peak"])["head"] == 32 * MIB
    assert found["at the end"] == {("<module>", "PyTorch"): GIB}
    times = trace.column("SELECT ts FROM heap_profile_allocation WHERE heap_name GLOB '*peak'")
    assert set(times) == {memory["ts"]}


def test_both_layouts_and_a_conversion_give_the_same_report(each):
    trace = each.record(source_of(TRAINING, "train(20)"))
    assert max(counter(trace, "Allocated by PyTorch")) == GIB + 288 * MIB
    copy = each.folder / "copy.pftrace"
    each.gpufetto("convert", each.output, "-o", copy)
    original, converted = (report(each, path)["memory"] for path in [each.output, copy])
    del original[0]["ts"], converted[0]["ts"]  # A conversion moves the trace to the wall clock.
    assert original == converted and len(original[0]["lines"]) == 3
    assert heaps(each.load(copy)) == heaps(each.load())


def test_threads_that_allocate_at_once_add_up_to_the_peak(lab):
    source = """
        def churn(seed):
            choice, blocks = random.Random(seed), []
            for _ in range(3000):
                blocks.append(torch.allocate(choice.randrange(1, 3 * MIB)))  # churn
                if len(blocks) > 50: torch.release(blocks.pop(choice.randrange(50)))
                if choice.random() < 0.02: launch(); time.sleep(0.001)
        threads = [threading.Thread(target=churn, args=[seed]) for seed in range(4)]
        [thread.start() for thread in threads]; [thread.join() for thread in threads]
        print(torch.max_memory_allocated())"""
    peak = int(lab.record(source_of(source)).stdout)
    (memory,) = report(lab, lab.output)["memory"]
    assert memory["peak_bytes"] == peak and by_comment(memory) == {"churn": peak}
    assert not memory["is_uncertain"]


def test_a_leak_gets_its_line_and_its_rate(lab):
    lab.record(source_of(TRAINING, "train(100, kept=1000)"))
    result = report(lab, lab.output)
    growth = result["findings"][0]
    assert growth["kind"] == "memory_growth" and comment_at(growth["source"]) == "output"
    assert growth["summary"].startswith("Each step keeps 32.0 MiB more memory, so the GPU will be")
    assert result["memory"][0]["growth_bytes_per_step"] == 32 * MIB


def test_a_cache_that_fills_and_then_stays_level_is_no_leak(lab):
    lab.record(source_of(TRAINING, "train(100, kept=85)"))
    assert not memory_kinds(report(lab, lab.output))


def test_a_library_that_leaks_beside_pytorch_is_named(lab):
    source = """
        for _ in steps(150, microseconds=1000):
            for _ in range(50): torch.release(torch.allocate(MIB))
            malloc(8 * MIB)"""
    lab.record(source_of(source))
    result = report(lab, lab.output)
    evidence = finding(result, "memory_growth")["evidence"]
    assert "allocated by libffi" in evidence and "(malloc)" in evidence
    assert "beside PyTorch" in evidence


def test_a_job_that_dies_of_its_leak_has_the_failure_first(lab):
    source = source_of(TRAINING, "OUTPUT = GIB; train(100, kept=1000)")
    trace = lab.record(source, status=1)
    result = report(lab, lab.output)
    failure, growth, *_ = result["findings"]
    assert (failure["kind"], growth["kind"]) == ("out_of_memory", "memory_growth")
    assert "when 1.0 GiB was asked for" in failure["summary"]
    assert comment_at(failure["source"]) == "output" and "to blame" not in failure["evidence"]
    assert "The most was held in 78.0 GiB from" in failure["evidence"]
    assert in_functions(heaps(trace)["out of memory"])["head"] == 78 * GIB
    (mark,) = trace.slices("Out of memory")
    assert trace.args(mark)["requested_bytes"] == GIB
    assert trace.args(mark)["free_bytes"] == 256 * MIB


def test_a_failure_is_written_at_once_even_behind_a_stuck_kernel(lab):
    source = """
        launch(duration=600_000 * MS); torch.allocate(GIB); torch.allocate(100 * GIB)
        wait_for(lambda: "out_of_memory" in os.popen(os.environ["REPORT"]).read())
        os.kill(os.getpid(), 9)"""
    env = {"REPORT": f"{GPUFETTO} report --json {lab.output} 2>&1"}
    trace = lab.record(source_of(source), env=env, status=-signal.SIGKILL, tolerating=LOSSES)
    assert sum(heaps(trace)["out of memory"].values()) == GIB
    assert len(trace.slices("Out of memory")) == 1


# The worker is held inside a flush, so that it cannot be the one that gets the failure out.
FAIL_WHILE_HELD = """
    train(3); time.sleep(1)
    cupti().sim_hold_flushes(1); wait_for(lambda: state().flushes_held)
    torch.allocate(90 * GIB)
    torch.allocate(100 * GIB)  # fatal
"""


@pytest.mark.parametrize(
    ("death", "status"), [("os._exit(5)", 5), ("os.kill(os.getpid(), 9)", -signal.SIGKILL)]
)
def test_a_job_that_dies_at_once_keeps_its_last_failure(each, death, status):
    trace = each.record(source_of(TRAINING, FAIL_WHILE_HELD, death), status=status)
    (mark,) = trace.slices("Out of memory")
    assert trace.args(mark)["requested_bytes"] == 100 * GIB
    assert trace.column("SELECT count() FROM process WHERE pid > 0") == [1]
    copy = each.folder / "copy.pftrace"
    each.gpufetto("convert", each.output, "-o", copy)
    for path in [each.output, copy]:
        result = report(each, path)
        failure, (memory,) = result["findings"][0], result["memory"]
        assert failure["kind"] == "out_of_memory" and comment_at(failure["source"]) == "fatal"
        assert "PyTorch had 1.0 GiB allocated" in failure["evidence"]
        assert "earlier, the most was held in 1.0 GiB from" in failure["evidence"]
        assert memory["is_uncertain"] and by_comment(memory)["activations"] == 256 * MIB


def test_a_job_that_dies_at_once_keeps_its_failure_in_a_late_session(lab):
    job = lab.dormant(source_of(TRAINING))
    record = lab.spawn(
        GPUFETTO, "record", "-o", lab.output, "--pid", job.pid, "--set", "stacks=off"
    )
    assert "gpufetto: recording " in record.stderr.readline()
    job.do("cupti().sim_hold_flushes(1), wait_for(lambda: state().flushes_held)")
    job.do("torch.allocate(100 * GIB)")
    os.kill(job.pid, signal.SIGKILL)
    finish(record)
    (failure,) = report(lab, lab.output)["findings"]
    assert failure["kind"] == "out_of_memory" and failure["source"] is None


def test_a_failure_outside_the_capture_range_stays_out_when_the_job_is_killed_later(lab):
    source = """
        train(3); torch.allocate(100 * GIB)
        flushes = state().flushes; wait_for(lambda: state().flushes > flushes + 5)
        os.kill(os.getpid(), 9)"""
    flags = ["--capture-range", "step"]
    trace = lab.record(source_of(TRAINING, source), *flags, status=-signal.SIGKILL)
    assert trace.count() >= 3 and not trace.slices("Out of memory")


def test_a_first_allocation_that_fails_is_a_finding(lab):
    lab.record("init(); assert not malloc(100 << 30)", "--set", "counters=off")
    (failure,) = report(lab, lab.output)["findings"]
    assert "more than the whole GPU has" in failure["evidence"]


def test_a_failure_does_not_hide_a_mistake_in_the_flags(lab):
    lab.record(source_of(TRAINING, "train(3); torch.allocate(100 * GIB)"))
    result = lab.gpufetto("report", "--step", "stpe", lab.output, status=None)
    assert result.returncode != 0 and "it has no range named `stpe`" in result.stderr


@pytest.mark.parametrize(
    ("scene", "cause"),
    [
        ("torch.allocate(100 * GIB)", "more than the whole GPU has"),
        ("torch.limit_to(0.1); torch.allocate(10 * GIB)", "The GPU itself had room"),
        ("take_elsewhere(70 * GIB); torch.allocate(20 * GIB)", "another process may be to blame"),
        (
            """
            torch.release(torch.allocate(78 * GIB))
            blocks = [torch.allocate(GIB) for _ in range(78)]
            for block in blocks[::2]: torch.release(block)
            torch.allocate(2 * GIB)""",
            "Fragmentation is to blame",
        ),
    ],
)
def test_the_cause_of_a_failure_is_named(lab, scene, cause):
    lab.record(source_of(scene), "--set", "counters=off")
    (failure,) = report(lab, lab.output)["findings"]
    assert failure["kind"] == "out_of_memory" and cause in failure["evidence"]


def test_another_process_is_blamed_if_nvml_lists_one(lab):
    source = """
        torch.allocate(MIB); launch(); calls = nvml_state().calls
        wait_for(lambda: nvml_state().calls > calls + 40)
        take_elsewhere(70 * GIB); torch.allocate(20 * GIB)"""
    lab.record(source_of(source), env={"SIM_PROCESSES": "2"})
    evidence = finding(report(lab, lab.output), "out_of_memory")["evidence"]
    assert evidence.startswith("Another process is to blame: 2 processes share the GPU.")


@pytest.mark.parametrize("limit", ["take_elsewhere(70 * GIB)", "torch.limit_to(1 / 8)"])
def test_retries_are_counted_as_pytorch_makes_them(lab, limit):
    source = """
        for number in steps(12):
            launch(duration=MS)
            torch.release(torch.allocate(6 * GIB + number * 100 * MIB))  # grows
        print(torch.num_alloc_retries())"""
    trace = lab.record(source_of(limit, source), env={"SIM_FREE_TAKES": "2000000"})
    assert len(trace.slices("Allocator retry")) == int(trace.stdout) == 11
    result = report(lab, lab.output)
    assert memory_kinds(result) == ["allocator_retries"]
    assert comment_at(finding(result, "allocator_retries")["source"]) == "grows"
    assert "allocation" not in kinds(result["findings"])


def test_emptying_the_cache_is_no_retry(lab):
    source = "for _ in steps(12): torch.release(torch.allocate(GIB)); torch.empty_cache()"
    trace = lab.record(source_of(source), env={"SIM_FREE_TAKES": "2000000"})
    assert len(trace.slices("cudaFree")) == 12 and not trace.slices("Allocator retry")


def test_an_emptied_cache_shows_at_once_and_other_frees_leave_it_alone(lab):
    source = """
        torch.allocate(GIB); torch.release(torch.allocate(2 * GIB)); free(malloc(GIB))
        launch(); torch.empty_cache()"""
    trace = lab.record(source_of(source))
    assert counter(trace, "Reserved by PyTorch") == [GIB, 3 * GIB, GIB]


def test_any_pool_that_frees_and_asks_again_has_retried_and_not_failed(lab):
    source = """
        init(); block = malloc(50 << 30); launch(); sync()
        assert not malloc(40 << 30); free(block); malloc(40 << 30); launch()"""
    trace = lab.record(source)
    (retry,) = trace.slices("Allocator retry")
    assert trace.args(retry)["requested_bytes"] == 40 * GIB
    assert "out_of_memory" not in kinds(report(lab, lab.output)["findings"])


def test_a_late_session_has_true_totals_and_leaves_pytorch_as_it_was(lab):
    job = lab.dormant(source_of(TRAINING, "early = torch.allocate(2 * GIB); train(1)"))
    for kept in [1000, 0]:
        assert job.do("is_hooked()") == "False"
        record = lab.spawn(GPUFETTO, "record", "-o", lab.output, "--pid", job.pid)
        assert "gpufetto: recording " in record.stderr.readline()
        assert job.do("is_hooked()") == "True"
        job.do(f"train(40, {kept})")
        record.send_signal(signal.SIGINT)
        finish(record)
        result = report(lab, lab.output)
        (memory,) = result["memory"]
        assert memory["peak_bytes"] == int(job.do("torch.max_memory_allocated()"))
        earlier = 3 * GIB + (0 if kept else 40 * 32 * MIB)
        assert by_comment(memory)["PyTorch, before the recording"] == earlier
        assert memory_kinds(result) == (["memory_growth"] if kept else [])
        assert not memory["is_uncertain"]
        job.do("wait_for(lambda: not is_hooked())")


def test_a_late_session_without_pytorch_takes_what_was_there_from_the_gpus_counter(lab):
    source = """
        def allocate():
            wait_for(lambda: state().kinds >> 49 & 1); launch(); calls = nvml_state().calls
            wait_for(lambda: nvml_state().calls > calls + 100)
            malloc(1 << 30); launch()
        init()"""
    program = lab.dormant(source)
    record = LateRecording(lab, program)
    program.do("allocate()")
    program.finish()
    record.wait()
    (memory,) = report(lab, lab.output)["memory"]
    assert (memory["peak_bytes"], memory["is_since_start"]) == (6 * GIB, False)
    assert memory["origins"][0] == {
        "origin": "the context, and allocations before the recording",
        "bytes": 5 * GIB,
    }


def test_lost_events_make_the_figures_uncertain(lab):
    source = f"""{textwrap.dedent(nvidia.HOLD_WORKER)}
launch()
with worker_held():
    for _ in range(200_000): torch.release(torch.allocate(MIB))
torch.allocate(GIB); launch()"""
    trace = lab.record(source_of(source), tolerating=LOSSES)
    assert trace.totals()["lost_thread_buffers"] > 0
    (memory,) = report(lab, lab.output)["memory"]
    assert memory["is_uncertain"] and memory["peak_bytes"] == GIB
    assert "uncertain" in lab.gpufetto("report", "--all", lab.output).stdout


def test_the_setting_turns_it_off(lab):
    trace = lab.record(source_of(TRAINING, "train(3); print(is_hooked())"), "--set", "memory=off")
    assert trace.stdout == "False\n" and not heaps(trace)
    assert not counter(trace, "Allocated by PyTorch") and counter(trace, "Memory allocated")


def test_without_stacks_no_path_is_in_the_profiles(lab):
    trace = lab.record(source_of(TRAINING, "train(3)"), "--set", "stacks=off")
    assert heaps(trace)["at the peak"] == {(None, "PyTorch"): GIB + 288 * MIB}


def test_another_allocator_is_mentioned_once_and_the_driver_is_followed(lab):
    source = "import allocator; init(); malloc(1 << 20); launch(); time.sleep(0.3)"
    trace = lab.record(source, env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    assert trace.stderr.count("cannot read `cudaMallocAsync` or a pluggable allocator") == 1
    (memory,) = report(lab, lab.output)["memory"]
    assert (memory["measure"], memory["peak_bytes"]) == ("driver", MIB)


def test_heap_profiles_go_through_traced_at_their_times(lab):
    lab.start_traced()
    job = lab.dormant(source_of(TRAINING))
    lab.wait_for_producers()
    session = lab.session()
    job.do("wait_for(is_hooked), train(3), torch.allocate(100 * GIB), time.sleep(0.3), train(1)")
    trace = session.stop().load()
    assert sum(heaps(trace)["at the peak"].values()) >= GIB + 288 * MIB
    (mark,) = trace.slices("Out of memory")
    (time,) = trace.column(
        "SELECT DISTINCT ts FROM heap_profile_allocation WHERE heap_name GLOB '*out*'"
    )
    # The clock of a heap profile advances only at the kernel's ticks.
    assert abs(time - mark.ts) < 50_000_000


def test_diff_compares_the_peaks_by_line(lab):
    paths = [lab.folder / "before.pftrace", lab.folder / "after.pftrace"]
    for path, edit in zip(paths, ["", "\n\n"], strict=True):
        lab.record(edit + source_of(TRAINING, f"OUTPUT *= {1 + 4 * len(edit)}; train(12)"))
        lab.output.rename(path)
    change = json.loads(lab.gpufetto("diff", "--json", *paths).stdout)["memory"]
    (line,) = change["lines"]
    assert change["after_bytes"] - change["before_bytes"] == 256 * MIB
    assert comment_at(line) == "output"
    assert (line["before_bytes"], line["after_bytes"]) == (32 * MIB, 288 * MIB)
    assert "went from 1.3 GiB to 1.5 GiB (+256.0 MiB)" in lab.gpufetto("diff", *paths).stdout
    assert "memory" not in lab.gpufetto("diff", paths[0], paths[0]).stdout


def test_the_page_has_the_chart_and_the_flame_graph(lab):
    lab.record(source_of(TRAINING, "train(20, kept=1000)"))
    lab.gpufetto("report", "--html", "page.html", lab.output)
    page = (lab.folder / "page.html").read_text()
    assert '<polygon class="reserved"' in page and "Memory by stack, at the peak of" in page
    assert "head (" in page and ": 640.0 MiB, 33.3%" in page


@pytest.fixture
def leaks(lab, builds):
    """A C++ program, linked as nvcc would link it."""
    lab.env["LD_LIBRARY_PATH"] += ":" + nvidia.environment(builds)["LD_LIBRARY_PATH"]
    runtime = compile_c(SOURCES / "cudart.c", lab.folder / "cudart.o", "-c", "-g0")
    source, driver = ROOT / "tests/programs/native/leaks.cpp", builds.cuda / "driver/libcuda.so.1"
    lab.run("c++", "-O2", "-g", "-Wl,--build-id", source, runtime, driver, "-o", "leaks")
    return lab.folder / "leaks"


@pytest.mark.parametrize(
    ("megabytes", "expected"), [(16, ["memory_growth"]), (2000, ["out_of_memory", "memory_growth"])]
)
def test_a_native_program_that_leaks_gets_its_function(lab, leaks, megabytes, expected):
    lab.record([leaks, 100, megabytes], status=3 if "out_of_memory" in expected else 0)
    result = report(lab, lab.output)
    assert memory_kinds(result) == expected
    assert {it["source"]["function"] for it in result["findings"][: len(expected)]} == {
        "exchange_halos"
    }
    (memory,) = result["memory"]
    assert (memory["measure"], memory["growth_bytes_per_step"]) == ("driver", megabytes * MIB)
    assert memory["origins"] == [{"origin": "leaks", "bytes": memory["peak_bytes"]}]


@pytest.mark.parametrize("megabytes", [300, 100_000])
def test_a_native_program_that_aborts_at_its_failure_gets_its_function(lab, leaks, megabytes):
    # The records that are on their way when it aborts count as lost.
    trace = lab.record([leaks, 1000, megabytes, "abort"], status=-signal.SIGABRT, tolerating=LOSSES)
    assert len(trace.slices("Out of memory")) == 1
    failure = report(lab, lab.output)["findings"][0]
    assert failure["kind"] == "out_of_memory" and "to blame" not in failure["evidence"]
    assert comment_at(failure["source"], "// ") == "the leak"


def test_a_native_stack_that_is_in_no_heap_profile_is_no_error_to_perfetto(lab, leaks):
    trace = lab.record([leaks, 100, 200])
    assert trace.slices("New stack") and not trace.problems()
    copy = lab.folder / "copy.pftrace"
    lab.gpufetto("convert", lab.output, "-o", copy)
    assert len(lab.load(copy).slices("New stack")) == len(trace.slices("New stack"))


def test_a_failure_waits_for_the_records_of_the_allocations_before_it(lab):
    source = """
        init(); launch(duration=200 * MS); malloc(70 << 30)
        assert not malloc(20 << 30); sync()"""
    lab.record(source)
    evidence = finding(report(lab, lab.output), "out_of_memory")["evidence"]
    assert "The process had 70.0 GiB allocated" in evidence and "blame" not in evidence


def test_a_few_unused_pieces_are_not_blamed_for_a_full_gpu(lab):
    source = """
        torch.allocate(77 * GIB); torch.release(torch.allocate(2 * GIB))
        blocks = [torch.allocate(128 * MIB) for _ in range(16)]
        for block in blocks[::2]: torch.release(block)
        torch.allocate(GIB)"""
    lab.record(source_of(source))
    evidence = finding(report(lab, lab.output), "out_of_memory")["evidence"]
    assert "1.0 GiB reserved but unused" in evidence and "blame" not in evidence


@pytest.mark.parametrize("major", [6, 7])
def test_hips_allocations_are_on_the_gpu_that_hip_means(lab, builds, major):
    source = """
        import hip
        hip.call("hipGetDevice"); hip.load("k")
        kept = hip.malloc(3 << 20)
        hip.free(hip.malloc(1 << 20)); hip.launch(0, gpu=1); hip.sync()
        assert not hip.malloc(1 << 40)"""
    trace = lab.record(source, env=amd.environment(builds, major) | {"HIP_VISIBLE_DEVICES": "1"})
    assert counter(trace, "Memory allocated") == [3 * MIB, 4 * MIB, 3 * MIB]
    result = report(lab, lab.output)
    (memory,) = result["memory"]
    assert (memory["gpu"], memory["peak_bytes"]) == (result["gpus"][0]["gpu"], 4 * MIB)
    assert "when 1.0 TiB was asked for" in finding(result, "out_of_memory")["summary"]
