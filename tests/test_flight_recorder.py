"""`record --last`, which keeps a ring and saves it, and `record --every`."""

import datetime
import os
import signal
import textwrap

import pytest
from harness import GPUFETTO, MS, wait_for
from harness.lab import finish
from harness.memory import finding
from harness.report import assert_perfetto_agrees, kinds, line_at, report
from harness.trace import IS_NOT_SAMPLE

HELPERS = """
    import gpufetto
    n = nvtx(); init()
    def step(number, stall=0):
        n.push(b"step")
        launch("forward", duration=5 * MS)
        if stall: time.sleep(stall)  # the stall
        launch("backward", duration=5 * MS, stream=8); sync()
        n.mark(b"%d" % number)
        n.pop()
    def train(steps, first=0):
        for number in range(first, first + steps): step(number)
"""


@pytest.fixture(autouse=True)
def patience(lab):
    lab.shorten(stacks_answer="30s")


def program(source):
    return textwrap.dedent(HELPERS) + textwrap.dedent(source)


def saves(lab):
    return sorted(lab.folder.glob("trace.*.pftrace"))


def marks(trace):
    """The numbers of the steps that a trace has."""
    names = trace.column("SELECT name FROM slice WHERE name GLOB '[0-9]*' ORDER BY ts")
    return [int(name) for name in names]


def start(lab, source, *flags, **options):
    recorder = lab.spawn(*lab.record_command(program(source), *flags), **options)
    assert recorder.stdout.readline() == "here\n", recorder.stderr.read()
    return recorder


def test_the_end_saves_only_the_last_stretch_and_the_file_stands_alone(each):
    source = "n.push(b'epoch'); launch('once', stream=9); train(500); n.pop()"
    result = each.run(*each.record_command(program(source), "--last", "1s"))
    (path,) = saves(each)
    assert path.name == "trace.001.pftrace" and not each.output.exists()
    assert "1001 kernels" in result.stderr and "nothing lost" in result.stderr
    ours, trace = assert_perfetto_agrees(each, path)
    kept = marks(trace)
    assert kept[0] > 0 and kept == list(range(kept[0], 500))
    assert (ours["saved_for"], ours["warnings"]) == (["end"], [])
    assert ours["steps"][0]["range"] == "step"
    assert not trace.slices("once")
    # The range around all the steps began long before the file does.
    parents = f"""
        SELECT DISTINCT parent.name, parent.dur > 0 AS has_ended
        FROM slice LEFT JOIN slice parent ON parent.id = slice.parent_id
        WHERE slice.name = 'step' AND {IS_NOT_SAMPLE}"""
    assert trace.tuples(parents) == [("epoch", 1)]
    assert len(trace.arrows()) >= trace.count() - 2


def test_a_job_that_is_killed_keeps_its_last_steps_and_all_its_ranks(lab):
    rank = lab.program(program("train(200); time.sleep(1.5); os.kill(os.getpid(), 9)"))
    command = " ".join(map(str, rank))
    shell = ["sh", "-c", f"RANK=0 {command} & RANK=1 {command}; wait; kill -9 $$"]
    lab.run(*lab.record_command(shell, "--last", "1s"), status=-9)
    (path,) = saves(lab)
    assert marks(lab.load(path)).count(199) == 2
    result = report(lab, path)
    assert [steps["rank"] for steps in result["steps"]] == [0, 1]
    assert "has no end" in result["warnings"][0]["message"]


def test_a_trigger_and_a_signal_save_and_no_file_is_ever_replaced(lab):
    older = lab.folder / "trace.001.pftrace"
    older.write_text("from an earlier run")
    source = """
        train(20); gpufetto.trigger("odd loss"); print("here")
        while not os.path.exists("stop"): step(999)"""
    recorder = start(lab, source, "--last", "1m")
    wait_for(lambda: len(saves(lab)) == 2)
    # The program has no handler, so the signal would end it if it were passed on.
    os.kill(recorder.pid, signal.SIGUSR1)
    wait_for(lambda: len(saves(lab)) == 3)
    (lab.folder / "stop").touch()
    finish(recorder)
    assert older.read_text() == "from an earlier run"
    results = [report(lab, path) for path in saves(lab)[1:]]
    assert [it["saved_for"] for it in results] == [["trigger"], ["signal"], ["end"]]
    assert all("input" not in kinds(it["warnings"]) for it in results)
    assert marks(lab.load(saves(lab)[1]))[:20] == list(range(20))
    # The three files hold the same steps, which must not be counted three times.
    older.unlink()
    together = report(lab, ".")
    assert together["kernels"] == results[-1]["kernels"]
    assert "a later save" in together["warnings"][-1]["message"]


def test_saves_are_limited_in_number_for_each_reason(lab):
    source = """
        print("here")
        while not os.path.exists("stop"): train(5); gpufetto.trigger("again")"""
    recorder = start(lab, source, "--last", "1s", "--max-saves", "2")
    wait_for(lambda: "--max-saves" in recorder.stderr.readline())
    os.kill(recorder.pid, signal.SIGUSR1)
    wait_for(lambda: len(saves(lab)) == 3)
    (lab.folder / "stop").touch()
    finish(recorder)
    reasons = [report(lab, path)["saved_for"] for path in saves(lab)]
    assert reasons == [["trigger"], ["trigger"], ["signal"], ["end"]]


def test_one_slow_step_is_saved_and_the_report_leads_with_its_cause(lab):
    source = "train(100); step(100, stall=3); train(500, first=101)"
    lab.run(*lab.record_command(program(source), "--last", "2s", "--save-on", "slow-step=2s"))
    slow, end = saves(lab)
    assert 100 in marks(lab.load(slow)) and 100 not in marks(lab.load(end))
    result = report(lab, slow)
    assert result["saved_for"] == ["slow-step"]
    assert line_at(result["findings"][0]["source"]).endswith("the stall"), result["findings"]


def test_a_failed_allocation_is_saved_at_once_even_if_its_process_dies_of_it(lab):
    source = "train(20); driver.sim_malloc(c.byref(u64()), u64(1 << 50)); os.kill(os.getpid(), 9)"
    dying = lab.program(program(source))
    shell = ["sh", "-c", " ".join(map(str, dying)) + "; echo here; read line"]
    recorder = lab.spawn(*lab.record_command(shell, "--last", "1m", "--save-on", "oom"))
    (path,) = wait_for(lambda: saves(lab))
    result = report(lab, path)
    assert result["saved_for"] == ["oom"]
    assert "sim_malloc" in line_at(finding(result, "out_of_memory")["source"])
    finish(recorder, input="\n")


def test_a_hang_is_saved_once_with_the_steps_before_it_and_the_stacks(lab):
    source = "train(50); print('here')\nthreading.Event().wait()  # the hang"
    recorder = start(lab, source, "--last", "1s", "--save-on", "hang=3s")
    wait_for(lambda: " on hang" in recorder.stderr.readline())
    (path,) = saves(lab)
    assert marks(lab.load(path))[-1] == 49
    first = report(lab, path)["findings"][0]
    assert first["kind"] == "hang" and line_at(first["source"]).endswith("the hang")
    recorder.terminate()
    assert " on hang" not in finish(recorder, status=-signal.SIGTERM).stderr


def test_an_idle_server_is_no_hang_and_a_running_job_can_be_given_a_ring(lab):
    job = lab.dormant(program(""))
    flags = ["--last", "1s", "--save-on", "hang=1s", "-o", lab.output, "-v"]
    recorder = lab.spawn(GPUFETTO, "record", "--pid", job.pid, *flags)
    wait_for(lambda: "recording 1 process" in recorder.stderr.readline())
    job.do("train(300)")
    wait_for(lambda: "the job is idle" in recorder.stderr.readline())
    recorder.terminate()
    finish(recorder)
    (path,) = saves(lab)
    kept = marks(lab.load(path))
    assert kept[0] > 0 and kept == list(range(kept[0], 300))
    assert report(lab, path)["saved_for"] == ["end"]


def test_a_full_ring_says_that_it_has_less_than_was_asked_for(lab):
    source = "for _ in range(100): storm(100); time.sleep(0.04)"
    flags = ["--last", "5s", "--max-size", "512K", "--no-compress"]
    result = lab.run(*lab.record_command(program(source), *flags))
    (path,) = saves(lab)
    assert "the ring is full" in result.stderr and path.stat().st_size < 520 << 10
    assert 0 < lab.load(path).count() < 10_000
    assert "the ring was full" in report(lab, path)["warnings"][0]["message"]


def test_a_full_disk_loses_no_earlier_file_and_leaves_no_broken_one(lab):
    source = """
        train(5); gpufetto.trigger("small"); print("here"); input()
        storm(50_000); sync(); gpufetto.trigger("large"); input()"""
    recorder = start(lab, source, "--last", "6s")
    wait_for(lambda: "saved" in recorder.stderr.readline())
    # A limit on the size of files stands in for the full disk.
    lab.run("prlimit", "--pid", recorder.pid, "--fsize=100000:unlimited")
    (first,) = saves(lab)
    before = first.read_bytes()
    print(file=recorder.stdin, flush=True)
    wait_for(lambda: "cannot save" in recorder.stderr.readline())
    assert saves(lab) == [first] and not list(lab.folder.glob(".gpufetto-*"))
    # Once there is room again, the ring is still there to be saved.
    lab.run("prlimit", "--pid", recorder.pid, "--fsize=unlimited")
    finish(recorder, input="\n")
    assert first.read_bytes() == before
    assert lab.load(saves(lab)[1]).count("name = 'k'") == 50_000


def test_a_hang_that_could_not_be_saved_is_saved_once_there_is_room(lab):
    source = "train(50); print('here'); input()\nthreading.Event().wait()  # the hang"
    recorder = start(lab, source, "--last", "1s", "--save-on", "hang=2s")
    lab.run("prlimit", "--pid", recorder.pid, "--fsize=100:unlimited")
    print(file=recorder.stdin, flush=True)
    wait_for(lambda: "cannot save" in recorder.stderr.readline())
    lab.run("prlimit", "--pid", recorder.pid, "--fsize=unlimited")
    wait_for(lambda: saves(lab), "the second try")
    assert report(lab, saves(lab)[0])["findings"][0]["kind"] == "hang"


def test_a_recorder_that_is_killed_during_a_save_loses_no_earlier_file(lab):
    # This preloaded library kills the recorder once its second file is written, and not yet named.
    (lab.folder / "die.c").write_text(
        "#include <signal.h>\nint fdatasync(int fd) { static int calls;"
        " return ++calls == 2 ? raise(SIGKILL) : 0; }"
    )
    lab.run("cc", "-shared", "-fPIC", "die.c", "-o", "die.so")
    source = "train(5); gpufetto.trigger('first'); print('here'); input(); print(train(5))"
    recorder = start(lab, source, "--last", "1m", env={"LD_PRELOAD": f"{lab.folder}/die.so"})
    wait_for(lambda: "saved" in recorder.stderr.readline())
    (first,) = saves(lab)
    os.kill(recorder.pid, signal.SIGUSR1)
    assert recorder.wait() == -signal.SIGKILL
    assert saves(lab) == [first] and not list(lab.folder.glob(".gpufetto-*"))
    assert marks(lab.load(first)) == list(range(5))
    assert recorder.communicate("\n")[0] == "None\n"


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--last 1s -o /dev/stdout", "many files"),
        ("--last 1s -o missing/trace.pftrace", "cannot write missing/trace.pftrace"),
        ("--last 1s --save-on hang", "hang=2m"),
        ("--save-on oom", "--last"),
        ("--last 1s --system", "cannot be used with"),
        ("--every 1s", "--duration"),
        ("--every 1s --duration 1s", "shorter than --every"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_the_program_starts(lab, flags, error):
    result = lab.gpufetto("record", *flags.split(), "--", "touch", "started", status=None)
    assert result.returncode != 0 and error in result.stderr
    assert not (lab.folder / "started").exists()


def test_windows_are_on_the_wall_clock_and_their_report_says_when_the_step_changed(lab):
    stranger = lab.folder / "trace.20200101T000000Z.pftrace"
    stranger.touch()
    source = """
        print("here")
        while not os.path.exists("stop"):
            n.push(b"step"); duration = 60 * MS if os.path.exists("slow") else 20 * MS
            launch("gemm", duration=duration); sync(); n.pop()"""
    recorder = start(lab, source, "--every", "2s", "--duration", "700ms", "--keep", "4")

    def wait_for_windows(count):
        for _ in range(count):
            wait_for(lambda: "wrote" in recorder.stderr.readline())

    wait_for_windows(3)
    (lab.folder / "slow").touch()
    wait_for_windows(2)
    (lab.folder / "stop").touch()
    finish(recorder)
    assert stranger.exists()
    stranger.unlink()
    assert len(saves(lab)) == 4
    result = report(lab, *saves(lab))
    windows, levels = result["trend"]["windows"], result["trend"]["levels"]
    for window, path in zip(windows, saves(lab), strict=True):
        time = datetime.datetime.fromtimestamp(window["time_ns"] // 10**9, datetime.UTC)
        assert window["time_ns"] % (2000 * MS) == 0 and f"{time:%Y%m%dT%H%M%SZ}" in path.name
        assert lab.load(path).count() > 0
    assert levels[0]["step_ns"] < 60 * MS <= levels[-1]["step_ns"]
    assert result["steps"][0]["median_ns"] == windows[-1]["step_ns"]
    text = lab.gpufetto("report", ".").stdout
    assert "longer: from" in text and "`gpufetto diff ./trace.2" in text
