"""What `gpufetto report` is asked about, and how it shows on a terminal and as a page."""

import os
import pty
import termios

import pytest
from harness import GPUFETTO, MS
from harness.job import Job, compute
from harness.report import DATA, kinds, report

HOSTILE = [
    "<script>document.title = 'run'</script>",
    '"><img src=x onerror="document.title = \'run\'">',
    "</style></table><!-- &amp;",
    "\x1b]0;title\x07\x1b[2J\r\u202eevil",
]


@pytest.fixture
def ranks(lab):
    """Three ranks of which the last waits for its host."""

    def body(job, _):
        with job.range("forward"):
            compute(job)
        with job.range("backward"):
            job.launch("grad", 3000)
        job.host(30_000 * (job.rank == 2))

    (lab.folder / "logs").mkdir()
    for rank in range(3):
        Job(rank).steps(body, 10).save(lab.folder / f"logs/rank{rank}.json")
    return lambda *flags: report(lab, "logs", *flags)


def counts(result):
    return {row["name"]: row["count"] for row in result["kernels"]}


def test_a_folder_of_ranks_names_the_rank_and_not_its_pid(lab, ranks):
    (finding,) = ranks()["findings"]
    assert (finding["rank"], finding["pid"]) == (2, 102)
    text = lab.gpufetto("report", "logs").stdout
    assert text.startswith("Findings") and "rank 2" in text and "pid" not in text


@pytest.mark.parametrize("spelled", ["2.0", '"2"'])
def test_a_rank_is_read_however_it_is_spelled(lab, spelled):
    path = Job(2).steps(compute).save(lab.folder / "job.json")
    path.write_text(path.read_text().replace('"rank": 2', f'"rank": {spelled}'))
    assert report(lab, path)["processes"][0]["rank"] == 2


def test_flags_narrow_the_question(ranks):
    assert counts(ranks()) == {"gemm": 120, "grad": 30, "embed": 30, "update": 30}
    assert counts(ranks("--top", "2")) == {"gemm": 120, "grad": 30}
    assert counts(ranks("--range", "backward")) == {"grad": 30}
    assert ranks("--rank", "0,1")["findings"] == []
    assert ranks("--pid", "102") == ranks("--rank", "2")
    assert counts(ranks("--pid", "102"))["grad"] == 10
    window = ranks("--rank", "0", "--from", "13.5ms", "--to", "38ms")
    assert counts(window)["grad"] == 2 and window["gpus"][0]["span_ns"] == 26 * MS


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--rank", "7"], "no rank 7, only rank 0, rank 1, rank 2"),
        (["--range", "backwards"], "no range named `backwards`"),
        (["--step", "round"], "no range named `round`"),
        (["--from", "1h"], "none of its GPU work lies within"),
        (["--from", "2s", "--to", "1s"], "--from must be before --to"),
        (["--html", "missing/page.html"], "cannot write missing/page.html"),
        (["logs/rank0.json", "--html", "logs/rank0.json"], "both an input and the output"),
    ],
)
def test_a_question_that_has_no_answer_is_an_error(lab, ranks, flags, said):
    assert said in lab.gpufetto("report", "logs", *flags, status=1).stderr


def test_short_names_tell_kernels_apart(lab):
    job, template = (
        Job(),
        "void at::native::elementwise_kernel<128, 4, at::native::{}<float> >(int)",
    )
    for functor in ["MulFunctor", "AddFunctor"]:
        job.launch(template.format(functor))
    text = lab.gpufetto("report", job.save(lab.folder / "job.json")).stdout
    assert "MulFunctor" in text and "AddFunctor" in text and "at::native" not in text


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
                job.launch(name)

    return Job().steps(body).save(lab.folder / "<b>\x1b[2J.json")


def test_names_stay_text_on_a_terminal(lab, hostile):
    quiet = Job().steps(compute).save(lab.folder / "quiet.json")
    for command in [["report", hostile], ["diff", quiet, hostile]]:
        text = lab.gpufetto(*command).stdout
        assert "evil" in text and text.replace("\n", "").isprintable()
    assert set(counts(report(lab, hostile))) == set(HOSTILE)
    error = lab.gpufetto("report", hostile, "--range", "x", status=1).stderr
    assert error.strip().isprintable()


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
