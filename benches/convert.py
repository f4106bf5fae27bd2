#!/usr/bin/env python3
"""Times `gpufetto convert` against `json.load`: convert.py GPUFETTO KINETO_FILE

It repeats the events of a real Kineto file, later and with new ids each time, to
over 300 MB and to a tenth of that.
"""

import gzip
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def enlarge(text: str, copies: int, path: Path) -> None:
    start = text.index("[", text.index('"traceEvents"')) + 1
    end = text.rindex("]")
    pieces = re.split(r'("(?:ts|correlation|External id|id)": ?)(\d+)', text[start:end])
    with path.open("w") as out:
        out.write(text[:start])
        for copy in range(copies):
            moved = (
                str(int(p) + copy * 10_000_000) if i % 3 == 2 else p for i, p in enumerate(pieces)
            )
            out.write("," * (copy > 0) + "".join(moved))
        out.write(text[end:])


def cost(command: list[str]) -> tuple[float, float]:
    """The median of five runs' seconds, and the peak memory in MB."""
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        # Through a small parent, since a child's peak starts from its parent's.
        timed = ["/usr/bin/time", "--format=%M", *command]
        peak = subprocess.run(timed, check=True, capture_output=True).stderr.split()[-1]
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds), int(peak) * 1024 / 1e6


def main(gpufetto: str, source: str) -> None:
    with gzip.open(source, "rt") if source.endswith(".gz") else open(source) as file:
        text = file.read()
    copies = -(-30_000_000 // len(text))
    print(
        "| input, MB | convert, s | its memory, MB | `json.load`, s | its memory, MB |\n"
        + "|---" * 5
        + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "input.json"
        for size in (copies, copies * 10):
            enlarge(text, size, path)
            ours = cost([gpufetto, "convert", str(path), "-o", f"{folder}/output.pftrace"])
            theirs = cost(
                [
                    sys.executable,
                    "-c",
                    f"import json, os; data = json.load(open('{path}')); os._exit(0)",
                ]
            )
            print(
                f"| {os.path.getsize(path) / 1e6:.0f} |",
                *(f"{s:.2f} | {mb:.0f} |" for s, mb in (ours, theirs)),
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
