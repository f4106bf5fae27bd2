"""CI relies on harness/selection.py to notice tests that have silently stopped running."""

import subprocess
import sys

import pytest
from harness import ROOT

CASES = """
import pytest
def test_expected_skip(): pytest.skip("traced_relay is not on PATH")
def test_other_skip(): pytest.skip("micromamba is not on PATH")
@pytest.mark.exhaustive
def test_in_the_middle_of_a_matrix(): pass
"""


@pytest.mark.parametrize(
    ("flags", "summary"),
    [
        ([], "2 skipped, 1 deselected"),
        (["--all"], "1 passed, 2 skipped"),
        (["--strict-skips"], "1 failed, 1 skipped, 1 deselected"),
    ],
)
def test_which_cases_run_and_which_may_skip(tmp_path, flags, summary):
    (tmp_path / "test_cases.py").write_text(CASES)
    command = [sys.executable, "-m", "pytest", "--quiet", "-p", "harness.selection", *flags]
    env = {"PYTHONPATH": ROOT / "tests"}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.stdout.splitlines()[-1].startswith(summary), result.stdout
    assert result.returncode == ("failed" in summary)
