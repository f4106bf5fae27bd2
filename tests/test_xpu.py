"""The Intel backend: the real PTI and the real Level Zero loader, over a stand-in driver."""

import pathlib

import pytest
from harness import DEPS, GPUFETTO
from harness.build import compile_c
from harness.lab import Puppet

WORK = [("fill", 10_000), ("copy", 20_000), ("kernel", 50_000)]


@pytest.fixture(params=["1.2", "0.17"])
def intel(request, builds):
    """The program, and the environment of a machine with that PTI."""
    if not (DEPS / "level-zero/.done").exists() or not (DEPS / "debian/.done").exists():
        pytest.skip("Level Zero was not fetched")
    driver, program = builds.level_zero
    return program, {
        "ZE_ENABLE_ALT_DRIVERS": str(driver),
        "LD_LIBRARY_PATH": str(DEPS / "level-zero/env/lib"),
        "VIRTUAL_ENV": str(DEPS / f"pti-{request.param}"),
    }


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
    assert trace.args(trace.slices("Command list wait")[0])["api"] == "zeCommandListHostSynchronize"


def test_an_unmodified_program_is_recorded(each, intel):
    program, env = intel
    check_one_round(each.record([program], env=env))


def test_a_dormant_program_is_recorded_twice_through_traced(lab, intel):
    program, env = intel
    lab.start_traced()
    puppet = Puppet(lab.spawn(GPUFETTO, "run", "--", program, env=env))
    for _ in range(2):
        session = lab.session()
        puppet.do("")
        check_one_round(session.stop().load())
        puppet.do("")
    puppet.finish()


def test_a_loader_with_no_driver_does_not_abort_the_program(lab, intel):
    program, env = intel
    del env["ZE_ENABLE_ALT_DRIVERS"]
    assert lab.run(*lab.record_command([program]), env=env, status=7).stdout == "no GPU\n"
    assert "the loader has no GPU driver" in lab.gpufetto("doctor", env=env).stdout


def test_without_pti_there_is_one_line_and_the_program_runs(lab, intel):
    program, env = intel
    result = lab.run(
        *lab.record_command([program], "--set", "pti_library=/nowhere/libpti_view.so"), env=env
    )
    assert result.stderr.count("Level Zero is not traced: /nowhere/libpti_view.so") == 1
    assert result.stdout == "ready\n"


def test_the_preload_starts_nothing_in_a_program_without_level_zero(lab, intel):
    script = (
        "echo $LD_PRELOAD; ls /proc/$$/task | wc -l; grep -c 'libpti\\|libze' /proc/$$/maps; exit 7"
    )
    result = lab.run(*lab.record_command(["sh", "-c", script]), env=intel[1], status=7)
    preload, threads, libraries = result.stdout.split()
    assert (preload.endswith("libgpufetto.so"), threads, libraries) == (True, "1", "0")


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
def test_each_pti_call_may_fail(lab, intel, function, said):
    program, env = intel
    folder = pathlib.Path(env["VIRTUAL_ENV"]) / "lib"
    # The real library, behind one that answers for a single function.
    source = lab.folder / "failing.c"
    source.write_text(f"int {function}(void) {{ return 200; }}")
    real = min(folder.glob("libpti_view.so*"))
    failing = compile_c(source, lab.folder / "pti/libfailing.so", "-Wl,--no-as-needed", real)
    env["LD_LIBRARY_PATH"] += f":{folder}"
    result = lab.run(*lab.record_command([program], "--set", f"pti_library={failing}"), env=env)
    assert result.stdout == "ready\n" and "panicked" not in result.stderr
    assert said in result.stderr
