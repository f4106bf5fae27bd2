"""Runs `record`, `demo` and `doctor` as a user at a shell would."""

import os
import pty
import signal

import pytest
from harness import GPUFETTO
from harness.lab import Puppet, finish

WORK = "init(); launch('gemm', duration=3 * MS); sync()"


def test_status_and_streams_are_the_programs_and_the_summary_goes_to_stderr(lab):
    trace = lab.record(f"{WORK}; print(input().upper()); sys.exit(7)", status=7, input="hello\n")
    assert trace.stdout == "HELLO\n"
    for said in [
        "1 kernel, 0 copies, 0 fills, 2 host calls; nothing lost",
        "busy 100.0%",
        "3.0 ms  1×  gemm",
        str(lab.output),
    ]:
        assert said in trace.stderr


def test_ctrl_c_at_a_terminal_reaches_the_program_once_and_recording_goes_on(lab):
    source = """
        import signal
        init(); signal.signal(signal.SIGINT, lambda *_: launch("interrupted"))
        print("ready"); wait_for(lambda: free_at[7]); time.sleep(0.3); sys.exit(3)"""
    terminal, device = pty.openpty()
    process = lab.spawn("setsid", "--ctty", "--wait", *lab.record_command(source), stdin=device)
    Puppet(process)
    os.write(terminal, b"\x03")
    finish(process, status=3)
    assert lab.load().count("name = 'interrupted'") == 1


def test_a_signal_sent_to_record_is_passed_on(lab):
    program = lab.dormant(f"{WORK}; time.sleep(1)", under=lab.record_command([]))
    program.process.terminate()
    program.process.wait()
    program.finish(status=-signal.SIGTERM)
    assert lab.load().count() == 1


def test_delay_and_duration_bound_the_recording_and_not_the_program(lab):
    source = """
        init(); launch("early"); sync()
        wait_for(lambda: state().subscribed); time.sleep(0.2); launch("inside"); sync()
        wait_for(lambda: not state().subscribed); launch("late"); sync(); print("ran on")"""
    trace = lab.record(source, "--delay", "2s", "--duration", "1500ms")
    assert ([item.name for item in trace.work()], trace.stdout) == (["inside"], "ran on\n")


def test_files_are_compressed_and_private_unless_asked_otherwise(lab):
    source = """
        init(); storm(3000); sync()
        socket = os.environ["GPUFETTO_COLLECTOR"].split(",")[3]
        print(oct(os.stat(os.path.dirname(socket)).st_mode))"""
    assert lab.record(source).stdout == "0o40700\n"
    small = lab.output.stat()
    assert lab.record(source, "--no-compress", "--mode", "644").count() == 3000
    large = lab.output.stat()
    assert (small.st_mode & 0o777, large.st_mode & 0o777) == (0o600, 0o644)
    assert small.st_size * 3 < large.st_size
    assert sorted(path.name for path in lab.folder.glob("*trace*")) == [lab.output.name]


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["--colour"], 2, "unexpected argument '--colour'"),
        (["--set", "host_calls=some"], 2, "the values are default, records, all, none"),
        (["--duration", "10"], 2, "unit"),
        (["-o", "missing/folder/trace"], 1, "cannot write missing/folder/trace"),
        (["-o", "."], 1, "cannot write .: Is a directory"),
    ],
)
def test_mistakes_are_caught_before_the_program_starts(lab, arguments, status, said):
    assert said in lab.gpufetto("record", *arguments, "--", "touch", "ran", status=status).stderr
    assert not (lab.folder / "ran").exists()


@pytest.mark.parametrize(
    ("command", "flags", "status", "said"),
    [
        (["no-such-program"], [], 127, "cannot run `no-such-program`"),
        (["false"], [], 1, "no process started CUDA, HIP or Level Zero"),
        ("init()", [], 0, "no work was seen"),
        (WORK, ["--delay", "1h"], 0, "ended before --delay"),
        (WORK, ["--capture-range", "step"], 0, "no range named `step`"),
    ],
)
def test_an_empty_run_says_why_and_leaves_an_older_file_alone(lab, command, flags, status, said):
    lab.output.write_text("older")
    assert said in lab.run(*lab.record_command(command, *flags), status=status).stderr
    assert lab.output.read_text() == "older"
    assert not list(lab.folder.glob(".gpufetto*"))


def test_a_failed_run_keeps_both_its_trace_and_the_older_one(lab):
    lab.output.write_text("older")
    assert lab.record(f"{WORK}; sys.exit(1)", status=1).count() == 1
    assert (lab.folder / "trace.pftrace.previous").read_text() == "older"


def test_the_demo_plays_its_capture_where_there_is_no_gpu(each):
    result = each.gpufetto(
        "demo", *each.layout_flags, "-o", each.output, env={"CUDA_VISIBLE_DEVICES": ""}
    )
    assert "no NVIDIA GPU" in result.stderr
    trace = each.load()
    assert trace.tuples(
        "SELECT kind, count() AS n, count(launch_id) AS linked FROM gpufetto_work GROUP BY 1"
    ) == [
        ("copy", 18, 18),
        ("fill", 3, 3),
        ("kernel", 57, 57),
    ]
    assert trace.value("SELECT count() AS n FROM gpufetto_wait") == 24
    assert "played back" in trace.notices()


def test_doctor_lists_what_is_there_and_the_fix_for_what_is_not(lab, builds):
    found = lab.gpufetto(
        "doctor", env={"LD_LIBRARY_PATH": f"{builds.cuda}/driver:{builds.cuda}/cuda-12"}
    ).stdout
    for said in [
        "for CUDA 13.0",
        "Stand-in B, sm_90, at 0000:02:00.0",
        "libcupti.so.12, version 12.9",
    ]:
        assert said in found
    missing = lab.gpufetto("doctor", env={"LD_LIBRARY_PATH": f"{builds.cuda}/driver"}).stdout
    assert "pip install nvidia-cuda-cupti" in missing and "starts one of its own" in missing


def test_help_opens_on_examples(lab):
    for command in [[], ["record"], ["demo"], ["run"], ["env"], ["report"], ["convert"], ["open"]]:
        assert lab.gpufetto(*command, "--help").stdout.startswith("Example")
    assert lab.gpufetto("--version").stdout.startswith("gpufetto 0.")
    assert "--capture-range" in lab.gpufetto("completions", "bash").stdout


def test_many_first_starts_at_once_all_get_a_whole_private_library(lab):
    command = [
        GPUFETTO,
        "run",
        "--",
        *lab.program("init(); assert 'libgpufetto' in open('/proc/self/maps').read()"),
    ]
    for process in [lab.spawn(*command) for _ in range(8)]:
        assert finish(process).stderr == ""
    assert all(path.stat().st_mode & 0o077 == 0 for path in lab.folder.glob("cache/**/*"))
