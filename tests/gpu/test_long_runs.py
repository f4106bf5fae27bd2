"""Recordings of tens of millions of kernels. They need the GPU's memory to themselves."""

import concurrent.futures
import os
import re

from harness.lab import Puppet

KERNELS_A_ROUND = 10_000
WARM_UP = 100
SHARE = float(os.environ.get("GPUFETTO_TEST_SHARE", 1))


def memory(program, after_rounds):
    """The MiB of the host and of the GPU."""
    return [int(kib) >> 10 for kib in program.do(after_rounds).split()]


def test_memory_is_flat_and_every_kernel_is_timed(gpu, cupti, rounds):
    gpu.output = "/dev/null"
    lengths = {"graph-storm": int(5000 * SHARE), "launch-storm": int(1000 * SHARE)}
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
