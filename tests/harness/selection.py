"""A pytest plugin that decides which cases run, and which of them may skip."""

import re

import pytest

# With --strict-skips, a skip for any other reason is a failure.
EXPECTED_SKIPS = [
    # No registry has this program of Perfetto's.
    r"traced_relay is not on PATH",
    # No registry has a trace processor that is newer than v55.
    r"TRACE_PROCESSOR does not name a trace processor of v\d+ or later",
    # These are other people's traces, or large ones.
    r"\S+ is not in a folder `shared` beside the checkout",
]


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the cases marked `exhaustive`")
    parser.addoption("--strict-skips", action="store_true", help="fail on an unexpected skip")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        left_out = [item for item in items if item.get_closest_marker("exhaustive")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return judged((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return judged((yield), collector.config)


def judged(report, config):
    """Turns an unexpected skip of a case or of a whole file into a failure."""
    if report.skipped and config.getoption("--strict-skips"):
        _path, _line, message = report.longrepr
        reason = message.removeprefix("Skipped: ")
        if not any(re.fullmatch(expected, reason) for expected in EXPECTED_SKIPS):
            report.outcome = "failed"
            report.longrepr = f"This skip is not among those that are expected: {reason}"
    return report
