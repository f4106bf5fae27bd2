#!/usr/bin/env python3
"""Times `gpufetto convert` against `json.load`: convert.py GPUFETTO KINETO_FILE

It repeats the events of a real Kineto file, later and with new ids each time, to
over 300 MB and to a tenth of that.
"""

import os
import sys
import tempfile
from pathlib import Path

from measure import cost, enlarge, read_text


def main(gpufetto: str, source: str) -> None:
    text = read_text(source)
    copies = -(-30_000_000 // len(text))
    print(
        "| input, MB | convert, s | its memory, MB | `json.load`, s | its memory, MB |\n"
        + "|---" * 5
        + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "input.json"
        for size in (copies, copies * 10):
            with path.open("w") as out:
                out.writelines(enlarge(text, size))
            ours = cost([gpufetto, "convert", str(path), "-o", f"{folder}/output.pftrace"])
            theirs = cost(
                [
                    sys.executable,
                    "-c",
                    f"import json, os; data = json.load(open('{path}')); os._exit(0)",
                ]
            )
            print(f"| {os.path.getsize(path) / 1e6:.0f} | {ours} | {theirs} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
