import contextlib
import shutil
import signal

import pytest

pytest.register_assert_rewrite("harness")

from harness import LIBRARY, ROOT, exhaustive, processors  # noqa: E402
from harness.build import Builds  # noqa: E402
from harness.lab import Lab  # noqa: E402

pytest_plugins = ["harness.selection"]

# A shell's background job ignores Ctrl-C, and would pass that on to the programs that we interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def ui():
    from harness.ui import Ui

    with contextlib.closing(Ui()) as ui:
        yield ui


@pytest.fixture(scope="session")
def builds(tmp_path_factory, worker_id):
    own_folder = tmp_path_factory.getbasetemp()
    # Each worker's folder lies in that of the whole run.
    folder = (own_folder if worker_id == "master" else own_folder.parent) / "standins"
    folder.mkdir(exist_ok=True)
    return Builds(folder)


@pytest.fixture(scope="session")
def current_processor():
    with contextlib.closing(processors.current()) as processor:
        yield processor


@pytest.fixture(scope="session")
def v52_processor():
    with contextlib.closing(processors.v52()) as processor:
        yield processor


def make_lab(request, layout=None, processor="current"):
    lab = Lab(layout, request.getfixturevalue(f"{processor}_processor"))
    request.addfinalizer(lab.cleanup.close)
    if not request.node.get_closest_marker("no_standins"):
        lab.use_standins(request.getfixturevalue("builds").cuda)
    return lab


@pytest.fixture
def lab(request):
    """A lab with the default layout, for what does not depend on the layout."""
    return make_lab(request)


@pytest.fixture(params=["default", "track-event:v52", *exhaustive("track-event:current")])
def each(request):
    """A lab for each layout, on each trace processor that reads it."""
    if request.param == "default":
        return make_lab(request)
    return make_lab(request, *request.param.split(":"))


@pytest.fixture
def alone(lab):
    """The environment of a program that has the module installed, and that nothing injects."""
    shutil.copytree(ROOT / "python/gpufetto", lab.folder / "site/gpufetto")
    shutil.copy(LIBRARY, lab.folder / "site/gpufetto")
    return {"PYTHONPATH": f"{lab.folder}/site:{lab.env['PYTHONPATH']}"}
