"""What the benchmarks of commands share: large inputs from a real one, and a command's cost."""

import gzip
import re
import statistics
import subprocess
import time
from collections.abc import Iterator


def read_text(path: str) -> str:
    with gzip.open(path, "rt") if path.endswith(".gz") else open(path) as file:
        return file.read()


def enlarge(text: str, copies: int) -> Iterator[str]:
    """The pieces of a Kineto file whose events repeat, later and with new ids each time."""
    start = text.index("[", text.index('"traceEvents"')) + 1
    end = text.rindex("]")
    moving = re.compile(r'("(?:ts|correlation|External id|id)": ?)(\d+)')
    numbers = [int(number) for _, number in moving.findall(text, start, end)]
    template = moving.sub(r"\1%d", text[start:end].replace("%", "%%"))
    yield text[:start]
    for copy in range(copies):
        yield "," * (copy > 0) + template % tuple(number + copy * 10_000_000 for number in numbers)
    yield text[end:]


def cost(command: list[str]) -> str:
    """Two cells of a table: five runs' median seconds with their range, and the peak MB."""
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        # Through a small parent, since a child's peak starts from its parent's.
        timed = ["/usr/bin/time", "--format=%M", *command]
        peak = subprocess.run(timed, check=True, capture_output=True).stderr.split()[-1]
        seconds.append(time.perf_counter() - began)
    spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
    return f"{statistics.median(seconds):.2f} ({spread}) | {int(peak) * 1024 / 1e6:.0f}"
