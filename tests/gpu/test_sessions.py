"""Sessions come and go on a real GPU, and the program computes what it should."""

import os
import random
import re
import time

import pytest
from harness import GPUFETTO, ROOT
from harness.build import compile_c
from harness.lab import Puppet
from harness.trace import LOSSES

SESSIONS = int(os.environ.get("GPUFETTO_TEST_SESSIONS", 200))
STAYS = "CUPTI stays attached"
FINALIZE = ("--set", "finalize=on")
SAMPLED = ("--set", "graphs=sampled")

# Like programs/rounds.cu, this answers a number after that many steps, and steps on meanwhile.
STEP_FOR_EVER = """
    import select
    for _ in range(5):
        step()
    print("ready")
    while True:
        while not select.select([sys.stdin], [], [], 0)[0]:
            step()
        if not (line := sys.stdin.readline()):
            break
        for _ in range(int(line)):
            step()
        print("done")"""
COMPILED = """
    import torch
    weights = torch.randint(0, 3, (64, 64), device="cuda").float()
    def model(x):
        return ((x @ weights) % 7 @ weights) % 5
    compiled = torch.compile(model, mode="reduce-overhead")
    inputs = [torch.randint(0, 3, (64, 64), device="cuda").float() for _ in range(4)]
    cases = [(x, model(x)) for x in inputs]
    def step():
        for x, expected in cases:
            assert torch.equal(compiled(x), expected)"""
# Each epoch starts from the same weights, so its losses are the first epoch's, bit for bit.
TRAINING = """
    import copy, torch
    from torch import nn
    from torch.utils import data
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)).cuda()
    start = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    samples = data.TensorDataset(torch.randn(2048, 64), torch.randn(2048, 64))
    loader = data.DataLoader(samples, 32, num_workers=2, pin_memory=True, persistent_workers=True)
    def train():
        losses = {}
        while True:
            model.load_state_dict(start)
            for number, batch in enumerate(loader):
                x, y = (part.cuda(non_blocking=True) for part in batch)
                optimizer.zero_grad()
                loss = nn.functional.mse_loss(model(x), y)
                loss.backward()
                optimizer.step()
                assert losses.setdefault(number, loss.item()) == loss.item()
                yield
    step = train().__next__"""


def run_sessions(
    gpu, cupti, command, launch="cudaLaunchKernel", within=2, between=2, flags=FINALIZE
):
    """Returns how many sessions ended in a finalize, and what the program said.

    The program makes at least `within` rounds in each session, and `between` after it.
    """
    source = ROOT / "tests/gpu/programs/count_finalize.c"
    counter = compile_c(source, gpu.folder / "count_finalize.so", "-O2")
    gpu.start_traced()
    preload = {"LD_PRELOAD": f"{counter} {cupti['LD_PRELOAD']}"}
    program = Puppet(gpu.spawn(GPUFETTO, "run", *flags, "--", *command, env=preload))
    log = gpu.folder / f"finalized-{program.pid}"
    log.touch()
    gpu.wait_for_producers()
    for number in range(SESSIONS):
        is_checked = number % 100 == 0 or number == SESSIONS - 1
        session = gpu.session()
        time.sleep(random.random() / 10)
        program.do(2 if is_checked else within)
        session.stop()
        program.do(between)
        if is_checked:
            trace = session.load(tolerating=LOSSES)
            about = f"session {number}: {trace.totals()} {trace.notices()}"
            assert not trace.problems(), about
            assert f"from {cupti['LD_PRELOAD']}" in trace.notices()
            launches = f"SELECT id FROM slice WHERE name = '{launch}'"
            assert trace.count(f"launch_id IN ({launches})") > 0, about
        session.path.unlink()
    stderr = program.finish().stderr
    said = re.findall("gpufetto: .*", stderr)
    finalized = log.stat().st_size
    print(f"{finalized} of {SESSIONS} sessions finalized", stderr.splitlines())
    return finalized, said


def reason_for_staying(said):
    """Returns the one line that says why. Only a warning of CUPTI's leak may follow it."""
    reason, *others = said
    assert STAYS in reason and ["leaks 32 MB" in line for line in others] in ([], [True])
    return reason


@pytest.mark.parametrize(
    "scene",
    [
        "launch-on-several",
        "replay-on-several",
        "transfer-on-several",
        "reset",
        "contexts-on-several",
    ],
)
def test_by_default_sessions_do_no_harm_and_do_not_finalize(gpu, cupti, rounds, scene):
    finalized, said = run_sessions(gpu, cupti, [rounds, scene], within=0, between=0, flags=())
    assert finalized == 0 and reason_for_staying(said)


def test_by_default_sessions_do_no_harm_to_captures(gpu, cupti, rounds):
    """Only a CUPTI that would leak is finalized."""
    finalized, said = run_sessions(gpu, cupti, [rounds, "capture"], "cudaGraphLaunch", flags=())
    if finalized:
        assert finalized >= 0.95 * SESSIONS and said == []
    else:
        (line,) = said
        assert STAYS in line and "finalize=on detaches it" in line


def test_each_later_session_links_the_nodes_of_a_graph_to_their_own_launch(gpu, cupti, rounds):
    gpu.start_traced()
    program = Puppet(gpu.spawn(GPUFETTO, "run", "--", rounds, "graph-storm", env=cupti))
    gpu.wait_for_producers()
    for _ in range(3):
        program.do(1)
        session = gpu.session()
        program.do(1)
        by_launch = (
            "SELECT count() AS n FROM gpufetto_work WHERE kind = 'kernel' GROUP BY launch_id"
        )
        assert session.stop().load().column(by_launch) == [500] * 20


@pytest.mark.parametrize("scene", ["replay", "capture"])
def test_sessions_end_in_a_finalize_that_does_no_harm(gpu, cupti, rounds, scene):
    finalized, said = run_sessions(gpu, cupti, [rounds, scene], "cudaGraphLaunch")
    assert finalized >= 0.95 * SESSIONS and said == []


@pytest.mark.parametrize("scene", ["replay-beside-launches", "launch-on-several"])
def test_a_finalize_does_no_harm_to_other_threads_that_launch(gpu, cupti, rounds, scene):
    finalized, said = run_sessions(gpu, cupti, [rounds, scene], between=8)
    assert finalized >= 0.95 * SESSIONS and said == []


@pytest.mark.parametrize(("scene", "between"), [("replay", 40), ("replay-beside-launches", 8)])
def test_a_finalize_after_sampled_graphs_does_no_harm(gpu, cupti, rounds, scene, between):
    """Each of the scene's eight graphs has to be replayed again between two sessions."""
    command, flags = [rounds, scene, "100"], (*FINALIZE, *SAMPLED)
    finalized, said = run_sessions(
        gpu, cupti, command, "cudaGraphLaunch", between=between, flags=flags
    )
    assert finalized >= 0.95 * SESSIONS and not any(STAYS in line for line in said)


@pytest.mark.parametrize(
    "scene", ["replay-on-several", "replay-beside-transfers", "replay-beside-captures"]
)
def test_sampled_sessions_do_no_harm_to_other_threads(gpu, cupti, rounds, scene):
    flags = ("--set", "finalize=off", *SAMPLED)
    finalized, _ = run_sessions(gpu, cupti, [rounds, scene, "100"], "cudaGraphLaunch", flags=flags)
    assert finalized == 0


def test_cupti_stays_where_several_threads_replay_graphs(gpu, cupti, rounds):
    finalized, said = run_sessions(gpu, cupti, [rounds, "replay-on-several"])
    assert finalized == 0 and "several threads use graphs" in reason_for_staying(said)


@pytest.mark.parametrize("scene", ["reset", "contexts", "contexts-on-several"])
def test_cupti_stays_once_it_has_seen_contexts_change(gpu, cupti, rounds, scene):
    # A change takes most of a second, and sessions are to begin and end in the middle of one.
    finalized, (said,) = run_sessions(gpu, cupti, [rounds, scene], within=0, between=0)
    assert finalized <= 3 and STAYS in said and "resets contexts" in said


@pytest.mark.parametrize(
    ("source", "launch"),
    [(COMPILED, "cudaGraphLaunch"), (TRAINING, "cudaLaunchKernel")],
    ids=["compiled", "training"],
)
def test_pytorch_returns_to_full_speed(gpu, cupti, python, source, launch):
    finalized, said = run_sessions(gpu, cupti, python(source + STEP_FOR_EVER), launch)
    assert finalized >= 0.95 * SESSIONS and said == []


def test_a_session_is_refused_rather_than_wait_for_a_persistent_kernel(gpu, cupti, rounds):
    gpu.start_traced()
    program = Puppet(gpu.spawn(GPUFETTO, "run", "--", rounds, "persistent", env=cupti))
    gpu.wait_for_producers()
    session = gpu.session(gpu.config("attach_wait=300ms"))
    program.do(5)
    session.stop()
    program.finish()
    assert "a kernel has been running for 300ms" in session.load().notices()


def test_a_persistent_kernel_is_found_without_the_checkpoint_lock(gpu, cupti, rounds):
    """This is the check that a machine with several GPUs makes."""
    gpu.start_traced()
    command = [GPUFETTO, "run", *FINALIZE, "--", rounds, "persistent-later"]
    program = Puppet(gpu.spawn(*command, env=cupti))
    gpu.wait_for_producers()
    session = gpu.session()
    time.sleep(1)
    session.stop()
    # The program is idle, so our own thread finalizes CUPTI.
    time.sleep(1)
    program.do(1)
    for _ in range(2):
        session = gpu.session(gpu.config("attach_wait=300ms"))
        program.do(5)
        session.stop()
    program.finish()
    assert "a kernel has been running for 300ms" in session.load().notices()
