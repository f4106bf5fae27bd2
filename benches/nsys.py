#!/usr/bin/env python3
"""Times `gpufetto convert` on Nsight Systems' SQLite: nsys.py GPUFETTO EXPORT.sqlite

It repeats the events of a real export, later and with new ids each time, to a million kernels and
to a tenth of that: once without NVTX, and once with.
"""

import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

from measure import cost

KINDS = ["KERNEL", "MEMCPY", "MEMSET", "RUNTIME", "SYNCHRONIZATION"]
CUDA = [f"CUPTI_ACTIVITY_KIND_{kind}" for kind in KINDS]


def enlarge(path: Path, kernels: int, has_nvtx: bool) -> int:
    """Returns how many events it then has."""
    database = sqlite3.connect(path)

    def value(sql: str) -> int:
        return int(database.execute(f"SELECT {sql}").fetchone()[0])

    copies = -(-kernels // value(f"count() FROM {CUDA[0]}"))
    period = 2 * value(f"max(end) - min(start) FROM {CUDA[0]}")
    steps = {"start": period, "end": period}
    steps["correlationId"] = 2 * value(f"max(correlationId) FROM {CUDA[0]}")
    if not has_nvtx:
        database.execute("DELETE FROM NVTX_EVENTS")
    for table in [*CUDA, "NVTX_EVENTS"]:
        names = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
        moved = ", ".join(f"{it} + {steps[it]} * ?1" if it in steps else it for it in names)
        original = f"{table} WHERE rowid <= {value(f'coalesce(max(rowid), 0) FROM {table}')}"
        insert = f"INSERT INTO {table} SELECT {moved} FROM {original}"
        database.executemany(insert, ([copy] for copy in range(1, copies)))
    database.commit()
    return sum(value(f"count() FROM {table}") for table in [*CUDA, "NVTX_EVENTS"])


def main(gpufetto: str, source: str) -> None:
    print("| kernels | rows | input, MB | convert, s | its memory, MB |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "input.sqlite"
        for has_nvtx in (False, True):
            for kernels in (100_000, 1_000_000):
                shutil.copyfile(source, path)
                rows = enlarge(path, kernels, has_nvtx)
                spent = cost([gpufetto, "convert", str(path), "-o", f"{folder}/output"])
                size = path.stat().st_size / 1e6
                print(f"| {kernels:,} | {rows:,} | {size:.0f} | {spent} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
