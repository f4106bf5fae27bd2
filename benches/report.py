#!/usr/bin/env python3
"""Times `gpufetto report`: report.py GPUFETTO KINETO_FILE

First on the file itself, against Holistic Trace Analysis, which must be installed. Then on traces
of one and ten million kernels, which repeat those of its events that a recording would have.
"""

import json
import subprocess
import sys
import tempfile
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


if __name__ == "__main__":
    main(*sys.argv[1:])
