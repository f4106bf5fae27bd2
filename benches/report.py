#!/usr/bin/env python3
"""Times `gpufetto report` and `open`: report.py GPUFETTO KINETO_FILE

First on the file itself, against Holistic Trace Analysis, which must be installed. Then on traces
of one and ten million kernels, which repeat those of its events that a recording would have.
`open` is timed until it prints its link, by when it holds all that it will serve.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import cost, enlarge, read_text

RECORDED = {"kernel", "gpu_memcpy", "gpu_memset", "cuda_runtime", "cuda_driver", "user_annotation"}
IMPORT_PEER = "from hta.trace_analysis import TraceAnalysis"
RUN_PEER = f"""{IMPORT_PEER}
import sys
analysis = TraceAnalysis(trace_dir=sys.argv[1])
analysis.get_temporal_breakdown(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
analysis.get_idle_time_breakdown(visualize=False)
"""


def row(name: str, command: list[str]) -> None:
    print(f"| {name} | {cost(command)} |", flush=True)


def seconds_until_open(gpufetto: str, trace: str) -> float:
    command = [gpufetto, "open", trace, "--port", "0"]
    over_ssh = os.environ | {"SSH_CONNECTION": "1", "BROWSER": ""}
    began = time.perf_counter()
    with subprocess.Popen(command, env=over_ssh, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        assert any("http://127.0.0.1" in line for line in server.stderr)
        seconds = time.perf_counter() - began
        server.kill()
    return seconds


def convert(gpufetto: str, text: str, copies: int, trace: str) -> None:
    command = [gpufetto, "convert", "-", "-o", trace]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as converter:
        assert converter.stdin
        converter.stdin.writelines(enlarge(text, copies))
    assert converter.returncode == 0


def main(gpufetto: str, source: str) -> None:
    text = read_text(source)
    events = [event for event in json.loads(text)["traceEvents"] if event.get("cat") in RECORDED]
    kernels = sum(event["cat"] == "kernel" for event in events)
    print("| | s | memory, MB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "rank0.json").write_text(text)
        row(f"`report`, {len(text) / 1e6:.0f} MB of JSON", [gpufetto, "report", folder])
        row("Holistic Trace Analysis", [sys.executable, "-c", RUN_PEER, folder])
        row("of which its imports", [sys.executable, "-c", IMPORT_PEER])

        trace, copies = f"{folder}/large.pftrace", -(-1_000_000 // kernels)
        for size in (copies, copies * 10):
            convert(gpufetto, json.dumps({"traceEvents": events}), size, trace)
            row(f"`report`, {size * kernels:,} kernels", [gpufetto, "report", trace])
            seconds = sorted(seconds_until_open(gpufetto, trace) for _ in range(5))
            spread = f"{statistics.median(seconds):.2f} ({seconds[0]:.2f} to {seconds[-1]:.2f})"
            print(f"| `open`, {size * kernels:,} kernels | {spread} | |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
