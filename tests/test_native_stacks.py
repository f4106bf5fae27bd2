"""Native stacks, of C, C++ and Rust programs. Only the GPU and its runtime stand in."""

import os
import platform
import random
import re
import shutil

import pytest
from harness import GPUFETTO, ROOT, nvidia
from harness.build import SOURCES, compile_c
from harness.lab import Puppet, need_ftrace
from harness.report import report
from harness.server import Server
from harness.trace import FTRACE_GAPS

PROGRAMS = ROOT / "tests/programs/native"
SOLVER = PROGRAMS / "solver.cpp"
STEPS = 40
OUTER = "(outer frames)"
x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="it has x86-64's machine code")


@pytest.fixture
def build(lab, builds):
    """Compiles a program and links it as nvcc would, with the runtime inside it."""
    lab.env |= nvidia.environment(builds)
    runtime = compile_c(SOURCES / "cudart.c", lab.folder / "cudart.o", "-c", "-g0")

    def built(source, *flags):
        compiler, output = "c++" if source.suffix == ".cpp" else "cc", lab.folder / source.stem
        driver = builds.cuda / "driver/libcuda.so.1"
        lab.run(compiler, "-O2", "-Wl,--build-id", *flags, source, runtime, driver, "-o", output)
        return output

    return built


def line_of(comment, source=SOLVER):
    (line,) = [n for n, text in enumerate(source.read_text().splitlines(), 1) if comment in text]
    return line


def perfettos_stacks(trace, call):
    """For each such call, its frames from the outermost, with the names that the UI shows."""
    sites = {}
    for row in trace.rows("""
        SELECT site.id, parent_id, coalesce(symbol.name, frame.name) AS function,
            mapping.name AS module, source_file AS file, line_number AS line
        FROM stack_profile_callsite site
        JOIN stack_profile_frame frame ON frame.id = frame_id
        JOIN stack_profile_mapping mapping ON mapping.id = frame.mapping
        LEFT JOIN stack_profile_symbol symbol USING (symbol_set_id)
        ORDER BY site.id, symbol.id DESC"""):
        sites.setdefault(row.id, []).append(row)

    def frames(site):
        return [] if site is None else frames(sites[site][0].parent_id) + sites[site]

    return [
        frames(site)
        for site in trace.column(f"""
            SELECT callsite_id FROM slice
            LEFT JOIN __intrinsic_track_event_callstacks stack ON stack.slice_id = slice.id
            WHERE name = '{call}' ORDER BY ts""")
    ]


def functions(frames, module):
    return [frame.function for frame in frames if frame.module == str(module)]


def stray_line(lab, path=None):
    """The function, the file and the line to which the report ascribes the synchronizations."""
    (source,) = [it for it in report(lab, path or lab.output)["stacks"] if it["syncs"]]
    return source["function"], source["file"], source["line"]


def synchronization_finding(lab):
    findings = report(lab, lab.output)["findings"]
    (finding,) = [it for it in findings if it["kind"] == "synchronization"]
    return finding


STRAY = ("check_errors", str(SOLVER), line_of("the stray synchronization"))


def test_open_and_annotate_give_a_kernel_the_line_that_the_recording_could_not_know(lab, build):
    recorded = lab.record([build(SOLVER, "-g"), STEPS])
    assert recorded.count("source_line IS NOT NULL") == 0
    annotated = lab.folder / "annotated.pftrace"
    lab.gpufetto("convert", lab.output, "--annotate", "-o", annotated)
    expected = f"native/solver.cpp:{line_of('the inlined launch')} (grid::smooth<float>)"
    for trace in [Server(lab, lab.output).load(), lab.load(annotated)]:
        assert trace.work("kind = 'kernel'")[-1].source_line == expected


@pytest.mark.parametrize("flags", ["-g", "-g -O0 -no-pie", "-gdwarf-4 -gz"])
def test_debug_information_gives_lines_and_inlined_functions(lab, build, flags):
    program = build(SOLVER, *flags.split())
    trace = lab.record([program, STEPS])
    program.unlink()

    waits = perfettos_stacks(trace, "cudaDeviceSynchronize")
    assert len(waits) == STEPS and all(frames == waits[0] for frames in waits)
    own = functions(waits[0], program)
    assert own[:2] == ["_start", "main"] and own[-3:] == [
        "grid::step",
        "check_errors",
        "cudaDeviceSynchronize",
    ]
    assert [(it.function, it.file, it.line) for it in waits[0]].count(STRAY) == 1
    modules = {os.path.basename(frame.module) for frame in waits[0]}
    assert modules == {"solver", "libc.so.6", "libcuda.so.1"}
    last_launch = perfettos_stacks(trace, "cudaLaunchKernel")[-1]
    assert [(it.function, it.line) for it in last_launch if it.function.startswith("grid::")] == [
        ("grid::step", line_of("the call that is inlined")),
        ("grid::smooth<float>", line_of("the inlined launch")),
    ]

    lines = report(lab, lab.output)["stacks"]
    assert {(it["function"], it["line"]): it["launches"] for it in lines if it["launches"] > 1} == {
        ("grid::step", line_of("the launch through a stub")): STEPS,
        ("grid::smooth<float>", line_of("the inlined launch")): STEPS,
    }
    assert stray_line(lab) == STRAY
    words = f"native/solver.cpp:{STRAY[2]} (check_errors)"
    assert words in synchronization_finding(lab)["evidence"]


def test_a_symbol_table_gives_functions_and_no_lines(lab, build):
    program = build(SOLVER)
    trace = lab.record([program, STEPS])
    frames = perfettos_stacks(trace, "cudaDeviceSynchronize")[0]
    assert [(it.file, it.line) for it in frames if it.function == "check_errors"] == [(None, None)]
    assert stray_line(lab) == ("check_errors", str(program), 0)
    assert "check_errors in solver" in synchronization_finding(lab)["evidence"]
    lab.gpufetto("report", lab.output, "--folded", "folded")
    folded = (lab.folder / "folded").read_text()
    assert f";grid::step ({program});relax " in folded and "libcuda" not in folded


def test_a_stripped_program_gives_offsets_that_its_original_can_name(lab, build):
    # This function is then the nearest symbol to cudaDeviceSynchronize, which it does not cover.
    program = build(SOLVER, "-g", "-Wl,--export-dynamic-symbol=cudaLaunchKernel")
    original = shutil.copy(program, lab.folder / "original")
    lab.run("strip", program)
    trace = lab.record([program, STEPS])
    own = functions(perfettos_stacks(trace, "cudaDeviceSynchronize")[0], program)
    assert all(name.startswith("solver+0x") for name in own)
    assert "cudaLaunchKernel" in functions(perfettos_stacks(trace, "cudaLaunchKernel")[0], program)
    function, file, line = stray_line(lab)
    assert (function, file, line) == (own[-2], str(program), 0)
    place = lab.run("addr2line", "-e", original, function.removeprefix("solver+")).stdout
    assert place.split()[0] == f"{SOLVER}:{STRAY[2]}"
    assert f" {function}." in synchronization_finding(lab)["evidence"]
    os.replace(original, program)
    assert stray_line(lab) == STRAY


def test_stacks_can_be_turned_off(lab, build):
    trace = lab.record([build(SOLVER), 2], "--set", "stacks=off")
    assert perfettos_stacks(trace, "cudaDeviceSynchronize") == [[], []]


def test_an_older_perfetto_finds_no_error_and_convert_can_give_the_names_to_a_newer(
    each, lab, build
):
    program = build(SOLVER, "-g")
    each.env |= {"LD_LIBRARY_PATH": lab.env["LD_LIBRARY_PATH"]}
    each.record([program, 2])
    program.unlink()
    assert stray_line(each) == STRAY
    each.gpufetto("convert", each.output, "-o", "kept.pftrace")
    each.load(each.folder / "kept.pftrace")
    lab.gpufetto("convert", each.folder / "kept.pftrace", "--layout", "gpu", "-o", lab.output)
    frames = perfettos_stacks(lab.load(), "cudaDeviceSynchronize")[0]
    assert "check_errors" in functions(frames, program)


def record_without_record(lab, program):
    """Has `traced` record the program, so that nothing names its addresses."""
    lab.start_traced()
    session = lab.session()
    lab.gpufetto("run", "--", program, STEPS)
    lab.wait_for_producers_to_leave()
    return session.stop().path


def test_a_trace_without_names_gets_them_from_the_same_build_only(lab, build):
    program = build(SOLVER, "-g")
    unnamed = record_without_record(lab, program)
    assert lab.load(unnamed).value("SELECT count() AS n FROM stack_profile_symbol") == 0
    assert stray_line(lab, unnamed) == STRAY
    lab.gpufetto("convert", unnamed, "-o", lab.output)
    build(SOLVER, "-g", "-O1")
    assert stray_line(lab, unnamed)[0].startswith("solver+0x")
    assert stray_line(lab) == STRAY
    frames = perfettos_stacks(lab.load(), "cudaDeviceSynchronize")[0]
    assert "check_errors" in functions(frames, program)


def test_a_program_without_a_build_id_is_named_only_by_record(lab, build):
    program = build(SOLVER, "-g", "-Wl,--build-id=none")
    assert stray_line(lab, record_without_record(lab, program))[0].startswith("solver+0x")
    trace = lab.record([program, 2])
    assert "check_errors" in functions(perfettos_stacks(trace, "cudaDeviceSynchronize")[0], program)
    assert stray_line(lab) == STRAY


def test_whatever_is_at_a_modules_path_does_no_harm(lab, build):
    program = build(SOLVER, "-g")
    unnamed, whole = record_without_record(lab, program), program.read_bytes()
    for make in [
        os.mkfifo,
        lambda path: path.symlink_to("/dev/zero"),
        lambda path: path.symlink_to(path),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(whole[: len(whole) // 2]),
    ]:
        program.unlink()
        make(program)
        assert stray_line(lab, unnamed)[0].startswith("solver+0x")
    # The build id is in the first page, and stays as it is.
    chance = random.Random(1)
    for _ in range(20):
        damaged = bytearray(whole)
        for _ in range(300):
            damaged[chance.randrange(4096, len(whole))] = chance.choice([0, 1, 0x7F, 0xFF])
        program.write_bytes(damaged)
        assert report(lab, unnamed)["kernels"][0]["count"] == STEPS


def test_a_cut_trace_names_only_the_addresses_that_it_has(lab, build):
    program = build(SOLVER, "-g")
    whole = lab.record([program, 400])
    program.unlink()
    lab.gpufetto("convert", lab.output, "--from", "100ms", "-o", "cut.pftrace")
    count = "SELECT count() AS n FROM stack_profile_symbol"
    assert 0 < lab.load(lab.folder / "cut.pftrace").value(count) < whole.value(count)
    assert stray_line(lab, "cut.pftrace") == STRAY


def test_a_trace_at_its_size_limit_has_its_names(lab, build):
    program = build(SOLVER, "-g")
    said = lab.record([program, 4000], "--max-size", "256K", "--no-compress").stderr
    program.unlink()
    assert "--max-size was reached" in said and lab.output.stat().st_size <= 256 << 10
    assert stray_line(lab) == STRAY


def test_record_system_stores_the_names(lab, build):
    need_ftrace(lab)
    program = build(SOLVER, "-g")
    trace = lab.record([program, 2], "--system", tolerating=FTRACE_GAPS)
    program.unlink()
    assert "check_errors" in functions(perfettos_stacks(trace, "cudaDeviceSynchronize")[0], program)
    assert stray_line(lab) == STRAY


@pytest.mark.parametrize("place", ["deleted", "in another mount namespace"])
def test_a_running_job_is_named_although_its_path_leads_nowhere(lab, build, place):
    program = build(SOLVER, "-g")
    command = [GPUFETTO, "run", "--", program, "-1"]
    if place != "deleted":
        lab.need_namespaces()
        (lab.folder / "inside").mkdir()
        script = f"mount -t tmpfs none inside && mv {program} inside && exec $@"
        command[3] = "inside/solver"
        command = ["unshare", "--mount", "sh", "-c", script, "sh", *command]
    job = Puppet(lab.spawn(*command))
    program.unlink(missing_ok=True)
    lab.gpufetto("record", "-o", lab.output, "--pid", job.pid, "--duration", "300ms")
    assert stray_line(lab) == STRAY


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("aligned", ["_start", "main", "aligned", "launch"]),
        ("thread", ["on_thread", "launch"]),
        ("handler", [OUTER, "on_signal", "launch"]),
        ("autograd", []),
        ("coroutine", []),
        ("alternate", []),
        pytest.param("wrong", [OUTER, "with_wrong_rules", "launch"], marks=x86_only),
        pytest.param("generated", [OUTER, "launch"], marks=x86_only),
    ],
)
def test_a_walk_goes_as_far_as_is_certain(lab, build, case, expected):
    program = build(PROGRAMS / "odd_stacks.c")
    _, frames = perfettos_stacks(lab.record([program, case]), "cudaLaunchKernel")
    own = [it.function for it in frames if it.module == str(program) or it.function == OUTER]
    assert own[:-2] == expected and bool(frames) == bool(expected)


def test_stacks_of_one_depth_and_frames_of_varying_size_stay_apart(lab, build):
    program = build(PROGRAMS / "odd_stacks.c")
    _, *launches = perfettos_stacks(lab.record([program, "twins"]), "cudaLaunchKernel")
    callers = [*(f"twin_{number}" for number in range(12)), "aligned"] * 6
    assert [functions(frames, program)[:-2] for frames in launches] == [
        ["_start", "main", "run_twins", caller, "launch"] for caller in callers
    ]


def test_a_deep_stack_keeps_its_inner_frames(lab, build):
    program = build(PROGRAMS / "odd_stacks.c")
    _, frames = perfettos_stacks(lab.record([program, "deep"]), "cudaLaunchKernel")
    assert frames[0].function == OUTER and 200 < len(frames) <= 257
    assert set(functions(frames, program)[:-3]) == {"recurse"}


def test_a_library_that_takes_anothers_addresses_gets_its_own_names(lab, build):
    program = build(PROGRAMS / "odd_stacks.c", "-rdynamic")
    names = ["first", "other", "first"]
    paths = [
        compile_c(PROGRAMS / "plugin.c", lab.folder / f"{name}.so", f"-DFUNCTION={name}")
        for name in names
    ]
    trace = lab.record([program, "plugins", *(f"./{path.name}" for path in paths)])
    assert len(set(trace.stdout.split())) == 1
    _, *launches = perfettos_stacks(trace, "cudaLaunchKernel")
    found = [functions(frames, path) for frames, path in zip(launches, paths, strict=True)]
    assert found == [["run", name] for name in names]


def test_a_frameworks_own_threads_do_not_displace_the_lines_of_python(lab, builds):
    """The driver's `sim_call` is the first function of a thread, as XLA's are of its own."""
    source = """
        init()
        made = prepare("cudaLaunchKernel_v7000", works=[work("fusion", duration=MS)])
        thread, libc = c.c_ulong(), c.CDLL(None)
        for _ in range(5):
            libc.pthread_create(c.byref(thread), None, driver.sim_call, c.byref(made))
            libc.pthread_join(thread, None)
        launch("small")"""
    trace = lab.record(source)
    *of_threads, of_python = perfettos_stacks(trace, "cudaLaunchKernel")
    driver = builds.cuda / "driver/libcuda.so.1"
    assert [functions(frames, driver) for frames in of_threads] == [["sim_call"]] * 5
    assert all(frame.file.endswith(".py") for frame in of_python)
    assert [it["launches"] for it in report(lab, lab.output)["stacks"]] == [1]


def test_a_rust_accelerator_has_its_callers_line_and_none_of_our_frames(lab):
    source, program = ROOT / "examples/accelerator.rs", GPUFETTO.parent / "examples/accelerator"
    trace = lab.record([program, "own.pftrace"])
    frames = perfettos_stacks(trace, "npuEnqueue")[0]
    assert frames[-1].module == str(program.resolve())
    lab.run(program, "alone.pftrace")
    for path in [lab.output, "alone.pftrace"]:
        (line,) = report(lab, path)["stacks"]
        assert (line["function"], line["launches"]) == ("accelerator::main", 3)
        assert (line["file"], line["line"]) == (str(source), line_of("npu.launch(", source))
    lab.gpufetto("convert", "alone.pftrace", "-o", "named.pftrace")
    frames = perfettos_stacks(lab.load(lab.folder / "named.pftrace"), "npuEnqueue")[0]
    files = [frame.file or "" for frame in frames]
    assert str(source) in files and not any(re.search("annotate|handlers", it) for it in files)
