"""`gpufetto stacks`, and what `record --pid` says of a job that does no GPU work."""

import concurrent.futures
import json
import os
import signal
import textwrap

import pytest
from harness import GPUFETTO, wait_for
from harness.hangs import stacks, suspect, suspects_line
from harness.lab import finish
from harness.report import kinds, line_at, report
from harness.trace import FTRACE_GAPS

HELPERS = """
    FOREVER = 3600_000 * MS
    def upload_checkpoint():
        threading.Event().wait()  # the stuck upload
    def wait_for_gpu():
        launch("stuck", duration=FOREVER); spin()  # the stuck kernel
    init()
"""
RANK = "import nccl; world = nccl.init_rank(0xABC, int(os.environ['RANK']), 2)\n"


@pytest.fixture(autouse=True)
def patience(lab):
    """A loaded machine must not turn a slow answer into none."""
    lab.shorten(stacks_answer="30s")


def start(lab, source, *settings, **options):
    """Starts a dormant job, and returns once it has printed that it is about to get stuck."""
    program = lab.program(textwrap.dedent(HELPERS) + textwrap.dedent(source))
    job = lab.spawn(GPUFETTO, "run", *settings, "--", *program, **options)
    assert job.stdout.readline() == "here\n", job.stderr.read()
    return job


def start_ranks(lab, *sources):
    return [
        start(lab, RANK + textwrap.dedent(source), env={"RANK": str(rank)})
        for rank, source in enumerate(sources)
    ]


def settled(lab, *jobs):
    """A job that has just printed its line is still on its way, and is rightly called running."""
    return wait_for(lambda: (it := stacks(lab, *jobs))["verdict"] != "running" and it, "a verdict")


def test_a_thread_that_is_stuck_on_the_host_is_named_with_its_line(lab):
    job = start(lab, "print('here'); upload_checkpoint()")
    result = settled(lab, job)
    assert (result["verdict"], result["is_stuck"]) == ("blocked", True)
    assert suspects_line(result).endswith("the stuck upload")
    (thread,) = suspect(result)["threads"]
    assert (thread["state"], thread["system_call"], thread["tid"]) == ("sleeping", "futex", job.pid)
    functions = [frame["function"].split(".")[-1] for frame in thread["stack"]]
    assert functions == ["wait", "wait", "upload_checkpoint", "<module>"]
    text = lab.gpufetto("stacks", "--pid", job.pid).stdout
    assert text.startswith(f"Pid {job.pid} has been blocked in `upload_checkpoint` (program0.py:")
    assert f"Main thread {job.pid}: sleeping in futex" in text


def test_a_thread_that_spins_in_the_driver_waits_for_the_gpu_and_no_cupti_is_touched(lab):
    job = start(
        lab,
        """
        def tell():
            sys.stdin.readline(); print(state().subscribed, state().flushes)
        threading.Thread(target=tell).start()
        print('here'); wait_for_gpu()""",
    )
    result = settled(lab, job)
    assert result["verdict"] == "waits_for_gpu", result["statements"]
    assert suspects_line(result).endswith("the stuck kernel")
    assert suspect(result)["threads"][0]["is_in_gpu_driver"]
    print(file=job.stdin, flush=True)
    assert job.stdout.readline() == "0 0\n"


def test_a_healthy_job_that_is_always_at_one_line_is_running(lab):
    job = start(lab, "print('here')\nwhile True: launch(duration=100 * MS); spin()")
    result = stacks(lab, job, flags=["--wait", "2s"])
    assert (result["verdict"], result["is_stuck"]) == ("running", False), result["statements"]


def test_a_long_computation_is_slow_and_is_not_taken_for_the_gpu(lab):
    source = "launch(); spin(); import re; print('here'); re.match('(a+)+b', 'a' * 99)"
    result = settled(lab, start(lab, source))
    assert (result["verdict"], result["is_stuck"]) == ("slow", False), result["statements"]
    assert suspect(result)["threads"][0]["holds_gil"]


def test_the_holder_of_the_gil_is_named_and_does_not_keep_the_job_from_answering(lab):
    job = start(
        lab,
        """
        def hog():
            print('here'); c.PyDLL(None).pause()
        threading.Thread(target=hog).start()
        while True: time.sleep(0.01)""",
    )
    result = wait_for(lambda: (it := stacks(lab, job))["is_stuck"] and it)
    assert "waiting for the GIL" in result["statements"][0]
    assert "holds the GIL in `hog`" in result["statements"][0]


SERVERS = {
    "http": "import http.server as h; s = h.HTTPServer(('127.0.0.1', 0), None); s.serve_forever()",
    "asyncio": "import asyncio; asyncio.run(asyncio.sleep(3600))",
    "queue": "import queue; queue.Queue().get()",
    "stdin": "input()",
    "thread": "import queue; threading.Thread(target=lambda: queue.Queue().get()).start()",
}


@pytest.mark.parametrize("server", SERVERS)
def test_an_idle_server_is_not_called_hung(lab, server):
    result = settled(lab, start(lab, f"launch(); sync(); print('here')\n{SERVERS[server]}"))
    assert (result["verdict"], result["is_stuck"]) == ("idle", False), result["statements"]


ALL_REDUCE = "for _ in range({}): world.call('AllReduce', {}, 0)\n"


def test_the_rank_that_has_not_entered_a_collective_is_named(lab):
    jobs = start_ranks(
        lab,
        ALL_REDUCE.format(1203, 256) + "print('here'); wait_for_gpu()",
        ALL_REDUCE.format(1200, 256) + "print('here'); upload_checkpoint()",
    )
    result = wait_for(lambda: (it := stacks(lab, *jobs))["is_stuck"] and it)
    assert result["verdict"] == "missing_rank"
    assert result["statements"][0].startswith(
        "Rank 0 waits in all-reduce 1,200. Rank 1 has not entered it, and is in `upload_checkpoint`"
    )
    assert suspect(result)["rank"] == 1
    (world,) = suspect(result)["communicators"]
    assert (world["communicator"], world["entered"], world["group_size"]) == ("0xabc", 1200, 2)
    assert [world["latest"][-1][key] for key in ["sequence", "bytes"]] == [1199, 1024]


def test_workers_that_all_have_one_rank_go_by_their_communicator(lab):
    def worker(rank, count, ending):
        source = f"import nccl; world = nccl.init_rank(0xABC, {rank}, 2)\n"
        source += f"{ALL_REDUCE.format(count, 256)}print('here'); {ending}()"
        return start(lab, source, env={"SLURM_PROCID": "0"})

    jobs = [worker(0, 4, "wait_for_gpu"), worker(1, 3, "upload_checkpoint")]
    result = wait_for(lambda: (it := stacks(lab, *jobs))["is_stuck"] and it)
    assert "Rank 0 waits in all-reduce 3. Rank 1 has not entered it" in result["statements"][0]


def test_collectives_that_differ_are_named_and_files_of_two_hosts_say_the_same(each):
    each.shorten(stacks_answer="30s")
    before = ALL_REDUCE.format(5, 256)
    jobs = start_ranks(
        each,
        before + "world.call('AllReduce', 256, 0); print('here'); upload_checkpoint()",
        before + "world.call('AllGather', 256); print('here'); upload_checkpoint()",
    )
    said = (
        "The ranks differ in collective 5 of communicator 0xabc: rank 0 entered an all-reduce of "
        "1,024 bytes, but rank 1 entered an all-gather of 1,024 bytes."
    )
    assert settled(each, *jobs)["statements"][0].startswith(said)
    (each.folder / "stacks").mkdir()
    for job in jobs:
        written = each.gpufetto("stacks", "--pid", job.pid, "-o", f"stacks/{job.pid}.pftrace")
        assert not written.stdout
    each.gpufetto("convert", "stacks", *each.layout_flags, "-o", "merged.pftrace")
    for inputs in ["stacks", "merged.pftrace"]:
        result = report(each, inputs)
        assert result["hang"]["statements"][0].startswith(said)
        assert (kinds(result["findings"]), result["warnings"]) == (["hang"], [])
        assert each.gpufetto("report", inputs).stdout.startswith(said)
    shown = "SELECT count() FROM slice WHERE category = 'snapshot' AND name GLOB '*wait'"
    assert each.load(each.folder / "merged.pftrace").value(shown) == 2
    assert each.load(each.folder / f"stacks/{jobs[0].pid}.pftrace").value(shown) == 1


def test_ranks_with_the_same_stack_are_merged_and_a_stopped_one_is_listed(lab):
    program = lab.program(textwrap.dedent(HELPERS) + "print('here'); upload_checkpoint()")
    jobs = [lab.spawn(GPUFETTO, "run", *program, env={"RANK": str(rank)}) for rank in range(4)]
    assert [job.stdout.readline() for job in jobs] == ["here\n"] * 4
    os.kill(jobs[3].pid, signal.SIGSTOP)
    os.waitpid(jobs[3].pid, os.WUNTRACED)
    result = wait_for(lambda: len((it := stacks(lab, *jobs))["groups"]) == 2 and it)
    assert [group["title"] for group in result["groups"]] == ["Ranks 0 to 2", "Rank 3"]
    assert result["statements"][1] == "Rank 3 gave no stacks: it is stopped."


def test_a_process_that_does_not_answer_in_time_is_listed(lab):
    job = start(lab, "print('here'); upload_checkpoint()")
    lab.shorten(stacks_answer="0s")
    result = stacks(lab, job)
    assert result["verdict"] == "no_answer" and not result["is_stuck"]
    assert suspect(result)["why_no_answer"] == "it does not answer"


def test_a_job_that_is_stuck_in_a_librarys_constructor_answers(lab):
    (lab.folder / "stuck.c").write_text(
        "#include <unistd.h>\n__attribute__((constructor)) static void load(void) {"
        ' write(1, "here\\n", 5); pause(); }'
    )
    lab.run("cc", "-w", "-shared", "-fPIC", "stuck.c", "-o", "stuck.so")
    job = start(lab, "print('here'); input(); c.CDLL('./stuck.so')  # loading")
    stacks(lab, job)
    print(file=job.stdin, flush=True)
    assert job.stdout.readline() == "here\n"
    assert suspects_line(settled(lab, job)).endswith("loading")


def test_many_callers_at_once_all_get_answers_and_the_job_keeps_nothing_open(lab):
    job = lab.dormant("init()")
    stacks(lab, job)
    files = job.do("len(open_files())")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        verdicts = list(pool.map(lambda _: stacks(lab, job)["verdict"], range(4)))
    assert verdicts == ["idle"] * 4
    wait_for(lambda: job.do("len(open_files())") == files)
    assert job.finish().stderr == ""


def test_a_recording_job_names_its_oldest_unfinished_launch(lab):
    source = """
        launch("first"); sync()
        state_before = state().flushes; wait_for(lambda: state().flushes > state_before + 1)
        launch("fine")
        stuck = prepare("cudaLaunchKernel_v7000", works=[work("stuck", duration=FOREVER)])
        driver.sim_call(c.byref(stuck))  # this one
        launch("behind it")
        print('here'); upload_checkpoint()"""
    recorder = lab.spawn(*lab.record_command(textwrap.dedent(HELPERS) + textwrap.dedent(source)))
    assert recorder.stdout.readline() == "here\n"
    result = wait_for(lambda: (it := stacks(lab, recorder))["is_stuck"] and it)
    (launch,) = suspect(result)["unfinished_launches"]
    assert launch["call"] == "cudaLaunchKernel"
    assert "not known to have finished is cudaLaunchKernel" in result["statements"][0]
    assert line_at(launch["source"]).endswith("this one")


def test_record_of_a_job_without_gpu_work_writes_its_stacks_and_spares_an_older_file(lab):
    job = start(lab, "print('here'); upload_checkpoint()")
    settled(lab, job)
    record = ["record", "--pid", job.pid, "--duration", "200ms", "-o", lab.output]
    assert "has been blocked in `upload_checkpoint`" in lab.gpufetto(*record, status=1).stderr
    (finding,) = report(lab, lab.output)["findings"]
    assert finding["kind"] == "hang" and line_at(finding["source"]).endswith("the stuck upload")
    older = lab.output.read_bytes()
    lab.gpufetto(*record, "--set", "stacks=off", status=1)
    assert lab.output.read_bytes() == older
    second = lab.folder / "trace.2.pftrace"
    assert report(lab, second)["hang"]["verdict"] == "blocked"
    assert b"upload_checkpoint" not in second.read_bytes()
    lab.load(second)


def test_a_system_trace_of_a_job_without_gpu_work_has_its_stacks(lab):
    lab.start_traced()
    lab.start_probes()
    job = start(lab, "print('here'); upload_checkpoint()")
    settled(lab, job)
    lab.gpufetto("record", "--system", "--pid", job.pid, "--duration", "200ms", "-o", lab.output)
    assert report(lab, lab.output)["hang"]["verdict"] == "blocked"
    assert (
        lab.load(tolerating=FTRACE_GAPS).value(
            "SELECT count() FROM slice WHERE category = 'snapshot'"
        )
        == 1
    )


def test_names_from_the_job_stay_text(lab):
    source = """
        code = compile("threading.Event().wait()", "<script>\\x1b[2J.py", "exec")
        print('here'); exec(code)"""
    job = start(lab, source)
    settled(lab, job)
    lab.gpufetto("stacks", "--pid", job.pid, "-o", lab.output)
    text = lab.gpufetto("report", lab.output, "--html", "page.html").stdout
    page = (lab.folder / "page.html").read_text()
    assert "<script>\ufffd[2J.py" in text and "\x1b" not in text + page
    assert "&lt;script&gt;" in page and "<script" not in page


def test_what_cannot_be_asked_gets_an_error_that_says_why(lab):
    plain = lab.spawn("sleep", "60")
    assert "gpufetto run" in lab.gpufetto("stacks", "--pid", plain.pid, status=1).stderr
    plain.kill()
    finish(plain, status=None)
    assert "no process" in lab.gpufetto("stacks", "--pid", plain.pid, status=1).stderr
    outside = lab.dormant("init()", under=[])
    result = json.loads(lab.gpufetto("stacks", "--json", "--pid", outside.pid).stdout)
    assert suspect(result)["why_no_answer"] == "it was started without gpufetto"
