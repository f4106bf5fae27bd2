"""Findings on a real GPU. It compares the times of separate runs, so the machine must be idle.

The traces in tests/data/culprits were recorded in this way on an H100. The paths and the command
lines of that machine were then taken out of them.
"""

import json

from harness import GPU_PYTHON, ROOT
from harness.lab import need_ftrace
from harness.report import CULPRITS, assert_culprit_is_named

PROGRAM = [GPU_PYTHON, ROOT / "tests/gpu/programs/culprits.py"]


def test_the_first_finding_is_the_planted_fault(gpu):
    need_ftrace(gpu)
    step_ns = {}
    for name in ["healthy", *CULPRITS]:
        fault, *flags = name.replace("-", " --").split()
        run = gpu.gpufetto("record", "-o", f"{name}.pftrace", *flags, "--", *PROGRAM, fault)
        step_ns[name] = int(run.stdout)
    (gpu.folder / "step_ns.json").write_text(json.dumps(step_ns))
    for name in step_ns:
        assert_culprit_is_named(gpu, gpu.folder, name)
