"""How `gpufetto report` shows in a real browser and on a terminal."""

import os
import pty
import termios

import pytest
from harness import DATA, GPUFETTO
from harness.job import Cluster, Job, compute
from harness.report import kinds, report

pytestmark = pytest.mark.no_standins

HOSTILE = [
    "<script>document.title = 'run'</script>",
    '"><img src=x onerror="document.title = \'run\'">',
    "</style></table><!-- &amp;",
    "\x1b]0;title\x07\x1b[2J\r\u202eevil",
]


def test_progress_shows_on_a_terminal_alone(lab):
    trace = DATA / "culprits/healthy.pftrace"
    screen, terminal = pty.openpty()
    lab.cleanup.callback(os.close, screen)
    lab.cleanup.callback(os.close, terminal)
    termios.tcsetwinsize(terminal, (24, 200))
    os.set_blocking(screen, False)
    lab.gpufetto("report", trace, stderr=terminal, env={"TERM": "xterm"})
    assert b"healthy.pftrace" in os.read(screen, 4096)
    assert lab.run(GPUFETTO, "report", trace).stderr == ""


@pytest.fixture
def hostile(lab):
    def body(job, step):
        for name in HOSTILE:
            with job.range(name):
                job.host(10_000 if step != 8 else 40_000)
                job.launch(name, 1000)

    return Job().steps(body).save(lab.folder / "<b>\x1b[2J.json")


def test_the_page_has_its_charts_needs_nothing_and_keeps_names_as_text(lab, ui, hostile):
    path = lab.folder / "page.html"
    result = report(lab, hostile, "--html", path)
    page, requests = ui.browser.new_page(), []
    lab.cleanup.callback(page.close)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())

    assert requests == [path.as_uri()] and page.title().startswith("gpufetto")
    assert page.locator("script, img, b").count() == 0
    assert kinds(result["findings"]) == ["host_stall", "slow_steps"]
    assert page.locator("#findings strong").all_inner_texts() == [
        finding["summary"] for finding in result["findings"]
    ]

    def sizes(bars, side):
        return [bar.bounding_box()[side] for bar in bars.all()]

    def section(title):
        return page.locator("section", has=page.get_by_role("heading", name=title))

    heights = sizes(section("Step times").locator(".step"), "height")
    assert len(heights) == 12 and heights[8] / heights[5] == pytest.approx(4, rel=0.05)
    assert sizes(section("no kernel ran").locator(".bar"), "width")[0] > 100
    widths = sizes(section("GPU time by range").locator(".bar"), "width")
    assert widths[1:] == pytest.approx([widths[0] / 4] * 4, rel=0.05)
    for name in HOSTILE[:3]:
        assert name in section("GPU time by range").inner_text()


def test_the_page_shows_ranks_against_steps(lab, ui):
    def body(job, step):
        job.host(30_000 * (job.rank == 41 and step > 8))
        compute(job)

    report(lab, Cluster(70).steps(body).save(lab.folder / "job"), "--html", "page.html")
    page = ui.browser.new_page()
    page.goto((lab.folder / "page.html").as_uri())
    cells = page.locator("#ranks .rank div").evaluate_all(
        "cells => cells.map(it => [it.title, getComputedStyle(it).backgroundColor])"
    )
    page.close()
    hot = [title for title, color in cells if color != cells[0][1]]
    assert len(cells) == 35 * 12
    assert hot == [f"rank 41, GPU 41, step {step}: 30.0 ms" for step in (9, 10, 11)]
