#!/usr/bin/env python3
"""Times `gpufetto report` on a large job: ranks.py GPUFETTO [RANKS]

Each rank has 20,000 kernels, of which one in six is a collective: mostly among the eight ranks of
a host, and twice a step across hosts. Every host's clock is wrong by up to five seconds, and one
rank waits 48 ms for its DataLoader in each step. It is timed as PyTorch's files, and as ours.
"""

import functools
import gzip
import json
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import cost

KERNELS, STEPS, HOST_SIZE = 20_000, 40, 8
DELAY, PID = 48_000, 4000


@functools.cache
def events(ranks: int, is_straggler: bool, is_on_its_host: bool) -> str:
    """With @HOST@ and @PLACE@ for the first ranks of the rank's two groups. In microseconds."""
    lengths, found = random.Random(1), []
    per_step, now = KERNELS // STEPS, 1000

    def add(category: str, name: str, start: int, end: int, row: int, **args: object) -> None:
        place = {"pid": PID if row == PID else 0, "tid": row, "ts": start, "dur": end - start}
        found.append({"ph": "X", "cat": category, "name": name, **place, "args": args})

    for step in range(STEPS):
        began = now
        if is_straggler:
            add("user_annotation", "enumerate(DataLoader)#__next__", now + 1, now + DELAY, PID)
        launched = now = now + DELAY * is_straggler + 10
        must_wait = not is_straggler
        for index in range(per_step):
            number, length = step * per_step + index + 1, lengths.randint(40, 400)
            name, args = f"gemm_{index % 40}", dict[str, object]()
            is_across = index >= per_step - 2
            if is_across or index % 6 == 5:
                size = ranks // HOST_SIZE if is_across else HOST_SIZE
                name = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL"
                args = {"Collective name": "allreduce", "dtype": "BFloat16", "Group size": size}
                args |= {"In msg nelems": 1 << 22, "Out msg nelems": 1 << 22, "Seq": number}
                args["Process Group Name"] = "data @PLACE@" if is_across else "tensor @HOST@"
                if must_wait and (is_across or is_on_its_host):
                    length, must_wait = length + DELAY, False
            add("cuda_runtime", "cudaLaunchKernel", launched, launched + 4, PID, correlation=number)
            add("kernel", name, now + 6, now + 6 + length, 7, correlation=number, stream=7, **args)
            launched, now = launched + 5, now + 6 + length
        add("cuda_runtime", "cudaDeviceSynchronize", launched, now + 2, PID)
        add("user_annotation", f"ProfilerStep#{step}", began, now + 3, PID)
        now += 4
    return json.dumps(found)


def write_rank(gpufetto: str, folder: Path, ranks: int, straggler: int, rank: int) -> None:
    host, place = divmod(rank, HOST_SIZE)
    error = random.Random(host).randint(-5 * 10**9, 5 * 10**9)
    header = {"distributedInfo": {"rank": rank}, "host_name": f"node{host}"}
    text = json.dumps(header | {"baseTimeNanoseconds": 10**18 + error})[:-1] + ', "traceEvents": '
    body = events(ranks, rank == straggler, host == straggler // HOST_SIZE)
    text += body.replace("@HOST@", str(host)).replace("@PLACE@", str(place)) + "}"
    source = folder / f"json/rank{rank}.json.gz"
    source.write_bytes(gzip.compress(text.encode(), 1))
    convert = [gpufetto, "convert", str(source), "-o", f"{folder}/pftrace/rank{rank}.pftrace"]
    subprocess.run(convert, check=True, capture_output=True)


def main(gpufetto: str, ranks: int) -> None:
    straggler = ranks * 2 // 3
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(4) as pool:
        folders = [Path(name, kind) for kind in ["json", "pftrace"]]
        for folder in folders:
            folder.mkdir()
        write = functools.partial(write_rank, gpufetto, Path(name), ranks, straggler)
        list(pool.map(write, range(ranks)))
        print("| | s | memory, MB |\n|---|---|---|")
        for folder in folders:
            command = [gpufetto, "report", "--json", str(folder)]
            report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
            assert [it["rank"] for it in report["stragglers"]] == [straggler]
            print(f"| {folder.name} | {cost(command)} |", flush=True)
        print(report["findings"][0]["summary"])


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 1024)
