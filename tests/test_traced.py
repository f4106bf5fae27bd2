"""gpufetto as a data source of the real `traced`, driven by the stock client."""

import os
import signal
import socket

import pytest
from harness import GPUFETTO, ROOT, wait_for
from harness.lab import Puppet, need_ftrace
from harness.nvidia import AFTER_A_SESSION
from harness.trace import FTRACE_GAPS, LAUNCHED_ON_CPU, LOSSES

DETACHED = "wait_for(lambda: not state().subscribed and not state().kinds)"
LINKED = "launch_id IS NOT NULL"


def shipped(lab, name):
    """Returns a config from `configs/`, with the lab's layout and smaller buffers."""
    config = (ROOT / f"configs/{name}.pbtxt").read_text()
    layout = f'legacy_config: "{lab.layout_setting} '
    return config.replace('legacy_config: "', layout).replace("262144", "32768")


@pytest.fixture
def program(lab):
    lab.traced = lab.start_traced()
    return lab.dormant("init()")


def one_session(lab, program, doing="launch(), sync()", settings=""):
    session = lab.session(lab.config(settings))
    program.do(doing)
    return session.stop().load()


@pytest.mark.parametrize("config", ["gpu-and-scheduling", "long-trace"])
def test_two_producers_share_a_trace_with_the_scheduler(each, config):
    each.start_traced()
    each.start_probes()
    programs = [each.dormant("init()") for _ in range(2)]
    each.wait_for_producers(2)
    session = each.session(shipped(each, config))
    for program in programs:
        program.do("[(time.sleep(0.02), storm(50), sync()) for _ in range(10)]")
    trace = session.stop().load(tolerating=FTRACE_GAPS)
    assert not any(
        name.startswith(("traced", "clock", "flow", "gpu", "track", "sorter"))
        for name in trace.problems()
    )
    counts = f"tid, count() AS launches, sum({LAUNCHED_ON_CPU}) AS running"
    found = trace.rows(
        f"SELECT {counts} FROM gpufetto_work JOIN thread ON utid = launch_utid GROUP BY 1"
    )
    assert {row.tid: row.launches for row in found} == {program.pid: 500 for program in programs}
    # ftrace now and then misses a switch, and with it a whole burst.
    assert all(row.running >= 300 for row in found), found


def test_a_process_and_a_thread_born_during_the_session_appear_once(each):
    each.start_traced()
    each.start_probes()
    # The first write comes before the process and the thread start. ftrace is drained so rarely
    # that the file gets our packets about them before the scheduler's.
    config = shipped(each, "long-trace").replace("period_ms: 2500", "period_ms: 100")
    session = each.session(
        config.replace("ftrace_config {", "ftrace_config { drain_period_ms: 60000")
    )
    wait_for(lambda: session.path.stat().st_size, "the first write")
    program = each.dormant("""
        def launch_on_a_new_thread():
            thread = threading.Thread(target=launch)
            thread.start(); thread.join()
            return thread.native_id
        init(); wait_for(lambda: state().kinds); launch()""")
    tids = [program.pid, int(program.do("launch_on_a_new_thread()"))]
    program.do("sync()")
    trace = session.stop().load(tolerating=FTRACE_GAPS)
    (upid,) = trace.column(f"SELECT upid FROM process WHERE pid = {program.pid}")
    launchers = trace.tuples("""
        SELECT tid, thread.upid, work.upid AS owner, utid IN (SELECT utid FROM sched) AS scheduled
        FROM gpufetto_work work JOIN thread ON utid = launch_utid ORDER BY launch_ts""")
    assert launchers == [(tid, upid, upid, 1) for tid in tids]


def test_sessions_overlap_with_each_other_and_a_file(each):
    each.start_traced()
    program = each.dormant("init(); launch('file only'); sync()", under=each.record_command([]))
    first = each.session()
    program.do("launch('a'), sync()")
    second = each.session()
    program.do("launch('b'), sync()")
    first.stop()
    program.do("launch('c'), sync()")
    second.stop()
    program.finish()
    names = [
        [item.name for item in trace.work(LINKED)]
        for trace in (first.load(), second.load(), each.load())
    ]
    assert names == [["a", "b"], ["b", "c"], ["file only", "a", "b", "c"]]


def test_a_running_session_has_a_new_program_from_its_first_call(lab):
    lab.start_traced()
    session = lab.session()
    lab.gpufetto("run", "--", *lab.program("init(); launch(); sync()"))
    exports = lab.gpufetto("env", "--set", "capture_range=it's $HOME").stdout
    program = lab.program(
        'nvtx().push(b"it\'s $HOME"); init(); launch(); sync(); nvtx().pop(); launch()'
    )
    lab.run("sh", "-c", exports + 'exec "$@"', "sh", *program)
    lab.wait_for_producers_to_leave()
    assert session.stop().load().count(LINKED) == 2


def test_a_session_wins_over_the_environment_and_a_bad_setting_is_reported(lab):
    lab.start_traced()
    program = lab.dormant("init()", env={"GPUFETTO_SETTINGS": "host_calls=none"})
    assert one_session(lab, program).calls() == []
    trace = one_session(
        lab, program, settings="host_calls=default colour=red cupti_library=/tmp/evil.so"
    )
    assert trace.count(LINKED) == 1
    stderr = program.finish().stderr
    for said in ["bad setting `colour=red`", "a session may not set this"]:
        assert said in trace.notices() and said in stderr


def test_traced_may_start_late_die_and_come_back(lab):
    program = lab.dormant("init()")
    for _ in range(2):
        traced = lab.start_traced()
        lab.wait_for_producers()
        assert one_session(lab, program).count(LINKED) == 1
        lab.session()
        traced.kill()
        program.do(f"storm(1000), {DETACHED}")
    assert program.finish().stderr == AFTER_A_SESSION


def test_a_frozen_traced_costs_records_and_they_are_counted(each):
    traced = each.start_traced()
    program = each.dormant("init()")
    tiny = (
        f'producers {{ producer_name: "gpufetto-{program.pid}" shm_size_kb: 64 page_size_kb: 4 }}'
    )
    session = each.session(each.config(more=tiny))
    traced.send_signal(signal.SIGSTOP)
    program.do("storm(1_000_000, period=1500), time.sleep(0.5)")
    traced.send_signal(signal.SIGCONT)
    program.do("time.sleep(0.5), launch('after'), time.sleep(0.01)")
    trace = session.stop().load(tolerating=LOSSES)
    totals = trace.totals()
    lost = sum(value for name, value in totals.items() if name.startswith("lost_"))
    assert totals["lost_sink"] > 0 and trace.count() + len(trace.calls()) + lost == 2 * 1_000_001
    assert trace.count(f"name = 'after' AND {LINKED}") == 1
    assert (
        set(trace.problems())
        <= {"traced_buf_sequence_packet_loss", "traced_buf_trace_writer_packet_loss"}
        and trace.problems()
    )


def test_a_wrapped_ring_buffer_still_has_names_and_arrows(each):
    each.start_traced()
    program = each.dormant("init()")
    session = each.session(each.config(size_kb=2048))
    program.do("storm(60_000, name='named', period=10_000), sync()")
    trace = session.stop().load()
    assert 2_000 < trace.count() < 60_000
    assert trace.count(f"name = 'named' AND {LINKED}") >= trace.count() - 1


def test_a_killed_program_is_scraped(lab, program):
    session = lab.session()
    program.do("storm(20), time.sleep(1)")
    program.process.kill()
    lab.wait_for_producers_to_leave()
    assert session.stop().load().count(LINKED) == 20


@pytest.mark.parametrize(
    "cause",
    ["launch('slow', duration=60 * MS), sync()", "launch('slow'), gpufetto.trigger('save')"],
)
def test_the_flight_recorder_saves_on_a_trigger(lab, cause):
    lab.start_traced()
    program = lab.dormant("import gpufetto; init()")
    session = lab.session(shipped(lab, "flight-recorder"))
    program.do("launch('quick', duration=40 * MS), sync(), time.sleep(1)")
    assert session.client.poll() is None
    program.do(cause)
    assert [item.name for item in session.wait().load().work()] == ["quick", "slow"]


def test_two_containers_that_are_both_pid_1_stay_apart(lab):
    unshare = ["unshare", "--pid", "--fork", "--mount-proc"]
    if lab.run(*unshare, "true", status=None).returncode != 0:
        pytest.skip("pid namespaces are not permitted here")
    lab.start_traced()
    programs = [lab.dormant("init()", under=[*unshare, GPUFETTO, "run", "--"]) for _ in range(2)]
    session = lab.session()
    for program in programs:
        assert program.do("storm(100) or os.getpid()") == "1"
    trace = session.stop().load()
    own = "gpufetto_work w JOIN thread ON utid = launch_utid WHERE thread.upid = w.upid"
    assert trace.column(f"SELECT count() AS n FROM {own} GROUP BY w.upid") == [100, 100]
    assert len(trace.arrows()) == 200


def test_behind_a_relay_chunks_go_over_the_socket(lab):
    lab.need("traced_relay")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    lab.start_traced("--enable-relay-endpoint", env={"PERFETTO_PRODUCER_SOCK_NAME": address})
    local = {"PERFETTO_PRODUCER_SOCK_NAME": str(lab.folder / "local")}
    lab.spawn("traced_relay", env=local | {"PERFETTO_RELAY_SOCK_NAME": address})
    program = lab.dormant("init()", env=local)
    lab.wait_for_producers()
    session = lab.session(lab.config(more="trace_all_machines: true"))
    program.do("storm(5000, period=20_000), sync()")
    assert program.do("'perfetto_shmem' in open('/proc/self/maps').read()") == "False"
    assert session.stop().load().count(LINKED) == 5000


def test_record_system_starts_private_daemons_and_stops_them(lab):
    need_ftrace(lab)
    trace = lab.record(
        "init(); storm(10); sync(); sys.exit(7)", "--system", status=7, tolerating=FTRACE_GAPS
    )
    assert trace.count(LINKED) == 10 and trace.value("SELECT count() AS n FROM sched") > 0
    assert "10 kernels" in trace.stderr and os.stat(lab.output).st_mode & 0o777 == 0o600
    assert lab.run("pgrep", "-f", f"{lab.folder}/.gpufetto-", status=1) and not list(
        lab.folder.glob("gpufetto-*")
    )
    lab.gpufetto("demo", "--system", "-o", lab.output)
    assert lab.load(tolerating=FTRACE_GAPS).count(LINKED) == 78


@pytest.mark.parametrize("service_is_running", [True, False])
def test_record_system_with_no_command_takes_every_dormant_program(lab, service_is_running):
    if service_is_running:
        lab.start_traced()
        lab.start_probes()
    else:
        need_ftrace(lab)
    source = "init(); print('ready')\nwhile True: launch(); time.sleep(0.01)"
    programs = [Puppet(lab.spawn(GPUFETTO, "run", "--", *lab.program(source))) for _ in range(2)]
    assert ("pid " in lab.gpufetto("doctor").stdout) == service_is_running
    trace = lab.record([], "--system", "--duration", "1500ms", tolerating=FTRACE_GAPS)
    assert trace.column(
        "SELECT DISTINCT pid FROM gpufetto_work JOIN process USING (upid) ORDER BY 1"
    ) == sorted(p.pid for p in programs)


def test_record_system_names_what_is_missing(lab):
    command = lab.record_command(["true"], "--system")
    if not os.path.exists("/usr/sbin/perfetto"):
        assert (
            "apt install perfetto"
            in lab.run(*command, env={"PATH": str(lab.folder)}, status=1).stderr
        )
    lab.start_traced()
    assert "traced_probes is not" in lab.run(*command, status=1).stderr
    assert not lab.output.exists()
