"""PyTorch, Triton and JAX on a real GPU."""

import json

from harness import GPUFETTO, MS, ROOT
from harness.lab import Puppet
from harness.trace import FTRACE_GAPS, LAUNCHED_ON_CPU

KINDS = "SELECT kind, count() AS n FROM gpufetto_work GROUP BY 1"
PUPPET = """
    import json, time, torch, training
    step = training.make_step()
    def steps(count):
        return [step() for _ in range(count)] and "done"
    def profiled(count):
        with training.kineto() as profile:
            steps(count)
        names = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
        names = [name for name in names if not name.endswith(" Sync")]
        copy, fill = (sum(name.startswith(word) for name in names) for word in ("Memcpy", "Memset"))
        return json.dumps({"kernel": len(names) - copy - fill, "copy": copy, "fill": fill})
    print("ready")
    for line in sys.stdin:
        print(eval(line))"""


def test_the_training_loop_has_what_torch_profiler_has_in_few_bytes(gpu, python):
    expected = json.loads(Puppet(gpu.spawn(*python(PUPPET))).do("profiled(60)"))
    program = python("""
        import torch, training
        step = training.make_step()
        with torch.cuda.nvtx.range("steps"):
            for _ in range(60):
                step()""")
    for flags, limit in [(["--no-compress"], 150), ([], 35)]:
        trace = gpu.record(program, "--capture-range", "steps", *flags)
        assert dict(trace.tuples(KINDS)) == expected
        assert trace.count("launch_id IS NULL") == 0
        size = gpu.output.stat().st_size / expected["kernel"]
        print(expected, f"{size:.1f} bytes a kernel", flags, trace.totals())
        assert size <= limit


def test_triton(gpu, python):
    trace = gpu.record(
        python("""
        import torch, triton, triton.language as tl
        @triton.jit
        def double(values, BLOCK: tl.constexpr):
            at = values + tl.arange(0, BLOCK)
            tl.store(at, tl.load(at) * 2)
        values = torch.ones(128, device="cuda")
        for _ in range(3):
            double[(1,)](values, 128)
        assert values[0] == 8""")
    )
    assert trace.count("name = 'double' AND launch_id IS NOT NULL") == 3


def test_jax(gpu, python):
    program = python("""
        import jax, jax.numpy as jnp
        step = jax.jit(lambda x: jnp.tanh(x @ x).sum())
        for _ in range(5):
            step(jnp.ones((512, 512))).block_until_ready()
        print(*{line.split()[-1] for line in open("/proc/self/maps") if "libcupti" in line})""")
    trace = gpu.record(program, env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    print(trace.stderr)
    assert trace.count("kind = 'kernel'") >= 10 and trace.count("launch_id IS NULL") == 0
    assert len(trace.stdout.split()) == 1


def test_a_pytorch_graph_and_its_operators(gpu, python):
    trace = gpu.record(
        python("""
        import torch
        x = torch.ones(256, 256, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.autograd.profiler.emit_nvtx():
            x.cos()
        with torch.cuda.graph(graph):
            with torch.cuda.nvtx.range("first"):
                y = x.sin()
            with torch.cuda.nvtx.range("second"):
                y.tanh()
        for _ in range(3):
            graph.replay()
        torch.cuda.synchronize()""")
    )
    replayed = trace.work("launch_id IN (SELECT id FROM slice WHERE name = 'cudaGraphLaunch')")
    assert [item.range_name for item in replayed] == ["first", "second"] * 3
    assert trace.work("name GLOB '*cos_kernel*'")[0].range_name.startswith("aten::cos")


def test_a_dormant_pytorch_is_recorded_twice_beside_ftrace(gpu, python):
    gpu.start_traced()
    gpu.start_probes()
    program = Puppet(gpu.spawn(GPUFETTO, "run", "--", *python(PUPPET)))
    config = (ROOT / "configs/gpu-and-scheduling.pbtxt").read_text()
    for _ in range(2):
        session = gpu.session(config)
        program.do("steps(10)")
        trace = session.stop().load(tolerating=FTRACE_GAPS)
        program.do("steps(5)")
        total, on_cpu = trace.count(), trace.count(LAUNCHED_ON_CPU)
        print(f"{on_cpu} of {total} launches began on a running thread", trace.problems())
        assert total > 4000 and on_cpu >= 0.99 * total
        assert trace.count(f"abs(ts - launch_ts) > {100 * MS}") == 0
    said = program.finish().stderr
    assert said.count("gpufetto:") == said.count("CUPTI stays attached") == 1


def test_torch_profiler_works_before_during_and_after(gpu, python):
    gpu.start_traced()
    program = Puppet(gpu.spawn(GPUFETTO, "run", "--", *python(PUPPET)))

    def ours(settings="", doing="steps(2)"):
        session = gpu.session(gpu.config(settings))
        answer = program.do(doing)
        trace = session.stop().load()
        program.do("steps(2)")
        print(settings, doing, answer, trace.count(), trace.notices())
        return trace

    assert ours().count() > 800
    after = json.loads(program.do("profiled(2)"))
    assert after["kernel"] > 800
    assert ours().count("launch_id IS NOT NULL") > 800
    assert json.loads(program.do("profiled(2)")) == after
    assert "own profiler has taken CUPTI" in ours(doing="profiled(2)").notices()
    assert json.loads(program.do("profiled(2)")) == after
    program.finish()


def test_torchrun_with_dataloader_workers(gpu, python):
    interpreter, script = python("""
        import torch
        if __name__ == "__main__":
            torch.zeros(1, device="cuda")
            for method in ["fork", "spawn"]:
                data = torch.utils.data.TensorDataset(torch.ones(8, 4))
                workers = {"num_workers": 2, "multiprocessing_context": method}
                for (batch,) in torch.utils.data.DataLoader(data, **workers):
                    batch.cuda().sin()
            torch.cuda.synchronize()""")
    trace = gpu.record(
        [
            interpreter,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            script,
        ]
    )
    ranks = trace.tuples("""
        SELECT substr(p.name, -8) AS rank, count() AS n
        FROM gpufetto_work w JOIN thread ON utid = launch_utid
        JOIN process p ON p.upid = w.upid AND p.upid = thread.upid
        WHERE w.name GLOB '*sin_kernel*' GROUP BY 1""")
    assert ranks == [("(rank 0)", 16), ("(rank 1)", 16)]


def test_the_module_records_two_regions_of_a_running_program(gpu, python):
    # An installed wheel comes first, and needs nothing. A checkout's module is told of its library.
    built = GPUFETTO.parent / "deps/libgpufetto.so"
    env = {"GPUFETTO_LIBRARY": str(built)} if built.exists() else {}
    gpu.run(
        *python(
            """
        import gpufetto, torch, training
        step = training.make_step()
        torch.ones(4096, device="cuda").cumsum(0).sort()
        with gpufetto.record("first.pftrace"), gpufetto.range("one step"):
            step()
        step()
        with gpufetto.record("second.pftrace", operators=True):
            step(), step()"""
        ),
        env=env,
    )
    first, second = (gpu.load(gpu.folder / f"{name}.pftrace") for name in ("first", "second"))
    assert 2 * first.count() == second.count() > 800
    assert first.count("range_name = 'one step'") > 100
    assert second.count("range_name GLOB 'aten::*'") > 0.9 * second.count()
