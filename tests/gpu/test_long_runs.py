"""Recordings of tens of millions of kernels. They need the GPU's memory to themselves."""

import concurrent.futures
import re

import pytest
from harness import GPUFETTO
from harness.lab import Puppet

KERNELS_A_ROUND = 10_000
WARM_UP = 100


def memory(program, after_rounds):
    """The MiB of the host and of the GPU."""
    return [int(kib) >> 10 for kib in program.do(after_rounds).split()]


def test_memory_is_flat_and_every_kernel_is_timed(gpu, cupti, rounds):
    gpu.output = "/dev/null"
    lengths = {"graph-storm": 5000, "launch-storm": 1000}
    programs = [
        Puppet(gpu.spawn(*gpu.record_command([rounds, scene]), env=cupti)) for scene in lengths
    ]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(memory, programs, [WARM_UP] * len(programs)))
        before = [memory(program, 0) for program in programs]
        after = list(pool.map(memory, programs, lengths.values()))
    for scene, program, first, last in zip(lengths, programs, before, after, strict=True):
        said = program.finish().stderr
        print(scene, first, last, said)
        assert last[0] - first[0] < 32 and last[1] <= first[1]
        kernels = int(re.search(r"(\d+) kernels", said)[1])
        assert kernels == (WARM_UP + lengths[scene]) * KERNELS_A_ROUND and "nothing lost" in said


def test_a_recording_ends_at_its_limit_where_cupti_leaks(gpu, cupti, rounds):
    gpu.output = "/dev/null"
    command = gpu.record_command([rounds, "mixed-storm"], "--set", "max_leak=16M")
    program = Puppet(gpu.spawn(*command, env=cupti))
    # Each round has 2,000 launches, so each half would leak 24 MiB or nothing.
    first, middle, last = (memory(program, rounds)[0] for rounds in (WARM_UP, 400, 400))
    said = program.finish().stderr
    print(first, middle, last, said)
    assert last - middle < 8
    assert ("may have leaked 16 MiB" in said) != ("nothing lost" in said)


@pytest.mark.parametrize("scene", ["mixed-storm", "mixed-storm-later"])
def test_cupti_leaks_nothing_once_the_last_session_is_over(gpu, cupti, rounds, scene):
    gpu.start_traced()
    session = gpu.session()
    program = Puppet(gpu.spawn(GPUFETTO, "run", "--", rounds, scene, env=cupti))
    program.do(1)
    session.stop()
    first, last = (memory(program, rounds)[0] for rounds in (WARM_UP, 400))
    print(first, last, program.finish().stderr)
    assert last - first < 8
