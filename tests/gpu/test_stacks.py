"""Python stacks, native stacks and PyTorch's operators on a real GPU."""

import collections
import json
import shutil

import pytest
from harness import GPU_PYTHON, ROOT
from harness.report import named, report
from harness.upstream import stacks

MODELS = ROOT / "tests/gpu/programs/models.py"
WINDOW = ["--capture-range", "cudaProfilerApi"]


def profilers_functions(path):
    """For each launch of the main thread, the Python functions around it, from the outermost."""
    events = json.loads(path.read_text())["traceEvents"]
    launched = {it["args"]["correlation"] for it in events if it.get("cat") == "kernel"}
    on_main = [it for it in events if it.get("ph") == "X" and it["tid"] == it["pid"]]
    open_calls, found = [], []
    for event in sorted(on_main, key=lambda it: (it["ts"], -it["dur"])):
        open_calls = [call for call in open_calls if call["ts"] + call["dur"] > event["ts"]]
        if event.get("cat") == "python_function":
            open_calls.append(event)
        elif event.get("cat", "").startswith("cuda_") and event["args"]["correlation"] in launched:
            # It renames a module's `_wrapped_call_impl`, and lists built-in functions too.
            names = [call["name"] for call in open_calls]
            found.append([name.split("): ")[-1] for name in names if "): " in name])
    return found


@pytest.mark.parametrize("model", ["train", "generate"])
def test_nearly_every_kernel_has_a_stack_and_torch_profilers_functions(gpu, model):
    trace = gpu.record([GPU_PYTHON, MODELS, model])
    with_stack = "launch_id IN (SELECT slice_id FROM __intrinsic_track_event_callstacks)"
    lines = report(gpu, gpu.output, "--top", "1000")["stacks"]
    share = sum(line["launches"] for line in lines) / trace.count()
    print(f"{model}: {share:.2%} of {trace.count()} have a stack")
    assert share >= 0.99
    assert not trace.knows_stacks() or trace.count(with_stack) >= 0.99 * trace.count()
    assert any(line["backward_ns"] for line in lines) == (model == "train")

    gpu.record([GPU_PYTHON, MODELS, model], *WINDOW)
    gpu.run(GPU_PYTHON, MODELS, model, "profile.json")
    theirs = profilers_functions(gpu.folder / "profile.json")
    ours = [
        [
            frame.function.split(".")[-1]
            for frame in frames
            if frame.function != "Module._wrapped_call_impl"
        ]
        for name, frames, _ in stacks(gpu.output)
        if "LaunchKernel" in name and all(frame.file for frame in frames)
    ]
    print(f"{len(ours)} forward launches, against {len(theirs)}")
    assert len(ours) > 500 and ours == theirs


def test_backward_products_have_the_lines_of_the_forward_ones(gpu):
    gpu.record([GPU_PYTHON, MODELS, "train"], *WINDOW)
    callers = collections.defaultdict(set)
    for _, frames, _ in stacks(gpu.output):
        callers[frames[-1].function].add(frames[:-1])
    linear = {
        frames for _, frames, _ in stacks(gpu.output) if frames[-1].function == "Linear.forward"
    }
    assert len(linear) == 6 and linear <= callers["MmBackward0"]


def test_a_planted_item_is_the_first_cause_of_idle_time_with_its_line(gpu):
    gpu.record([GPU_PYTHON, MODELS, "train", "item"])
    # Llama's norms are written as chains of elementwise kernels, which can cost even more.
    first, *_ = (it for it in report(gpu, gpu.output)["findings"] if it["kind"] != "memory_bound")
    print(first)
    (line,) = [
        n for n, text in enumerate(MODELS.read_text().splitlines(), 1) if "# planted" in text
    ]
    assert first["kind"] == "synchronization" and f"models.py:{line} " in first["evidence"]
    assert (first["source"]["file"], first["source"]["line"]) == (str(MODELS), line)


@pytest.mark.parametrize("has_lines", [True, False])
def test_a_stray_synchronization_in_cpp_has_its_function(gpu, stray_sync, has_lines):
    program = shutil.copy(stray_sync, gpu.folder / "program")
    if not has_lines:
        gpu.run("strip", "--strip-debug", program)
    gpu.record([program])
    program.unlink()
    result = report(gpu, gpu.output)
    (finding,) = [it for it in result["findings"] if it["kind"] == "synchronization"]
    print(finding)
    source = ROOT / "tests/gpu/programs/stray_sync.cu"
    (line,) = [n for n, text in enumerate(source.read_text().splitlines(), 1) if "planted" in text]
    file, line = (source, line) if has_lines else (program, 0)
    assert finding["source"] == {"file": str(file), "line": line, "function": "verify"}
    assert {it["function"] for it in result["stacks"] if it["launches"]} == {"advance"}


def test_operators_have_shapes_and_a_product_its_rate(gpu, python):
    trace = gpu.record(
        python("""
        import torch
        x = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        x[0].float().cumsum(0).sort()
        for _ in range(5):
            (x @ x).sum().backward()
        torch.cuda.synchronize()"""),
        "--operators",
    )
    assert trace.count("range_name IS NULL") == 0
    (shape,) = named(report(gpu, gpu.output)["operators"], "aten::mm")["shapes"]
    print(shape)
    assert (shape["input_shapes"], shape["input_types"], shape["calls"]) == (
        [[8192] * 2] * 2,
        ["bfloat16"] * 2,
        15,
    )
    time = trace.value("SELECT sum(dur) AS ns FROM gpufetto_work WHERE range_name = 'aten::mm'")
    assert shape["flops_per_s"] == pytest.approx(15 * 2 * 8192**3 / time * 1e9)


def test_a_replay_has_the_lines_of_its_capture_backward_ones_too(gpu, python):
    command = python("""
        import torch
        x = torch.ones(256, 256, device="cuda", requires_grad=True)
        def step():
            y = x.sin()
            torch.autograd.grad(y.tanh(), x, x.detach())
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        torch.cuda.profiler.start()
        for _ in range(3):
            graph.replay()
        torch.cuda.synchronize()""")
    trace = gpu.record(command, *WINDOW)
    sine = trace.work("name GLOB '*sin_kernel*'")[0]
    assert trace.args(sine)["captured_at"] == f"{command[-1]}:6"
    assert sine.source_line.endswith("/program0.py:6 (step)")
    lines = report(gpu, gpu.output)["stacks"]
    # Forward: sin and tanh. Backward: one kernel for tanh, and a cosine and a product for sin.
    assert {it["line"]: it["launches"] for it in lines if it["backward_ns"]} == {6: 9, 7: 6}


def test_a_range_leaves_a_compiled_kernel_fused(gpu, python):
    trace = gpu.record(
        python("""
        import torch, gpufetto
        class Block(torch.nn.Module):
            def forward(self, x):
                for _ in range(3):
                    with gpufetto.range("layer"):
                        x = x.sin() * 2
                return x
        block, x = torch.compile(Block()), torch.ones(1024, device="cuda")
        block(x)
        with gpufetto.range("compiled"):
            block(x)
        torch.cuda.synchronize()"""),
        "--capture-range",
        "compiled",
    )
    assert [item.name[:6] for item in trace.work()] == ["triton"]
