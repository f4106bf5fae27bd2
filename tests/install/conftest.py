import pathlib
import re

import pytest
from harness import GPUFETTO


@pytest.fixture
def injected(lab):
    """The library that the executable carries, unpacked."""
    return pathlib.Path(re.search("GPUFETTO_LIBRARY='(.*)'", lab.gpufetto("env").stdout)[1])


@pytest.fixture
def package():
    """The Python package in the environment that the executable is in."""
    (folder,) = GPUFETTO.parents[1].glob("lib/python3*/site-packages/gpufetto")
    return folder
