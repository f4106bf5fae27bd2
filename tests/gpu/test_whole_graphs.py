"""`graphs=whole` on a real GPU."""

import signal
import time

import pytest
from harness import GPUFETTO, MS
from harness.lab import Puppet
from harness.report import kinds, report
from harness.trace import LOSSES

WHOLE = ["--set", "graphs=whole"]
REPLAYS = "name GLOB 'CUDA graph *' AND launch_id IS NOT NULL"


def test_a_replay_spans_what_its_nodes_do(gpu, cupti, scenes):
    trace = gpu.record([scenes, "graph"], *WHOLE, env=cupti)
    assert trace.count(REPLAYS) == trace.count() == 3
    # Forty steps of 20 µs.
    assert all(0.8 * MS < it.dur < 100 * MS and it.ts > it.launch_ts for it in trace.work())


def test_a_decode_loop_has_its_ranges_and_lines(gpu, python):
    program = python("""
        import decoding, torch
        step = decoding.make_step()
        for _ in range(20):
            with torch.cuda.nvtx.range("token"):
                step()""")
    trace = gpu.record(program, *WHOLE)
    assert trace.count(f"{REPLAYS} AND range_name = 'token'") == 20
    said = report(gpu, gpu.output)
    assert "whole_graphs" in kinds(said["warnings"])
    gpu.gpufetto("report", gpu.output, "--folded", "stacks")
    lines = (gpu.folder / "stacks").read_text().splitlines()
    assert any("decoding.py" in line and "CUDA graph" in line for line in lines)


@pytest.mark.parametrize(
    "scene",
    ["replay", "capture", "replay-beside-launches", "replay-on-several", "reset-with-graphs"],
)
def test_the_program_runs_on_unharmed_through_later_sessions(gpu, cupti, rounds, scene):
    gpu.start_traced()
    session = gpu.session(gpu.config("graphs=whole"))
    program = Puppet(gpu.spawn(GPUFETTO, "run", "--", rounds, scene, env=cupti))
    program.do(3)
    first = session.stop().load()
    assert first.count("launch_id IS NOT NULL") > 0 and first.count(REPLAYS) > 0
    for settings in ["graphs=whole", ""] * 5:
        program.do(2)
        session = gpu.session(gpu.config(settings))
        program.do(2)
        session.stop()
    last = session.load()
    print(last.count(), last.count(REPLAYS), last.notices())
    assert last.count() > 0
    assert "CUPTI stays attached" in program.finish().stderr


def test_a_late_session_gets_nodes(gpu, cupti, rounds):
    gpu.start_traced()
    program = Puppet(gpu.spawn(GPUFETTO, "run", "--", rounds, "replay", env=cupti))
    program.do(2)
    session = gpu.session(gpu.config("graphs=whole"))
    program.do(2)
    trace = session.stop().load()
    program.do(20)
    program.finish()
    assert trace.count("name = 'advance'") >= 60 and "node by node" in trace.notices()


def test_a_kill_leaves_the_replays_so_far(gpu, cupti, rounds):
    program = Puppet(gpu.spawn(*gpu.record_command([rounds, "replay"], *WHOLE), env=cupti))
    program.do(100)
    time.sleep(1)
    program.process.send_signal(signal.SIGTERM)
    program.process.wait()
    assert gpu.load(tolerating=LOSSES).count(REPLAYS) >= 300
