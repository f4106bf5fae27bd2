"""The release wheel runs on any Python 3, and on glibc 2.28."""

import platform
import re

from harness import GPUFETTO


def test_its_tag(package):
    (metadata,) = package.parent.glob("gpufetto-*.dist-info/WHEEL")
    tags = re.findall("^Tag: (.*)", metadata.read_text(), re.MULTILINE)
    assert tags == [f"py3-none-manylinux_2_28_{platform.machine()}"]


def test_nothing_needs_a_newer_glibc(lab, package, injected):
    """auditwheel cannot see the libraries that are inside the executable."""
    for file in [GPUFETTO, package / "libgpufetto.so", *injected.parent.iterdir()]:
        needs = lab.run("readelf", "--version-info", file).stdout
        assert max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", needs)) <= 28, file
