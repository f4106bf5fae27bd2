import pathlib

import pytest
from harness import GPUFETTO


@pytest.fixture
def injected(lab):
    """Returns the path to which the executable unpacks `libgpufetto.so`."""
    return pathlib.Path(lab.gpufetto("run", "--", "printenv", "GPUFETTO_LIBRARY").stdout.strip())


@pytest.fixture
def package():
    """Returns the folder of the Python package that was installed with the executable."""
    (folder,) = GPUFETTO.parents[1].glob("lib/python3*/site-packages/gpufetto")
    return folder
