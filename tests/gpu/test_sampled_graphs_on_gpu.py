"""`graphs=sampled` on a real GPU. test_sessions.py has its sessions that come and go."""

from statistics import median

import pytest
from harness import GPUFETTO
from harness.lab import Puppet
from harness.late import LateRecording
from harness.report import report

SAMPLED = ["--set", "graphs=sampled"]
NODES = 100
WHOLE = "name GLOB 'CUDA graph *'"
# This counts the works of each launch of a graph, by the launch's name.
WORKS_BY_LAUNCH = """
    SELECT DISTINCT launch.name, count(work.id) AS works FROM slice launch
    LEFT JOIN gpufetto_work work ON work.launch_id = launch.id
    WHERE launch.name GLOB 'cu*GraphLaunch*'
    GROUP BY launch.id ORDER BY 1, 2"""
# A kernel whose end a later replay has overwritten seems to last for a whole replay, which is
# 100 µs here. With every node recorded, CUPTI already stamps some ends up to 3 µs late.
OVERLAPPING = """
    SELECT count() AS n FROM (
        SELECT ts + dur - 20000 > lead(ts) OVER (PARTITION BY stream ORDER BY ts) AS overlaps
        FROM gpufetto_work WHERE kind = 'kernel') WHERE overlaps"""
DECODE = """
    import decoding
    step = decoding.make_step()
    for _ in range(1024):
        step()"""


def record_rounds(gpu, cupti, rounds, scene, count):
    command = gpu.record_command([rounds, scene, NODES], *SAMPLED)
    program = Puppet(gpu.spawn(*command, env=cupti))
    program.do(count)
    said = program.finish().stderr
    assert "nothing lost" in said, said
    trace = gpu.load()
    assert trace.totals()["launches_without_work"] == 0
    return trace


@pytest.mark.parametrize(
    "scene",
    [
        "replay",
        "replay-beside-launches",
        "replay-on-several",
        "replay-beside-transfers",
        "reset-with-graphs",
        "persistent-with-graph",
    ],
)
def test_each_launch_has_all_its_work_or_one_slice(gpu, cupti, rounds, scene):
    trace = record_rounds(gpu, cupti, rounds, scene, 20)
    found = set(trace.tuples(WORKS_BY_LAUNCH))
    print(trace.count(WHOLE), trace.count(), trace.notices())
    assert found == {("cudaGraphLaunch", 1), ("cudaGraphLaunch", NODES)}
    assert not trace.count("launch_id IS NULL")
    assert not trace.count("kind = 'fill' AND bytes = 4")
    assert not trace.value(OVERLAPPING)


def test_the_drivers_launch_and_a_graphs_fill_are_sampled_too(gpu, cupti, rounds):
    trace = record_rounds(gpu, cupti, rounds, "replay-by-driver", 300)
    assert trace.tuples(WORKS_BY_LAUNCH)[:2] == [("cuGraphLaunch", 1), ("cuGraphLaunch", NODES + 1)]
    assert not trace.count("launch_id IS NULL")
    assert trace.count(WHOLE) > 250


def test_a_loop_that_was_made_while_recording_keeps_every_pass(gpu, cupti, hidden_work):
    trace = gpu.record([hidden_work, "loop"], *SAMPLED, input="100\n", env=cupti)
    assert trace.count("name = 'pass'") == 500 and not trace.count(WHOLE)
    assert "conditional nodes" in trace.stderr and "nothing lost" in trace.stderr


@pytest.mark.parametrize("scene", ["loop", "branch"])
def test_conditional_nodes_of_an_older_graph_come_to_no_harm(gpu, cupti, hidden_work, scene):
    program = Puppet(gpu.spawn(GPUFETTO, "run", "--", hidden_work, scene, env=cupti))
    recording = LateRecording(gpu, program, *SAMPLED)
    program.do(300)
    print(recording.stop())
    program.do(300)
    program.finish()
    trace = gpu.load()
    assert trace.count(WHOLE) > 0
    assert trace.value("SELECT count(DISTINCT launch_id) AS n FROM gpufetto_work") == 300


def test_the_top_kernels_and_a_replays_length_agree_with_a_full_recording(gpu, cupti, python):
    def totals(*flags):
        gpu.run(*gpu.record_command(python(DECODE), *flags), env=cupti)
        return report(gpu, gpu.output, "--top", "100")

    full, sampled = totals(), totals(*SAMPLED)
    trace = gpu.load()
    assert f"from {cupti['LD_PRELOAD']}" in trace.notices()
    estimates = {kernel["name"]: kernel for kernel in sampled["kernels"]}
    top = [(kernel, estimates[kernel["name"]]) for kernel in full["kernels"][:10]]
    errors = [estimate["total_ns"] / exact["total_ns"] - 1 for exact, estimate in top]
    print([f"{error:+.1%}" for error in errors], sampled["graph_sampling"])
    assert all(exact["count"] == estimate["count"] for exact, estimate in top)
    assert max(map(abs, errors)) < 0.03
    spans = trace.column("""
        SELECT max(ts + dur) - min(ts) AS span FROM gpufetto_work
        GROUP BY launch_id HAVING count() > 300""")
    whole = median(work.dur for work in trace.work(WHOLE))
    print(whole, median(spans))
    # Recording a node makes it about 0.1 µs longer.
    assert 0.93 < whole / median(spans) < 1.01


def test_memory_is_flat_over_many_unsampled_replays(gpu, cupti, rounds):
    gpu.output = "/dev/null"
    program = Puppet(gpu.spawn(*gpu.record_command([rounds, "graph-storm"], *SAMPLED), env=cupti))
    first, last = (int(program.do(count).split()[0]) for count in (300, 1200))
    said = program.finish().stderr
    print(first, last, said)
    assert last - first < 8 << 10 and "nothing lost" in said and "estimates them" in said
