"""Tests the Intel backend with the real PTI and Level Zero loader, over a stand-in driver."""

import pathlib
import shutil
import textwrap

import pytest
from harness import GPUFETTO, MS, intel
from harness.build import SOURCES, compile_c
from harness.lab import Puppet
from harness.waits import in_constructor

WORK = [("fill", 10_000), ("copy", 20_000), ("kernel", 50_000)]
TAKEN = "another tool (such as torch.profiler) has PTI"
LIST_WAIT = "zeCommandListHostSynchronize"
PRELOADED = ["libgpufetto.so", "libgpufetto_level_zero.so"]


@pytest.fixture(params=["1.2", "0.17"])
def env(request, builds):
    """Returns the environment of a machine, once for each release of PTI."""
    return intel.environment(builds, request.param)


@pytest.fixture
def latest(builds):
    """Returns the environment with the latest PTI, for tests that do not depend on its release."""
    return intel.environment(builds)


@pytest.fixture
def program(builds):
    return intel.level_zero_program(builds)


def python(source):
    return "from intel import *\n" + textwrap.dedent(source)


def names(trace):
    return [item.name for item in trace.work()]


def file_names(preload):
    return [pathlib.Path(path).name for path in preload.strip().split(":")]


def check_one_round(trace):
    work = trace.work("kind != 'barrier'")
    assert [(item.kind, item.dur) for item in work] == WORK
    assert [item.bytes for item in work] == [128, 256, None]
    assert (work[1].direction, work[2].name, len({item.stream for item in trace.work()})) == (
        "HtoD",
        "gemm",
        1,
    )
    launches = trace.column("""
        SELECT s.name FROM gpufetto_work w JOIN slice s ON s.id = launch_id
        WHERE kind != 'barrier' ORDER BY w.ts""")
    assert launches == [
        f"zeCommandListAppend{what}" for what in ("MemoryFill", "MemoryCopy", "LaunchKernel")
    ]
    assert all(abs(item.ts - item.launch_ts) < 1e9 for item in work)

    (barrier,) = trace.work("kind = 'barrier'")
    assert (barrier.name, trace.args(barrier)["api"]) == (
        "Execution barrier",
        "zeCommandListAppendBarrier",
    )
    event_wait = trace.args(trace.slices("Event wait")[0])
    assert event_wait["api"] == "zeEventHostSynchronize" and event_wait["event_handle"] != 0
    assert {"context_handle", "queue_handle", "wait_events", "return_code"} <= event_wait.keys()
    assert trace.args(trace.slices("Command list wait")[0])["api"] == LIST_WAIT


def test_an_unmodified_program_is_recorded(each, env, program):
    check_one_round(each.record([program], env=env))


def test_a_dormant_program_is_recorded_twice_through_traced(lab, env, program):
    lab.start_traced()
    puppet = Puppet(lab.spawn(GPUFETTO, "run", "--", program, env=env))
    lab.wait_for_producers()
    for _ in range(2):
        session = lab.session()
        puppet.do("")
        check_one_round(session.stop().load())
        puppet.do("")
    puppet.finish()


def test_a_loader_that_is_opened_by_name_is_seen(lab, env):
    trace = lab.record(python("start(); launch('gemm', 3 * MS); wait()"), env=env)
    assert [(item.name, item.dur) for item in trace.work()] == [("gemm", 3 * MS)]


def test_the_c_api_records_under_run(lab, latest):
    source = """
        library = c.CDLL(os.environ['GPUFETTO_LIBRARY'])
        library.gpufetto_record.restype = c.c_uint64
        start()
        recording = library.gpufetto_record(b'trace.pftrace', b'')
        launch('gemm', MS); wait()
        assert library.gpufetto_finish(c.c_uint64(recording)) == 0
    """
    lab.gpufetto("run", "--", *lab.program(python(source)), env=latest)
    assert names(lab.load()) == ["gemm"]


def test_a_dormant_program_has_not_loaded_pti(lab, latest):
    puppet = lab.dormant(python("start(); launch('gemm', MS); wait()"), env=latest)
    maps = pathlib.Path(f"/proc/{puppet.pid}/maps").read_text()
    assert "libgpufetto" in maps and "libpti" not in maps


# Waits, and what is left out


def test_the_waits_of_a_linked_program_have_arrows(each, env, program):
    trace = each.record([program], env=env)
    assert intel.waits(trace) == [("gemm", "zeEventHostSynchronize"), ("gemm", LIST_WAIT)]


def test_an_arrow_starts_at_the_work_that_was_waited_for_and_not_at_the_latest(lab, env):
    source = """
        start()
        event, other_queue = new_event(), new_queue()
        launch('signals', MS, signal=event)
        launch('follows', MS)
        launch('elsewhere', MS, queue=other_queue)
        wait_for_event(event)
        wait()
    """
    trace = lab.record(python(source), env=env)
    assert intel.waits(trace) == [("signals", "zeEventHostSynchronize"), ("follows", LIST_WAIT)]
    assert trace.totals().get("unresolved_waits", 0) == 0


def test_overhead_is_recorded_only_with_all_calls(lab, latest, program):
    overhead = "SELECT count() AS n FROM args WHERE key = 'debug.total_ns'"
    trace = lab.record([program], env=latest)
    assert (trace.count("kind = 'kernel'"), trace.value(overhead)) == (1, 0)
    assert lab.record([program], "--set", "host_calls=all", env=latest).value(overhead) > 0


# Starting, forking and stopping


def test_a_constructor_may_fill_more_buffers_than_pti_queues_for_its_thread(lab, env):
    source = in_constructor(lab, "start(); [(launch('early', 1000), wait()) for _ in range(3000)]")
    trace = lab.record(python(source), env=env)
    assert trace.count("name = 'early'") == 3000 and "gpufetto was busy" not in trace.stderr


def test_a_start_before_main_ends_with_a_clean_exit(lab, env):
    source = lab.folder / "early.c"
    source.write_text(
        "#include <level_zero/ze_api.h>\n"
        "__attribute__((constructor)) static void start(void) { zeInit(0); }"
    )
    early = intel.link_with_loader(source, lab.folder / "libearly.so")
    flags = ["-Wl,--no-as-needed", early, f"-Wl,-rpath,{lab.folder}"]
    program = intel.link_with_loader(SOURCES / "ze_program.c", lab.folder / "program", *flags)
    check_one_round(lab.record([program], env=env))


def test_a_child_forked_later_runs_and_exits_without_ptis_thread(lab, env):
    source = """
        start(); launch('before', MS); wait()
        if os.fork() == 0:
            for _ in range(3000):
                launch('child', 1000)
                wait()
            sys.exit(5)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        launch('after', MS); wait()
    """
    trace = lab.record(python(source), env=env)
    assert (trace.stdout, names(trace)) == ("5\n", ["before", "after"])


def test_a_stop_collects_work_that_nobody_waits_for_and_counts_what_is_unfinished(lab, env):
    lab.start_traced()
    puppet = lab.dormant(python("start()"), env=env)
    lab.wait_for_producers()
    session = lab.session()
    puppet.do("launch('short', 200 * MS), launch('endless', 10**12)")
    trace = session.stop().load()
    assert names(trace) == ["short", "(unfinished kernel)"]
    assert (trace.work()[0].dur, trace.totals()["unfinished"]) == (200 * MS, 1)
    assert all(item.launch_id for item in trace.work())
    puppet.finish()


@pytest.mark.parametrize("host_calls, shown", [("default", ["(unfinished kernel)"]), ("none", [])])
def test_an_exit_collects_finished_work_and_counts_the_rest(lab, latest, host_calls, shown):
    source = "start(); launch('short', 1000); launch('endless', 10**12); time.sleep(0.01)"
    trace = lab.record(python(source), "--set", f"host_calls={host_calls}", env=latest)
    assert (names(trace), trace.totals()["unfinished"]) == (["short", *shown], 1)
    assert "zeEventQueryStatus" not in trace.calls() and "zeEventHostSignal" not in trace.calls()


# Another tool


def test_a_profiler_that_starts_after_us_gets_none_of_our_buffers(lab, env, program):
    """The profiler aborts on another tool's buffer, and misses kernels without PTI's own clock."""
    source = """
        import ctypes
        ctypes.CDLL(None).zeInit(1)
        start(); launch('ours', MS); wait()
        start_profiler(); launch('theirs', MS); launch('theirs', MS); wait()
        print(stop_profiler())
    """
    trace = lab.record(python(source), env=env)
    assert (trace.stdout, names(trace)) == ("2\n", ["ours"])
    assert trace.stderr.count(TAKEN) == 1 and trace.totals()["vendor_loss_unknown"] == 1


def test_a_profiler_that_starts_level_zero_itself_is_not_called_back(lab, env):
    source = "start_profiler(); start(); launch('theirs', MS); wait(); print(stop_profiler())"
    result = lab.run(*lab.record_command(python(source)), env=env)
    assert result.stdout == "1\n" and result.stderr.count(TAKEN) == 1
    assert "gpufetto was busy" not in result.stderr


def test_a_profiler_works_before_between_and_during_our_sessions(lab, env):
    lab.start_traced()
    puppet = lab.dormant(python("start()"), env=env)
    lab.wait_for_producers()
    profile = "(start_profiler(), launch('theirs', MS), wait(), stop_profiler())[-1]"
    assert puppet.do(profile) == "1"

    session = lab.session()
    puppet.do("launch('ours', MS), wait()")
    trace = session.stop().load()
    assert names(trace) == ["ours"] and TAKEN not in trace.notices()
    assert puppet.do(profile) == "1"

    puppet.do("start_profiler(), launch('theirs', MS), wait()")
    trace = lab.session().stop().load()
    assert names(trace) == [] and TAKEN in trace.notices()
    assert puppet.do("launch('theirs', MS), wait(), stop_profiler()") == "(None, None, 2)"
    puppet.finish()


def test_recording_resumes_when_the_profiler_is_done(lab, latest):
    source = """
        start(); start_profiler(); launch('theirs', MS); wait()
        print(stop_profiler())
        is_tracing = c.c_bool()
        while not is_tracing:
            time.sleep(0.01)
            call('zelGetTracingLayerState', c.byref(is_tracing))
        # gpufetto takes PTI back in several calls under one lock, and this call waits for the lock.
        c.CDLL('libpti_view.so.1').ptiViewDisable(1)
        launch('ours', MS); wait()
    """
    trace = lab.record(python(source), env=latest)
    assert (trace.stdout, names(trace)) == ("1\n", ["ours"])


# Machines on which something is missing


def test_a_loader_with_no_driver_does_not_abort_the_program(lab, env, program):
    del env["ZE_ENABLE_ALT_DRIVERS"]
    assert lab.run(*lab.record_command([program]), env=env, status=7).stdout == "no GPU\n"
    assert "the loader has no GPU driver" in lab.gpufetto("doctor", env=env).stdout


def doctors_verdicts(lab, env):
    lines = lab.gpufetto("doctor", env=env).stdout.splitlines()
    return [line.split()[0] for line in lines if line[10:].startswith(("Level Zero ", "PTI "))]


def test_doctor_passes_a_machine_that_can_record(lab, env):
    assert doctors_verdicts(lab, env) == ["ok", "ok"]


def check_untouched(lab, env, program, said):
    """Checks that `run` silently leaves Level Zero alone, and that `record` gives the reason."""
    script = ["sh", "-c", f"echo $LD_PRELOAD$XPTI_SUBSCRIBERS $LD_LIBRARY_PATH; {program}"]
    result = lab.gpufetto("run", "--", *script, env=env)
    assert (result.stdout, result.stderr) == (f"{env['LD_LIBRARY_PATH']}\nready\n", "")
    result = lab.run(*lab.record_command([program]), env=env)
    assert result.stdout == "ready\n" and result.stderr.count("Level Zero is not traced") == 1
    assert all(text in result.stderr for text in said), result.stderr


def test_without_pti_the_program_is_left_alone(lab, latest, program):
    env = intel.without_tracing_library(latest)
    check_untouched(lab, env, program, ["libpti_view was not found", intel.REMEDY])
    assert doctors_verdicts(lab, env) == ["ok", "missing"]


def test_a_setting_that_names_no_file_is_reported(lab, latest, program):
    env = latest | {"GPUFETTO_SETTINGS": "pti_library=/nowhere/libpti_view.so"}
    check_untouched(lab, env, program, ["not traced: /nowhere/libpti_view.so"])


@pytest.mark.parametrize(
    ("part", "damage"),
    [("libpti.so", None), ("libxptifw.so", None), ("libsvml.so", None), ("libpti.so", "text")],
)
def test_with_a_part_of_pti_unusable_the_program_is_left_alone(lab, builds, program, part, damage):
    env = intel.environment(builds, "0.17")
    folder = lab.folder / "broken/lib"
    folder.mkdir(parents=True)
    for library in pathlib.Path(env["VIRTUAL_ENV"]).glob("lib/lib*"):
        if library.name != part:
            (folder / library.name).symlink_to(library)
    if damage:
        (folder / part).write_text(damage)
    env["VIRTUAL_ENV"] = str(folder.parent)
    check_untouched(lab, env, program, [part, intel.REMEDY])
    assert doctors_verdicts(lab, env) == ["ok", "missing"]


def test_without_the_tracing_layer_the_program_is_left_alone(lab, latest, program):
    (lab.folder / "loader").mkdir()
    shutil.copy(intel.loader(), lab.folder / "loader")
    latest["LD_LIBRARY_PATH"] = str(lab.folder / "loader")
    check_untouched(lab, latest, program, ["libze_tracing_layer.so.1 was not found", "libze1"])
    assert doctors_verdicts(lab, latest) == ["missing", "ok"]


@pytest.mark.parametrize(
    ("function", "said"),
    [
        ("ptiViewSetCallbacks", "Level Zero is not traced"),
        ("ptiViewSetTimestampCallback", "Level Zero is not traced"),
        ("ptiViewEnable", "Level Zero is not traced"),
        ("ptiViewDisable", "Level Zero tracing stays on"),
        ("ptiFlushAllViews", "could not say whether it lost any"),
        ("ptiViewGetNextRecord", "malformed"),
        ("ptiViewGetApiIdName", "1 kernel"),
    ],
)
def test_each_pti_call_may_fail(lab, env, program, function, said):
    folder = pathlib.Path(env["VIRTUAL_ENV"]) / "lib"
    # This library fails one function, and takes all the others from the real one.
    source = lab.folder / "failing.c"
    source.write_text(f"int {function}(void) {{ return 200; }}")
    real = min(folder.glob("libpti_view.so*"))
    failing = compile_c(source, lab.folder / "pti/libfailing.so", "-Wl,--no-as-needed", real)
    env["LD_LIBRARY_PATH"] += f":{folder}"
    result = lab.run(*lab.record_command([program], "--set", f"pti_library={failing}"), env=env)
    assert result.stdout == "ready\n" and "panicked" not in result.stderr
    assert said in result.stderr


# Programs that inherit the environment and have no use for it


def test_the_preload_starts_nothing_in_a_program_without_level_zero(lab, latest):
    script = (
        "echo $LD_PRELOAD; ls /proc/$$/task | wc -l; grep -c 'libpti\\|libze' /proc/$$/maps; exit 7"
    )
    result = lab.run(*lab.record_command(["sh", "-c", script]), env=latest, status=7)
    preload, threads, libraries = result.stdout.split()
    assert file_names(preload) == PRELOADED and (threads, libraries) == ("1", "0")


def test_a_nested_command_replaces_the_preloads_of_the_outer_one(lab, latest):
    other_cache = lab.folder / "other"
    inner = ["env", f"XDG_CACHE_HOME={other_cache}", GPUFETTO, "run", "--"]
    preload = lab.gpufetto("run", "--", *inner, "printenv", "LD_PRELOAD", env=latest).stdout
    assert file_names(preload) == PRELOADED and preload.count(str(other_cache)) == 2


def test_the_interposer_passes_calls_on_if_the_main_library_is_not_preloaded(lab, latest, program):
    preload = lab.gpufetto("run", "--", "printenv", "LD_PRELOAD", env=latest).stdout
    env = latest | {"LD_PRELOAD": preload.strip().split(":")[-1]}
    linked = lab.run(program, env=env)
    assert (linked.stdout, linked.stderr) == ("ready\n", "")
    by_name = lab.run(*lab.program(python("start(); launch('k', MS); wait(); print(1)")), env=env)
    assert (by_name.stdout, by_name.stderr) == ("1\n", "")


@pytest.mark.parametrize(
    "flags", [[], ["-fsanitize=thread", "-static-libtsan"]], ids=["plain", "tsan"]
)
def test_lookups_and_destructors_are_as_without_the_preload(lab, latest, flags):
    """A sanitizer looks functions up before any constructor has run."""
    source = SOURCES / "looks_up.c"
    library = compile_c(source, lab.folder / "liblooks_up.so", "-DLIBRARY")
    program = compile_c(source, lab.folder / "looks_up", *flags)
    command = ["setarch", "--addr-no-randomize", program, library]
    alone = lab.run(*command).stdout
    assert alone == "default 1, next 1, missing 1, own zeInit 42\nunloaded\nclosed\n"
    assert "libgpufetto" in lab.gpufetto("run", "--", "printenv", "LD_PRELOAD", env=latest).stdout
    assert lab.gpufetto("run", "--", *command, env=latest).stdout == alone
