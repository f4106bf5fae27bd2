#!/usr/bin/env python3
"""What `record --last` costs. Both measurements need `gpufetto` on the PATH.

gpufetto run -- ring.py step [SECONDS]   the step under a ring, against a plain `record`
ring.py memory STORM [KERNELS]           the recorder's memory; STORM is storm.cu, compiled

For the step, one launch-bound process is recorded in both ways in turn. The ring has the shortest
segments and searches for slow steps as often as it can, which is its dearest setting.
"""

import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median, quantiles

from figures import RESAMPLES

RING = ["--last", "5s", "--save-on", "slow-step=1h,oom,hang=1m"]
BURST_SECONDS = 2.2
BATCH = 100_000


def measure_step(seconds: str = "150") -> None:
    import training

    step = training.make_step()

    def burst(flags: list[str], folder: str) -> float:
        command = ["gpufetto", "record", "--pid", str(os.getpid()), "-o", f"{folder}/t.pftrace"]
        with subprocess.Popen(command + flags, stderr=subprocess.PIPE, text=True) as recorder:
            assert recorder.stderr and any("press Ctrl-C" in line for line in recorder.stderr)
            times, end = [], time.monotonic() + BURST_SECONDS
            while time.monotonic() < end:
                times.append(step())
            recorder.terminate()
            assert "nothing lost" in recorder.stderr.read()
        # The mean counts the rare step that the start of a segment might delay.
        return mean(times[5:])

    plain, added = [], []
    end = time.monotonic() + float(seconds)
    with tempfile.TemporaryDirectory() as folder:
        while time.monotonic() < end:
            order = random.sample([False, True], 2)
            times = {has_ring: burst(RING if has_ring else [], folder) for has_ring in order}
            plain.append(times[False])
            added.append(100 * (times[True] / times[False] - 1))
    medians = (median(random.choices(added, k=len(added))) for _ in range(RESAMPLES))
    low, *_, high = quantiles(medians, n=40)
    print(f"a step takes {median(plain) / 1e6:.2f} ms under a plain recording")
    print(f"a ring adds {median(added):.1f}% ({low:.1f} to {high:.1f}), over {len(added)} pairs")


def measure_memory(storm: str, kernels: str = "10000000") -> None:
    with tempfile.TemporaryDirectory() as folder:
        # STORM makes a graph, after which CUPTI 13.0 leaks enough in the job to end the recording.
        flags = [*RING, "--set", "max_leak=1G", "-o", f"{folder}/t.pftrace"]
        command = ["gpufetto", "record", *flags, "--", storm]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            [*command, "/dev/stdin", "/dev/stdout"], stdin=pipe, stdout=pipe
        ) as job:
            assert job.stdin and job.stdout
            print("| million kernels | resident, MiB | peak so far, MiB |\n|---|---|---|")
            for done in range(BATCH, int(kernels) + 1, BATCH):
                os.write(job.stdin.fileno(), b"one %d\n" % BATCH)
                job.stdout.readline()
                if done % (10 * BATCH) == 0:
                    status = Path(f"/proc/{job.pid}/status").read_text()
                    sizes = dict(re.findall(r"(Vm\w+):\s*(\d+)", status))
                    resident, peak = (int(sizes[key]) >> 10 for key in ["VmRSS", "VmHWM"])
                    print(f"| {done // 10**6} | {resident} | {peak} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "step":
        measure_step(*sys.argv[2:])
    else:
        measure_memory(*sys.argv[2:])
