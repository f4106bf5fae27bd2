#!/usr/bin/env python3
"""Compares the cost that `report` gives for a planted fault with what the fault really costs.

    findings.py [FOLDER]     keeps the traces and their step times in FOLDER

It records culprits.py once with each fault, and once with none. Since it compares the times of
separate runs, the machine must be idle. It needs gpufetto on PATH, and PyTorch.

The traces in tests/data/culprits were recorded in this way on an H100. The paths and the command
lines of that machine were then taken out of them.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAM = Path(__file__).with_name("culprits.py")
# For each run: the fault, and the flags of `record`.
RUNS: dict[str, tuple[str, list[str]]] = {
    "healthy": ("healthy", []),
    "loader": ("loader", []),
    "loader-system": ("loader", ["--system"]),
    "item": ("item", []),
    "pageable": ("pageable", []),
}


def record(trace: Path, fault: str, flags: list[str]) -> int:
    """Returns the nanoseconds of a step, as the program itself timed them."""
    command = ["gpufetto", "record", "-o", str(trace), *flags, "--", sys.executable, str(PROGRAM)]
    run = subprocess.run([*command, fault], capture_output=True, text=True)
    if run.returncode != 0:
        sys.exit(run.stderr)
    return int(run.stdout)


def compared(ours: float, true: float) -> str:
    return f"{ours / 1e6:.1f} ms against {true / 1e6:.1f} ms ({ours / true - 1:+.1%})"


def measure(folder: Path) -> None:
    step_ns: dict[str, int] = {}
    for name, (fault, flags) in RUNS.items():
        if "--system" in flags and not os.access("/sys/kernel/tracing/tracing_on", os.W_OK):
            print(f"{name} is skipped, since ftrace is not permitted here.")
            continue
        trace = folder / f"{name}.pftrace"
        step_ns[name] = record(trace, fault, flags)
        report = json.loads(subprocess.check_output(["gpufetto", "report", "--json", trace]))
        print(f"{name}: the step takes {compared(report['steps'][0]['median_ns'], step_ns[name])}.")
        if not report["findings"]:
            print("  There is no finding.")
            continue
        first, true_cost = report["findings"][0], step_ns[name] - step_ns["healthy"]
        cost = f", at {compared(first['cost_ns'], true_cost)}" if true_cost else ""
        print(f"  The first finding is {first['kind']}{cost}.")
    (folder / "culprits.json").write_text(json.dumps(step_ns))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, nargs="?")
    with tempfile.TemporaryDirectory() as temporary:
        folder = parser.parse_args().folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        measure(folder)


if __name__ == "__main__":
    main()
