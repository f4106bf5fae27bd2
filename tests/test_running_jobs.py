"""`gpufetto ps` and `record --pid`, with no `traced` anywhere."""

import json
import os
import pathlib
import shutil
import signal
import sys
import tempfile

import pytest
from harness import GPUFETTO, wait_for
from harness.lab import finish
from harness.nvidia import AFTER_A_SESSION
from harness.trace import FTRACE_GAPS, LOSSES

BUSY = "init(); keep(lambda: launch({!r}), lambda: time.sleep(0.005))"
# As torchrun, it uses no GPU itself. Each rank has a child like a DataLoader's worker.
LAUNCHER = """
    def rank(number):
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            os.environ["RANK"] = str(number); init()
            if not os.fork(): time.sleep(600)
            os.write(writer, b".")
            while True: launch(f"rank{number}"); time.sleep(0.005)
        os.read(reader, 1)
        return pid
    ranks = [rank(0), rank(1)]"""


def command(lab, *flags):
    return [GPUFETTO, "record", "-o", lab.output, *lab.layout_flags, *flags]


def begin(lab, *flags, under=()):
    record = lab.spawn(*under, *command(lab, *flags))
    assert "gpufetto: recording " in (line := record.stderr.readline()), line
    return record


def names(trace):
    return {work.name for work in trace.work()}


def has_ended_session(job):
    job.do("sync(), wait_for(lambda: not state().subscribed and sockets() == 1)")


@pytest.fixture
def island(lab):
    """Starts commands where they see each other's processes, and no other test's."""
    lab.need_namespaces()
    flags = ["--pid", "--net", "--mount-proc", "--kill-child"]
    first = lab.spawn("unshare", *flags, "sh", "-c", "echo; exec sleep 600")
    first.stdout.readline()
    (pid,) = pathlib.Path(f"/proc/{first.pid}/task/{first.pid}/children").read_text().split()
    return ["nsenter", "--target", pid, "--pid", "--net", "--mount", f"--wd={lab.folder}"]


def test_a_launcher_s_ranks_are_recorded_again_and_again(each):
    job = each.dormant(LAUNCHER)
    for _ in range(3):
        said = each.run(*command(each, "--pid", job.pid, "--duration", "500ms")).stderr
        assert "2 processes: " in said and "nothing lost" in said
        trace = each.load()
        assert names(trace) == {"rank0", "rank1"} and trace.count("launch_id IS NOT NULL")


def test_ctrl_c_ends_it_with_all_that_was_launched_meanwhile(lab):
    job = lab.dormant("init(); launch('before'); sync()")
    record = begin(lab, "--pid", job.pid)
    job.do("[launch('during') for _ in range(100)], sync()")
    record.send_signal(signal.SIGINT)
    finish(record)
    trace = lab.load()
    assert (names(trace), trace.count("launch_id IS NOT NULL")) == ({"during"}, 100)
    has_ended_session(job)
    assert job.finish().stderr == AFTER_A_SESSION


def test_it_takes_a_rank_that_starts_later_and_ends_with_the_job(lab):
    job = lab.dormant(LAUNCHER)
    record = begin(lab, "--pid", job.pid)
    job.do("rank(2)")
    wait_for(lambda: "rank2" in lab.gpufetto("report", "--all", lab.output, status=None).stdout)
    os.killpg(job.pid, signal.SIGKILL)
    finish(record)
    trace = lab.load(tolerating=LOSSES)
    assert names(trace) == {"rank0", "rank1", "rank2"} and trace.has_only_lost_in_transit()


def test_pid_repeats_and_leaves_other_jobs_alone(lab):
    jobs = [lab.dormant(BUSY.format(name)) for name in "abc"]
    lab.run(*command(lab, "--pid", jobs[0].pid, "--pid", jobs[1].pid, "--duration", "500ms"))
    assert names(lab.load()) == {"a", "b"} and jobs[2].do("state().flushes") == "0"


def test_the_flags_of_record_apply(lab):
    job = lab.dormant("n = nvtx(); init()")
    record = begin(lab, "--pid", job.pid, "--capture-range", "wanted", "--set", "host_calls=none")
    job.do("launch('outside'), sync(), time.sleep(0.01)")
    job.do("n.push(b'wanted'), launch('inside'), time.sleep(0.01), n.pop()")
    job.finish()
    finish(record)
    trace = lab.load()
    assert names(trace) == {"inside"} and trace.calls() == []


def test_max_size_ends_it(lab):
    job = lab.dormant("init(); keep(lambda: storm(1000, period=20 * US))")
    said = lab.run(*command(lab, "--pid", job.pid, "--max-size", "256K")).stderr
    assert "where --max-size was reached" in said and lab.load().count()


def test_a_killed_record_ends_its_session(lab):
    job = lab.dormant("init()")
    record = begin(lab, "--pid", job.pid)
    assert job.do("state().subscribed") == "1"
    record.kill()
    has_ended_session(job)


def test_a_job_that_closes_all_descriptors_can_be_reached_again(lab):
    job = lab.dormant(BUSY.format("k"), env={"GPUFETTO_SETTINGS": "traced=off"})
    assert job.do("sockets(), os.closerange(3, 1024)") == "(1, None)"
    job.do("wait_for(sockets)")
    lab.run(*command(lab, "--pid", job.pid, "--duration", "500ms"))
    assert names(lab.load()) == {"k"}


def test_a_request_cannot_name_a_library(lab):
    job = lab.dormant("init(False)")
    result = lab.run(*command(lab, "--pid", job.pid, "--set", "cupti_library=/x.so"), status=1)
    assert "a session may not set this" in result.stderr


def test_the_job_s_warnings_reach_the_user(lab):
    job = lab.dormant("init(False)", env={"PATH": ""})
    said = lab.run(*command(lab, "--pid", job.pid, "--duration", "100ms"), status=1).stderr
    assert f"pid {job.pid}: CUDA is not traced: libcupti was not found" in said


def test_what_cannot_be_recorded_is_named(lab):
    deaf = lab.dormant("init()", env={"GPUFETTO_SETTINGS": "listen=off"})
    stopped, gone = lab.dormant("init()"), lab.dormant("init()")
    gone.process.kill(), gone.process.wait()
    stopped.process.send_signal(signal.SIGSTOP), os.waitid(os.P_PID, stopped.pid, os.WSTOPPED)
    for job, why in [(deaf, "listen=off"), (stopped, "it is stopped"), (gone, "is no process")]:
        assert why in lab.run(*command(lab, "--pid", job.pid), status=1).stderr
    assert not lab.output.exists()
    stopped.process.kill()


def test_another_user_is_refused(lab):
    if os.geteuid() != 0:
        pytest.skip("only root can act as another user")
    job = lab.dormant("init()")
    folder = pathlib.Path(lab.cleanup.enter_context(tempfile.TemporaryDirectory()))
    os.chown(folder, 4321, 4321)
    record = [shutil.copy(GPUFETTO, folder), "record", "--pid", job.pid]
    for flags in [[], ["--attach"]]:
        result = lab.run(*record, *flags, user=4321, cwd=folder, status=1)
        assert "only its own user and root may record it" in result.stderr
    # It is the job that refuses, also when a caller does not wait for its greeting.
    caller = f"""
        import array, contextlib, socket
        os.setuid(4321)
        words = open("/proc/net/unix").read().split()
        (name,) = {{it for it in words if it.startswith("@gpufetto/{job.pid}/")}}
        call = socket.socket(socket.AF_UNIX); call.connect("\\0" + name[1:])
        with contextlib.suppress(BrokenPipeError):
            socket.send_fds(call, [bytes(4)], [call.fileno()])
        print(call.recv(100))"""
    assert "only its own user" in lab.run(*lab.program(caller)).stdout
    assert job.do("state().subscribed, state().flushes") == "(0, 0)"


def test_ps_tells_each_state_and_all_takes_every_dormant_job(lab, island):
    def listed():
        rows = json.loads(lab.run(*island, GPUFETTO, "ps", "--json").stdout)["processes"]
        return {row["pid"]: (row["rank"], row["gpus"], row["state"]) for row in rows}

    assert "no process of yours" in lab.run(*island, GPUFETTO, "ps").stderr
    assert "gpufetto run" in lab.run(*island, *command(lab, "--all"), status=1).stderr
    job = lab.dormant(LAUNCHER, under=[*island, GPUFETTO, "run", "--"])
    env = {"CUDA_VISIBLE_DEVICES": "1", "RANK": "7"}
    plain = lab.dormant(BUSY.format("plain"), under=island, env=env)
    first, second = json.loads(job.do("ranks"))
    others = {int(plain.do("os.getpid()")): (7, [1], "not_under_gpufetto")}
    assert listed() == others | {first: (0, [0], "dormant"), second: (1, [0], "dormant")}
    header, *rows = lab.run(*island, GPUFETTO, "ps").stdout.splitlines()
    assert header.split() == ["PID", "RANK", "GPUS", "STATE", "COMMAND"]
    assert rows[0].split()[:5] == [str(first), "0", "0", "dormant", sys.executable]

    record = begin(lab, "--all", under=island)
    assert listed() == others | {first: (0, [0], "recording"), second: (1, [0], "recording")}
    wait_for(lab.output.exists, "records")
    job.do(f"os.kill({second}, 9), os.waitpid({second}, 0)")
    os.killpg(record.pid, signal.SIGINT)
    finish(record, status=None)
    trace = lab.load(tolerating=LOSSES)
    assert "rank0" in names(trace) <= {"rank0", "rank1"}
    # Only the killed rank may lose records. The totals are those of the rank that lived to the end.
    assert trace.has_only_lost_in_transit() and trace.totals()["lost_sink"] == 0
    assert listed() == others | {first: (0, [0], "dormant")}


def test_root_reaches_into_a_container(lab, island):
    job = lab.dormant(BUSY.format("inside"), under=[*island, GPUFETTO, "run", "--"])
    lab.run(GPUFETTO, "record", "-o", lab.output, "--pid", job.pid, "--duration", "500ms")
    assert names(lab.load()) == {"inside"}


def test_system_names_other_jobs_and_can_leave_them_out(lab):
    lab.start_traced()
    lab.start_probes()
    jobs = [lab.dormant(BUSY.format(name)) for name in "ab"]
    lab.wait_for_producers(2)
    own = "init(); launch('own'); sync(); time.sleep(0.5)"
    trace = lab.record(own, "--system", tolerating=FTRACE_GAPS)
    assert names(trace) == {"own", "a", "b"}, trace.stderr
    assert all(f"(pid {job.pid})" in trace.stderr for job in jobs)
    assert trace.stderr.count("(pid ") == 2 and "--only-command" in trace.stderr
    trace = lab.record(own, "--system", "--only-command", tolerating=FTRACE_GAPS)
    assert names(trace) == {"own"} and "(pid " not in trace.stderr
    lab.run(*command(lab, "--system", "--pid", jobs[1].pid, "--duration", "1s"))
    trace = lab.load(tolerating=FTRACE_GAPS)
    assert names(trace) == {"b"} and trace.value("SELECT count() AS n FROM sched")


def test_system_without_ftrace_points_to_the_plain_form(lab):
    lab.start_traced()
    job = lab.dormant("init()")
    said = lab.run(*command(lab, "--system", "--pid", job.pid), status=1).stderr
    assert "without --system" in said


def test_the_json_of_ps_escapes_control_characters(lab):
    # This has DEL, C1's CSI, a line separator, two bidirectional controls, and text that must stay.
    name = "a\x1b[2J\x7f\x9b2J\u2028\u202e\u2066\\u00e9 é😀z"
    lab.need_namespaces()
    # In a namespace of its own, `ps` sees only this program.
    source = """
        import subprocess
        init(); subprocess.run([sys.argv[1], "ps", "--json"], check=True)"""
    alone = ["unshare", "--pid", "--net", "--fork", "--mount-proc"]
    text = lab.run(*alone, *lab.program(source), GPUFETTO, name).stdout
    assert "é😀z" in text and text.replace("\n", "").isprintable()
    assert [row["command"][-1] for row in json.loads(text)["processes"]] == [name]
