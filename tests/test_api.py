"""The Rust, C and Python APIs, alone and under `gpufetto record`."""

import shutil

import pytest
from harness import GPUFETTO, LIBRARY, ROOT
from harness.build import compile_c

REGIONS = """
    init(); launch("before"); sync()
    import gpufetto
    @gpufetto.range("decorated")
    def step(name):
        launch(name); sync()
    for name in ["one", "two"]:
        with gpufetto.record(f"{name}.pftrace", operators=True), gpufetto.range("region"):
            assert gpufetto.is_recording()
            step(name)
            gpufetto.mark("here"); gpufetto.counter("loss", 0.5); nvtx().mark(b"from NVTX")
        step("between")
    print("torch" in sys.modules, state().subscribed)"""


def check_regions(lab):
    for name in ["one", "two"]:
        trace = lab.load(lab.folder / f"{name}.pftrace")
        assert [(item.name, item.range_name) for item in trace.work("launch_id IS NOT NULL")] == [
            (name, "decorated")
        ]
        assert trace.count() == len(trace.slices("here")) == len(trace.slices("from NVTX")) == 1
        assert trace.column("SELECT value FROM counter") == [0.5]


def test_python_records_regions_of_a_running_program_and_leaves_it_detached(lab, alone):
    assert lab.run(*lab.program(REGIONS), env=alone).stdout == "False 0\n"
    check_regions(lab)


def test_python_under_record_records_nothing_twice(lab, alone):
    trace = lab.record(REGIONS, env=alone)
    assert [item.name for item in trace.work()] == ["before", "one", "between", "two", "between"]
    assert len(trace.slices("here")) == 2
    check_regions(lab)


def test_python_registers_as_a_dormant_source(lab, alone):
    lab.start_traced()
    program = lab.dormant("init(); import gpufetto; gpufetto.register()", under=[], env=alone)
    assert program.do("gpufetto.is_recording()") == "False"
    session = lab.session()
    program.do("launch(), sync()")
    assert session.stop().load().count("launch_id IS NOT NULL") == 1


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("record('missing/x')", "cannot write missing/x"),
        ("record('x', 'layout=flat')", "the values are gpu, track-event"),
        ("record('/dev/full')", "No space left"),
    ],
)
def test_python_raises_clear_errors(lab, alone, call, said):
    stderr = lab.run(
        *lab.program(f"import gpufetto\nwith gpufetto.{call}: pass"), env=alone, status=1
    ).stderr
    assert "gpufetto.Error" in stderr and said in stderr


@pytest.mark.parametrize("under_record", [False, True])
def test_c(lab, under_record):
    # A copy, so that under `record` the process has two.
    library = shutil.copy(LIBRARY, lab.folder)
    flags = [f"-I{ROOT}/include", "-std=c99", "-pedantic", library]
    command = [compile_c(ROOT / "tests/c_api.c", lab.folder / "c_api", *flags), "own.pftrace"]
    result = lab.run(*(lab.record_command(command) if under_record else command))
    assert "bad setting `colour=red`" in result.stdout
    for path in [lab.folder / "own.pftrace", *[lab.output] * under_record]:
        trace = lab.load(path)
        assert (len(trace.slices("step")), trace.slices("half-way")[0].depth) == (1, 1)
        assert trace.column("SELECT value FROM counter") == [3]


def test_a_fourth_accelerator_with_tracing_spans_over_its_work(each):
    env = {"GPUFETTO_SETTINGS": f"{each.layout_setting}"}
    each.run(
        *each.record_command([GPUFETTO.parent / "examples/accelerator", "own.pftrace"]), env=env
    )
    each.run(GPUFETTO.parent / "examples/accelerator", "alone.pftrace", env=env)
    for path in [each.output, each.folder / "alone.pftrace"]:
        trace = each.load(path)
        work = trace.work()
        assert trace.arrows() == [("npuEnqueue", "matmul")] * 3
        assert (work[0].range_name, trace.args(work[0])["tiles"]) == ("enqueue", 64)
        shadows = trace.tuples("""
            SELECT ts, dur FROM slice
            WHERE category = 'gpu_range' AND name = 'inference' ORDER BY ts""")
        assert shadows == [(item.ts, item.dur) for item in work]
        span = trace.rows(
            "SELECT id FROM slice WHERE category = 'range' AND name = 'inference' ORDER BY ts"
        )[2]
        assert trace.args(span).items() >= {"batch": 2, "model": "tiny"}.items()
        assert (
            trace.args(trace.slices("queued")[1]).items() >= {"batch": 1, "level": "INFO"}.items()
        )
