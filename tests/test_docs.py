"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
import sys

import pytest
from harness import GPUFETTO, ROOT
from harness.trace import FTRACE_GAPS

PAGES = [
    *(ROOT / f"{name}.md" for name in ["README", "CHANGELOG", "CONTRIBUTING"]),
    *sorted(ROOT.glob("docs/*.md")),
]
SAMPLE = ROOT / "tests/data/kineto.json"


def blocks(language):
    fenced = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    found = [block for page in PAGES for block in fenced.findall(page.read_text())]
    assert found
    return found


def test_commands(lab):
    lab.program("init(); launch(); sync()")[-1].rename(lab.folder / "train.py")
    for folder in ["bin", "logs"]:
        (lab.folder / folder).mkdir()
    (lab.folder / "bin/gpufetto").symlink_to(GPUFETTO)
    (lab.folder / "bin/python").symlink_to(sys.executable)
    for name in ["rank0.json", "logs/rank0.json"]:
        shutil.copy(SAMPLE, lab.folder / name)
    lab.env["PATH"] = f"{lab.folder}/bin:{lab.env['PATH']}"
    for block in blocks("sh"):
        lab.run("sh", "-ec", block)
    for name in ["train", "all"]:
        assert lab.load(lab.folder / f"{name}.pftrace", tolerating=FTRACE_GAPS).calls()


def test_python(lab):
    exports = lab.gpufetto("env").stdout
    library = shlex.split(re.search("GPUFETTO_LIBRARY=(.*)", exports)[1])[0]
    for block in blocks("python"):
        lab.run(*lab.program(block), env={"GPUFETTO_LIBRARY": library})
    assert len(lab.load(lab.folder / "steps.pftrace").slices("forward")) == 1


def test_sql(each):
    each.gpufetto("demo", *each.layout_flags, "-o", each.output)
    trace = each.load()
    for block in blocks("sql"):
        assert trace.rows(block), block


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            plain = [re.sub(r"[^\w -]", "", heading.lower()) for heading in headings]
            assert anchor in [heading.replace(" ", "-") for heading in plain]
