"""The observers, on a real CPU build of PyTorch. Only the GPU and its BLAS stand in.

To check another release's layout, name its interpreter in GPUFETTO_TEST_PYTORCH.
"""

import os
import shutil
import textwrap

import pytest
from harness import GPUFETTO
from harness.downloads import conda_python
from harness.lab import Puppet
from harness.report import named, report
from harness.upstream import stacks

IMPORTS = (
    "from pytorch import *; init(); x, w = torch.ones(4, 8), torch.ones(8, 8, requires_grad=True)"
)


@pytest.fixture
def program(lab):
    python = os.environ.get("GPUFETTO_TEST_PYTORCH") or conda_python("pytorch")
    return lambda source, first=IMPORTS: lab.program(first + textwrap.dedent(source), python)


def marked(command, frames):
    """A stack as the comments on the program's lines, with the names of autograd's nodes."""
    lines = command[-1].read_text().splitlines()
    words = [
        lines[line - 1].partition("# ")[2] if file else function
        for file, function, line in frames
        if file in ("", str(command[-1]))
    ]
    return " > ".join(filter(None, words))


def ranges(trace):
    return trace.tuples("SELECT name, depth FROM slice WHERE category = 'range' ORDER BY ts, depth")


def test_backward_work_has_the_line_of_its_forward_operation(lab, program):
    command = program("""
        class Custom(torch.autograd.Function):
            def forward(context, y):
                return y @ w  # inside
            def backward(context, gradient):
                return gradient @ w  # by hand
        def recomputed(y):
            return y @ w  # again
        import gc, weakref, torch.utils.checkpoint; nodes = []
        for backward in [backward_on_a_thread, torch.Tensor.backward]:
            y = x @ w  # first
            with torch.no_grad(): x @ w  # aside
            y = torch.nn.functional.linear(y.sin(), w)  # second
            y = Custom.apply(y)  # custom
            nodes.append(weakref.ref(y.grad_fn))
            y = torch.utils.checkpoint.checkpoint(recomputed, y, use_reentrant=True)  # checkpoint
            backward(y.sum())  # backward
            launch()  # after
        del y; gc.collect(); print([node() for node in nodes])""")
    # We gave back each reference that we took to a running node.
    assert lab.run(*lab.record_command(command)).stdout == "[None, None]\n"
    recomputation = "checkpoint > again > PyNode > again"
    step = [
        *["first", "aside", "second", "custom > inside", "checkpoint > again"],
        recomputation,
        *[f"{recomputation} > MmBackward0"] * 2,
        "custom > inside > PyNode > by hand",
        *["second > MmBackward0"] * 2,
        "first > MmBackward0",
        "after",
    ]
    assert [marked(command, event.frames) for event in stacks(lab.output)] == step * 2


def test_pytorchs_own_marks_are_ranges_and_give_the_steps(lab, program):
    command = program("""
        optimizer = torch.optim.SGD([w], lr=0)
        forked = {"num_workers": 1, "multiprocessing_context": "fork"}
        for batch in torch.utils.data.DataLoader([x] * 4, None, **forked):
            with torch.profiler.record_function("forward"):
                loss = (batch @ w).sum()
            loss.backward(); optimizer.step()""")
    trace = lab.record(command)
    wait = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
    assert ranges(trace) == [(wait, 0), ("forward", 0), ("Optimizer.step#SGD.step", 0)] * 4 + [
        (wait, 0)
    ]
    assert [item.range_name for item in trace.work()] == ["forward", None] * 4
    assert report(lab, lab.output)["steps"][0]["range"] == "Optimizer.step#SGD.step"
    assert lab.record(command, "--capture-range", "forward").count() == 4


def test_marks_that_end_out_of_turn_spoil_no_others(lab, program):
    command = program("""
        a, b, c = (torch.profiler.record_function(name) for name in "abc")
        nvtx().push(b"outer")
        a.__enter__(); b.__enter__(); launch("in b")
        a.__exit__(None, None, None); launch("still in b")
        nvtx().pop(); launch("and still")
        b.__exit__(None, None, None); launch("in none")
        c.__enter__(); launch("in c")
        on_a_thread(lambda: c.__exit__(None, None, None)).join(); launch("in none again")""")
    trace = lab.record(command)
    assert [item.range_name for item in trace.work()] == ["b", "b", "b", None, "c", None]
    assert ranges(trace) == [("outer", 0), ("a", 1), ("b", 2), ("b", 1), ("b", 0), ("c", 0)]
    assert trace.value("SELECT count() AS n FROM slice WHERE dur < 0") == 0


def test_operators_that_use_the_gpu_are_kept_with_their_inputs(lab, program):
    command = program(
        """
        # The job once fell silent after these.
        x.cumsum(0).sort()
        torch.nn.functional.linear(x, w, torch.ones(8)).sin().sum().backward()
        library = torch.library.Library("test", "DEF")
        library.define("odd(Tensor a, int n, Tensor? none, Tensor b, Tensor c) -> ()")
        library.impl("odd", lambda *_: launch() and None, "CompositeImplicitAutograd")
        nested = torch.nested.nested_tensor([x, x[:2]])
        deep = torch.ones([1, 2] * 4, dtype=torch.bfloat16)
        torch.ops.test.odd(deep, 3, None, torch.tensor(1), nested)
        symbols = torch.fx.experimental.symbolic_shapes.ShapeEnv()
        with torch._subclasses.FakeTensorMode(shape_env=symbols) as mode:
            mode.from_tensor(x, static_shapes=False).sin()""",
        IMPORTS + "; import torch._dynamo",
    )
    trace = lab.record(command, "--operators")
    assert ranges(trace) == [
        ("aten::linear", 0),
        ("aten::addmm", 1),
        ("AddmmBackward0", 0),
        ("aten::mm", 1),
        ("test::odd", 0),
    ]
    addmm, odd = (
        trace.args(
            *trace.rows(f"SELECT id FROM slice WHERE category = 'range' AND name = '{name}'")
        )
        for name in ["aten::addmm", "test::odd"]
    )
    assert addmm == {
        "input_shapes": "[[8], [4, 8], [8, 8]]",
        "input_types": "[float64, float64, float64]",
    }
    assert odd == {
        "input_shapes": "[[1, 2, 1, 2, 1, 2, 1, 2], [], null]",
        "input_types": "[bfloat16, int64, float64]",
    }
    assert "symbolic" not in trace.stderr
    (shape,) = named(report(lab, lab.output)["operators"], "aten::addmm")["shapes"]
    assert shape["flops_per_s"] == 2 * 4 * 8 * 8 / 1e-6


def test_a_kernel_that_is_written_before_its_launch_returns_counts_for_its_operator(lab, program):
    command = program("""
        library = torch.library.Library("test", "DEF")
        library.define("starved(Tensor a) -> ()")
        def starved(_):
            call("cudaLaunchKernel_v7000", works=[work("early")], preempted_for=2000 * MS)
        library.impl("starved", starved, "CompositeImplicitAutograd")
        launch(); sync()
        torch.ops.test.starved(x); sync()""")
    lab.record(command, "--operators")
    (shape,) = named(report(lab, lab.output)["operators"], "test::starved")["shapes"]
    assert (shape["input_shapes"], shape["calls"], shape["gpu_ns"]) == ([[4, 8]], 1, 10_000)


def test_the_module_asks_for_operators_also_under_record_and_before_the_import(lab, program):
    source = """
        import gpufetto; init()
        with gpufetto.record("first", operators=True):
            from pytorch import *
            x = torch.ones(4, 4); wait_for(is_observed); x @ x
        with gpufetto.record("second", "host_calls=records", operators=True):
            x @ x
        x @ x"""
    trace = lab.record(program(source, first=""))
    assert [item.range_name for item in trace.work()] == ["aten::mm", "aten::mm", None]
    for name in ["first", "second"]:
        assert [item.range_name for item in lab.load(lab.folder / name).work()] == ["aten::mm"]


def test_a_dormant_job_is_not_observed_and_a_session_may_ask_for_operators(lab, program):
    lab.start_traced()
    command = program("""
        done = threading.Event()
        def compute():
            while not done.wait(0.001): x.sin().sum()
        threading.Thread(target=compute).start(); print("ready")
        for line in sys.stdin: print(eval(line))
        done.set()""")
    job = Puppet(lab.spawn(GPUFETTO, "run", "--", *command))
    lab.wait_for_producers()
    for settings, is_observed, operator in [
        ("operators=on", "True", "aten::mm"),
        ("", "True", None),
        ("pytorch=off", "False", None),
        ("operators=on host_calls=records", "True", "aten::mm"),
    ]:
        assert job.do("is_observed()") == "False"
        session = lab.session(lab.config(settings))
        assert job.do("(x @ w, sync(), is_observed())[-1]") == is_observed
        assert [item.range_name for item in session.stop().load().work()] == [operator]
    job.finish()


def claim_version(lab, program, number):
    """Gives the lab's programs the real PyTorch, with another version in its version.py."""
    folder = lab.run(
        *program("", "import importlib.util as u; print(u.find_spec('torch').origin)")
    ).stdout
    real, copy = os.path.dirname(folder.strip()), lab.folder / "torch"
    copy.mkdir()
    for name in set(os.listdir(real)) - {"__pycache__"}:
        is_own = name.startswith(("_C.", "version.py"))
        (shutil.copy if is_own else os.symlink)(f"{real}/{name}", copy / name)
    with (copy / "version.py").open("a") as version:
        version.truncate(0)
        version.write(f"__version__ = '{number}'\ndebug = False\ncuda = hip = xpu = rocm = None\n")


def test_a_build_whose_nodes_differ_from_its_versions_runs_without_backward_stacks(lab, program):
    is_newer = lab.run(*program("", "import torch; print(torch.__version__ >= '2.13')")).stdout
    claim_version(lab, program, "2.12.0" if is_newer == "True\n" else "2.13.0")
    command = program("""
        for _ in range(2):
            with torch.profiler.record_function("mark"): y = x @ w  # forward
            y.sum().backward()  # backward""")
    trace = lab.record(command)
    assert trace.stderr.count("there are no stacks of backward work") == 1
    lines = [marked(command, event.frames) for event in stacks(lab.output)]
    assert (lines, ranges(trace)) == (["forward", "backward"] * 2, [("mark", 0)] * 2)


def test_a_build_that_was_not_checked_is_named_and_left_alone(lab, program):
    claim_version(lab, program, "2.99.0")
    command = program("""
        with torch.profiler.record_function("mark"): x @ w
        print(is_observed())""")
    trace = lab.record(command, "--operators")
    assert trace.stderr.count("this gpufetto cannot read PyTorch 2.99.0") == 1
    assert (trace.stdout, ranges(trace), len(stacks(lab.output))) == ("False\n", [], 1)


def test_a_range_does_not_break_a_compiled_graph(lab, program):
    command = program("""
        import gpufetto
        graphs = []
        def count(graph, _):
            graphs.append(len(graph.graph.nodes)); return graph
        @gpufetto.range("decorated")
        def inner(y): return y.cos()
        @torch.compile(backend=count, fullgraph=True)
        def whole(y):
            with gpufetto.range("inside"):
                gpufetto.mark("here"); return inner(y.sin()) @ w
        @torch.compile(backend="eager")
        def broken(y):
            with gpufetto.range("inside"):
                y = y.sin(); torch._dynamo.graph_break(); return y @ w
        for function in [whole, whole, broken, broken]:
            with gpufetto.range("outside"): function(x); launch("last")
        print(len(graphs))""")
    trace = lab.record(command)
    assert trace.stdout == "1\n" and trace.totals()["unmatched_range_ends"] == 0
    assert [item.range_name for item in trace.work("name = 'last'")] == ["outside"] * 4
