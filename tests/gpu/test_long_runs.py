"""Recordings of tens of millions of kernels. They need the GPU's memory to themselves."""

import concurrent.futures
import re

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


def test_the_warning_of_a_leak_comes_where_cupti_leaks(gpu, cupti, rounds):
    gpu.output = "/dev/null"
    program = Puppet(gpu.spawn(*gpu.record_command([rounds, "mixed-storm"]), env=cupti))
    # Each round has 2,000 launches, so this leaks 37 MiB or nothing.
    first, last = memory(program, WARM_UP)[0], memory(program, 600)[0]
    said = program.finish().stderr
    print(first, last, said)
    assert (last - first > 24) == ("leaks 32 MB" in said)
