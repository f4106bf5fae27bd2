import functools
import shutil
import signal

import pytest
from harness import LIBRARY, ROOT
from harness.build import Builds
from harness.lab import Lab
from harness.trace import NativeEngine, modern_processor

pytest.register_assert_rewrite("harness.report")

NO_PROCESSOR = "no trace processor of v55 or later in TRACE_PROCESSOR or on PATH"

# A shell's background job ignores Ctrl-C, and would pass that on to the programs that we interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def ui():
    from harness.ui import Ui

    ui = Ui()
    yield ui
    ui.close()


@pytest.fixture(scope="session")
def builds(tmp_path_factory):
    return Builds(tmp_path_factory.mktemp("standins"))


def make_lab(request, reader, builds):
    version, layout = reader.split(":")
    if version == "v52":
        from harness.ui import WasmEngine

        lab = Lab(layout, functools.partial(WasmEngine, request.getfixturevalue("ui")))
    elif modern_processor():
        lab = Lab(layout, NativeEngine)
    else:
        pytest.skip(NO_PROCESSOR)
    request.addfinalizer(lab.cleanup.close)
    if builds:
        lab.use_standins(builds.cuda)
    return lab


def best_reader():
    return "modern:gpu" if modern_processor() else "v52:track-event"


@pytest.fixture(params=["v52:track-event", "modern:gpu", "modern:track-event"])
def each(request, builds):
    """A lab for each layout, on each trace processor that reads it."""
    return make_lab(request, request.param, builds)


@pytest.fixture
def lab(request, builds):
    """One lab, for what does not depend on the layout."""
    return make_lab(request, best_reader(), builds)


@pytest.fixture
def alone(lab):
    """The environment of a program that has the module installed, and that nothing injects."""
    shutil.copytree(ROOT / "python/gpufetto", lab.folder / "site/gpufetto")
    shutil.copy(LIBRARY, lab.folder / "site/gpufetto")
    return {"PYTHONPATH": f"{lab.folder}/site:{lab.env['PYTHONPATH']}"}


@pytest.fixture
def gpu(request):
    """A lab with no stand-ins."""
    return make_lab(request, best_reader(), None)
