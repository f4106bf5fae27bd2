"""What `-v` and GPUFETTO_LOG show, and that showing it does the program no harm."""

import re

import pytest
from harness import GPUFETTO

WORK = "init(); launch(); sync(); print(os.getpid())"
LINE = re.compile(r"^gpufetto: \d+\.\d{9} (\d+)/\d+ (DEBUG|TRACE) (gpufetto[\w:]*): (.*)\n", re.M)


def logged_by(pid, stderr):
    return "\n".join(line[4] for line in LINE.finditer(stderr) if int(line[1]) == int(pid))


def assert_in_order(text, *parts):
    assert re.search(".*".join(re.escape(str(part)) for part in parts), text, re.DOTALL), text


@pytest.mark.parametrize("env", [{}, {"GPUFETTO_LOG": ""}, {"GPUFETTO_LOG": "off"}])
def test_nothing_is_logged_unless_asked_for(lab, env):
    assert lab.gpufetto("run", "--", *lab.program(WORK), env=env).stderr == ""


@pytest.mark.parametrize(
    ("flags", "env", "levels"),
    [
        (["-v"], {}, {"DEBUG"}),
        (["-vv"], {}, {"DEBUG", "TRACE"}),
        ([], {"GPUFETTO_LOG": "debug"}, {"DEBUG"}),
        (["-v"], {"GPUFETTO_LOG": "off"}, {"DEBUG"}),
    ],
)
def test_the_command_and_the_program_both_say_what_they_do(lab, flags, env, levels):
    trace = lab.record(WORK, *flags, env=env)
    assert trace.count() == 1
    assert {line[2] for line in LINE.finditer(trace.stderr)} == levels
    assert_in_order(
        trace.stderr, "the program gets CUDA_INJECTION64_PATH=", f'has its name path="{lab.output}"'
    )
    # The program prints nothing but its pid, so this also checks that we add nothing to stdout.
    assert_in_order(
        logged_by(trace.stdout, trace.stderr),
        "connected to `gpufetto record`",
        "a session starts",
        "found a GPU runtime api=Cuda",
        "libcupti.so",
        "attaching CUPTI 13",
        "a session stops",
    )


def test_a_filter_picks_modules(lab):
    stderr = lab.record(WORK, env={"GPUFETTO_LOG": "gpufetto::backend=debug"}).stderr
    assert {line[3].split("::")[1] for line in LINE.finditer(stderr)} == {"backend"}


def test_a_filter_leaves_modules_out(lab):
    def logging_modules(log_filter):
        # The thread that samples counters logs its end only if `record` has not exited first.
        stderr = lab.record(WORK, "--set", "counters=off", env={"GPUFETTO_LOG": log_filter}).stderr
        return {line[3].split("::")[1] for line in LINE.finditer(stderr)}

    every_module = logging_modules("debug")
    assert {"backend", "session", "sink"} <= every_module
    assert logging_modules("debug,gpufetto::sink=off") == every_module - {"sink"}


@pytest.mark.parametrize(
    ("filter", "why"),
    [("debgu", "`debgu` is not debug, trace or a module"), ("gpufetto=loud", "`gpufetto=loud`")],
)
def test_a_bad_filter_is_named_and_the_program_is_still_recorded(lab, filter, why):
    trace = lab.record(WORK, env={"GPUFETTO_LOG": filter})
    assert f"gpufetto: GPUFETTO_LOG is ignored: {why}" in trace.stderr
    assert trace.count() == 1


def test_warnings_are_the_same_whatever_is_logged(lab):
    command = ["run", "--", *lab.program(WORK)]
    env = {"CUDA_INJECTION64_PATH": "/other.so"}
    warning = lab.gpufetto(*command, env=env).stderr
    assert warning.startswith("gpufetto: CUDA_INJECTION64_PATH had /other.so")
    assert LINE.sub("", lab.gpufetto("-vv", *command, env=env).stderr) == warning


def test_a_dormant_program_logs_its_traced_session_and_finalizing_cupti(lab):
    lab.start_traced()
    program = lab.dormant("init()", under=[GPUFETTO, "run", "-v", "--"])
    lab.wait_for_producers()
    session = lab.session(lab.config("finalize=on"))
    program.do("launch(), sync()")
    assert session.stop().load().count() == 1
    program.do("wait_for(lambda: not state().subscribed)")
    assert_in_order(
        logged_by(program.pid, program.finish().stderr),
        f"connected to traced at {lab.folder}/producer",
        "a session starts owner=Traced",
        "attaching CUPTI",
        "a session stops owner=Traced",
        "finalized CUPTI",
    )


def test_a_forked_child_logs_under_its_own_pid(lab, alone):
    source = """
        import gpufetto
        with gpufetto.record("parent.pftrace"):
            if os.fork() == 0:
                with gpufetto.record("child.pftrace"): print(os.getpid())
                os._exit(0)
            os.wait()"""
    result = lab.run(*lab.program(source), env=alone | {"GPUFETTO_LOG": "debug"})
    assert_in_order(logged_by(result.stdout, result.stderr), "child.pftrace", "a session stops")


@pytest.mark.parametrize("fault", ["os.close(reader)", "os.write(2, bytes(capacity))"])
def test_a_closed_or_full_standard_error_neither_kills_nor_blocks_the_program(lab, fault):
    source = f"""
        import fcntl, signal
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        reader, writer = os.pipe(); os.dup2(writer, 2)
        capacity = fcntl.fcntl(2, fcntl.F_GETPIPE_SZ)
        {fault}
        {WORK}"""
    assert lab.record(source, "-vv").count() == 1


def test_the_layer_records_the_programs_events_and_none_of_ours(lab):
    env = {"GPUFETTO_LOG": "trace"}
    result = lab.run(GPUFETTO.parent / "examples/accelerator", lab.output, env=env)
    assert "found a GPU runtime api=Custom is_recording=true" in result.stderr
    events = "SELECT name FROM slice WHERE extract_arg(arg_set_id, 'debug.level') IS NOT NULL"
    assert lab.load().column(events) == ["queued"] * 3
