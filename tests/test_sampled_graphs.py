"""`graphs=sampled`. The stand-in loses kernels while their records are off, and faults after a
finalize where CUPTI does."""

import textwrap

import pytest
from harness import GPUFETTO, MS, US, wait_for
from harness.attaching import A_WHILE, FINALIZED, await_finalize
from harness.report import named, report

SAMPLED = ["--set", "graphs=sampled"]
NODES = 80
STEPS = f"""
    def replay(graph=1, nodes={NODES}, stream=7, duration=US, **more):
        def node(number, **details):
            ids = dict(graph=graph, node=graph << 32 | number)
            return work(f"k{{graph}}", stream, duration, **ids, **details)
        kernels = [node(it, follows_previous=1) for it in range(1, nodes)]
        launch_graph([node(0, kind=COPY, bytes=8), *kernels], stream, graph, **more)
    def replays(count, **details):
        for _ in range(count): replay(**details)
    init()
"""
WHOLE = "name GLOB 'CUDA graph *'"
# This gives each launch of a graph its slice's name, or its number of nodes.
LAUNCHES = """
    SELECT iif(count() = 1, name, count()) AS recorded FROM gpufetto_work
    WHERE launch_id IN (SELECT id FROM slice WHERE name GLOB 'cu*GraphLaunch')
    GROUP BY launch_id ORDER BY min(launch_ts)"""


def program(source):
    return textwrap.dedent(STEPS) + textwrap.dedent(source)


def assert_sampled(trace, replays, graph=1):
    """Checks that each replay is all its nodes or one slice, and that few are nodes."""
    recorded = trace.column(LAUNCHES)
    assert len(recorded) == replays and recorded[0] == NODES
    assert set(recorded) == {NODES, f"CUDA graph {graph}"}
    assert recorded.count(NODES) < replays / 4
    assert not trace.count("name GLOB 'Memset*'")
    assert {work.dur for work in trace.work(f"name = 'k{graph}'")} == {US}
    return recorded


@pytest.mark.parametrize("api", ["cudaGraphLaunch_v10000", "cuGraphLaunch"])
@pytest.mark.parametrize("release", ["13.0", "13.5"])
def test_a_few_replays_are_nodes_and_the_others_are_slices(each, builds, release, api):
    source = f"for _ in range(400): replay(api='{api}'); launch('eager'); sync()"
    trace = each.record(program(source), *SAMPLED, env=builds.cupti(release))
    recorded = assert_sampled(trace, 400)
    assert all(NODES in recorded[first : first + 193] for first in range(200))
    assert trace.count("name = 'eager' AND launch_id IS NOT NULL") == 400
    assert "`gpufetto report` estimates them" in trace.stderr
    assert "node by node" not in trace.stderr and "costs far less" not in trace.stderr


def test_a_slice_runs_from_the_launchs_return_or_the_work_before_it(lab):
    source = """
    replay(); sync()
    nvtx().push(b"idle"); replay(duration=MS, lasts=40 * MS); nvtx().pop(); sync_stream(7)
    launch("before", duration=300 * MS); replay(duration=MS); sync()"""
    trace = lab.record(program(source), *SAMPLED)
    on_idle, queued = trace.work(WHOLE)
    (before,) = trace.work("name = 'before'")
    assert on_idle.range_name == "idle" and on_idle.ts >= on_idle.launch_ts + 40 * MS
    assert on_idle.dur > 0 and ("CUDA graph 1", "cudaStreamSynchronize") in trace.arrows()
    assert 0 <= queued.ts - (before.ts + before.dur) < 2 * US and queued.dur == NODES * MS
    assert not trace.value("SELECT count() AS n FROM counter WHERE value = 4")


def test_the_slow_launch_after_a_sample_counts_as_a_cost_of_sampling(lab):
    source = """
    for number in range(30):
        nvtx().push(b"step")
        replay(lasts=20 * MS if number in (0, 1, 10, 11) else 0); sync(); nvtx().pop()"""
    lab.record(program(source), *SAMPLED)
    said = report(lab, lab.output)
    (sampling,), (steps,) = said["graph_sampling"], said["steps"]
    assert len(steps["sampled_steps"]) > sampling["sampled_replays"]


def test_report_scales_the_samples_up(lab):
    lab.record(program("for _ in range(300): replay(); sync()"), *SAMPLED)
    kernel = named(report(lab, lab.output)["kernels"], "k1")
    assert kernel["count"] == 300 * (NODES - 1)
    assert kernel["total_ns"] == pytest.approx(kernel["count"] * US, rel=1e-6)


def test_rare_and_small_graphs_are_recorded_in_full(lab):
    source = """
    replay(2); replay(3, nodes=5); replays(50); sync()
    flushes = state().flushes; wait_for(lambda: state().flushes > flushes + 2)
    replays(50, graph=3, nodes=5); time.sleep(1); replay(2); sync()"""
    trace = lab.record(program(source), *SAMPLED)
    assert {it.name for it in trace.work(WHOLE)} == {"CUDA graph 1"}
    assert (trace.count("name = 'k2'"), trace.count("name = 'k3'")) == (2 * (NODES - 1), 51 * 4)


@pytest.mark.parametrize("flags", [[], ["--set", "host_calls=none"]])
def test_no_work_of_other_threads_is_lost(lab, flags):
    source = """
    def launch_beside(stream):
        for _ in range(1000): launch("other", stream=stream, duration=1); time.sleep(0.0002)
    replay(); replay()
    threads = [on_a_thread(lambda stream=stream: launch_beside(stream)) for stream in (8, 9)]
    while any(thread.is_alive() for thread in threads): replay(lasts=300 * US)
    sync()"""
    trace = lab.record(program(source), *SAMPLED, *flags)
    assert trace.count("name = 'other'") == 2000 and trace.count(WHOLE) > 0


def test_a_launch_that_blocks_does_not_hold_other_threads(lab):
    source = """
    replays(2)
    thread = on_a_thread(lambda: replay(lasts=3000 * MS))
    wait_for(lambda: not state().kinds >> KERNEL & 1)
    launch("other", stream=8); assert thread.is_alive()
    thread.join(); replay(); replay(); sync()"""
    trace = lab.record(program(source), *SAMPLED)
    assert trace.column(LAUNCHES) == [NODES, "CUDA graph 1", "CUDA graph 1", NODES, NODES]
    assert trace.count("name = 'other'") == 1 and "had to wait too long" in trace.notices()


def test_replays_beside_another_threads_copy_are_nodes(lab):
    source = """
    replay()
    made = prepare("cudaMemcpy_v3020", works=[work(kind=COPY, stream=8)], lasts=3000 * MS)
    on_a_thread(lambda: driver.sim_call(c.byref(made))); wait_for(lambda: made.works[0].end)
    replays(110); sync(); time.sleep(3)"""
    trace = lab.record(program(source), *SAMPLED)
    assert not trace.count(WHOLE) and "other threads often launch" in trace.notices()


@pytest.mark.parametrize(
    ("before", "stream", "setting", "env", "reason"),
    [
        ("", 7, "", {"SIM_VERSION": "130000"}, "can deadlock"),
        ("", 7, "host_calls=records", {}, "needs CUPTI's callbacks"),
        ("", 7, "give_way=off", {}, "another tool could detach"),
        ("", 7, "", {"CUDA_LAUNCH_BLOCKING": "1"}, "CUDA_LAUNCH_BLOCKING"),
        ("", 200, "", {}, "another context"),
        ("call('cuGraphConditionalHandleCreate'); ", 7, "", {}, "conditional nodes"),
        (
            "call('cudaGraphConditionalHandleCreate_v12030'); ",
            7,
            "calls=-*Create",
            {},
            "conditional",
        ),
        ("take_elsewhere(80 << 30); ", 7, "", {}, "no memory"),
    ],
)
def test_where_sampling_is_unsafe_it_records_nodes_and_says_why(
    lab, before, stream, setting, env, reason
):
    source = program(f"{before}replays(5, stream={stream}); sync()")
    trace = lab.record(source, *SAMPLED, *(["--set", setting] if setting else []), env=env)
    assert trace.column(LAUNCHES) == [NODES] * 5
    assert trace.stderr.count("more replays node by node") == 1 and reason in trace.notices()


def test_a_job_without_graphs_hears_nothing_of_sampling(lab):
    trace = lab.record("init(); launch(); sync()", *SAMPLED, env={"SIM_VERSION": "130000"})
    assert "node by node" not in trace.stderr


def test_captures_failed_launches_and_resets_come_to_no_harm(lab):
    source = """
    replay(); begin_capture(9); replay(); launch_graph([], stream=9); end_capture()
    launch_graph([], status=1); sync(); driver.sim_reset(); replay(); sync()
    assert not driver_count("invalidated_captures")"""
    trace = lab.record(program(source), *SAMPLED)
    assert trace.column(LAUNCHES) == [NODES, "CUDA graph 1", "CUDA graph 1"]
    assert trace.count() == NODES + 2


def test_a_replay_that_is_still_running_at_the_end_is_unfinished(lab):
    trace = lab.record(program("replay(); sync(); replay(duration=1000 * MS)"), *SAMPLED)
    assert trace.count(WHOLE) == trace.totals()["unfinished"] == 1


def sampled_session(lab, job, action):
    session = lab.session(lab.config("graphs=sampled finalize=on"))
    job.do(action)
    return session.stop().load()


@pytest.mark.parametrize("release", ["13.0", "13.5"])
def test_late_sessions_sample_and_detach_after_one_more_replay(lab, builds, release):
    lab.start_traced()
    job = lab.dormant(program("instantiate(); replay()"), env=builds.cupti(release))
    for number in [1, 2]:
        assert_sampled(sampled_session(lab, job, "replays(40), sync()"), 40)
        assert job.do(f"sync(), {A_WHILE}, {FINALIZED}") == f"(None, None, {number - 1})"
        job.do("replay(), sync()")
        await_finalize(job, number)
        job.do("replay(), sync()")
    assert job.finish().stderr == ""


@pytest.mark.parametrize("graphs", ["nodes", "sampled"])
def test_replays_after_a_sessions_end_do_not_change_the_times_of_its_last_ones(lab, graphs):
    lab.start_traced()
    job = lab.dormant(program(""))
    session = lab.session(lab.config(f"graphs={graphs} finalize=off"))
    job.do("launch('long', stream=8, duration=500 * MS), replay()")
    job.do("keep(replay, lambda: time.sleep(0.02))")
    assert {work.dur for work in session.stop().load().work("name = 'k1'")} == {US}


def test_a_buffer_that_was_begun_as_a_session_ended_hides_no_work_of_the_next(lab):
    lab.start_traced()
    source = """
    def replay_before_the_first_flush():
        made = prepare("cudaGraphLaunch_v10000", graph=1, parameters=(1, 7 << 8),
                       works=[work("k1", duration=600 * MS, graph=1, node=1 << 32)])
        while not state().kinds >> KERNEL & 1: pass
        driver.sim_call(c.byref(made))"""
    job = lab.dormant(program(source), env={"SIM_OPEN_STRAGGLER": "1"})
    for _ in range(4):
        job.do("(thread := on_a_thread(replay_before_the_first_flush))")
        session = lab.session(lab.config("finalize=off"))
        job.do("thread.join()")
        assert [work.dur for work in session.stop().load().work()] == [600 * MS]
        job.do("wait_for(lambda: not state().subscribed)")


def test_work_that_is_launched_after_a_session_is_not_taken_for_a_loss(lab):
    lab.start_traced()
    job = lab.dormant(program(""))
    session = lab.session(lab.config("finalize=off"))
    job.do("launch(stream=8, duration=500 * MS), replay()")
    job.do("keep(lambda: replay(duration=MS), lambda: sync_stream(7))")
    totals = session.stop().load().totals()
    assert totals["kernels"] >= NODES and (totals["unfinished"], totals["gaps"]) == (0, 0)


@pytest.mark.parametrize("is_destroyed", [False, True])
def test_cupti_stays_for_a_graph_that_is_not_replayed_again(lab, is_destroyed):
    lab.start_traced()
    lab.shorten(detach="1s")
    job = lab.dormant(program(""))
    ending = "destroy_graph(2)" if is_destroyed else "None"
    sampled_session(lab, job, f"replays(5, graph=2), {ending}, sync()")
    job.do("wait_for(lambda: (replay(), sync(), not state().subscribed)[-1])")
    if is_destroyed:
        await_finalize(job, 1)
    else:
        assert job.do(f"replay(2), sync(), {FINALIZED}") == "(None, None, 0)"
    assert ("was not replayed again" in job.finish().stderr) != is_destroyed


def test_sampling_ends_halfway_to_the_leaks_limit_so_that_cupti_can_be_detached(lab):
    source = """
    instantiate(); replays(5)
    while state().subscribed: storm(5000, period=5 * US); replay(); sync()
    wait_for(lambda: state().finalized); replay()"""
    lab.output = "/dev/null"
    said = lab.run(*lab.record_command(program(source), *SAMPLED, "--set", "max_leak=8M")).stderr
    assert "half of max_leak" in said and "stays attached" not in said


def test_by_default_a_graph_that_is_not_replayed_again_cannot_keep_cupti_leaking(lab):
    # The leak begins only when it is too late to stop sampling graph 2.
    source = """
    replays(20, graph=2); instantiate()
    while state().subscribed: storm(5000, period=5 * US); replay(); sync()
    wait_for(lambda: state().finalized); replay(2)"""
    flags = ["--last", "1s", "--set", "max_leak=12M"]
    said = lab.run(*lab.record_command(program(source), *flags)).stderr
    assert "set graphs=sampled yourself" in said and "stays attached" not in said


@pytest.mark.parametrize(
    ("release", "flags", "env", "is_sampled"),
    [
        ("13.5", [], {}, True),
        ("13.5", ["--set", "graphs=nodes"], {}, False),
        ("13.5", [], {"GPUFETTO_SETTINGS": "graphs=nodes"}, False),
        ("13.0", [], {}, False),
        ("13.0", SAMPLED, {}, True),
        ("13.0", ["--set", "finalize=off"], {}, True),
    ],
)
def test_the_flight_recorder_samples_where_that_is_safe_unless_told_otherwise(
    lab, builds, release, flags, env, is_sampled
):
    source = program("instantiate(); replays(40); sync()")
    lab.run(*lab.record_command(source, "--last", "30s", *flags), env=env | builds.cupti(release))
    (save,) = lab.folder.glob("trace.*.pftrace")
    assert (lab.load(save).count(WHOLE) > 0) == is_sampled


def test_periodic_windows_of_a_running_job_are_sampled(lab, builds):
    source = program("keep(replay, sync, lambda: time.sleep(0.005))")
    job = lab.dormant(source, env=builds.cupti("13.5"))
    recorder = lab.spawn(
        GPUFETTO, "record", "--pid", job.pid, "--every", "2s", "--duration", "1s", "-o", lab.output
    )
    wait_for(lambda: len(list(lab.folder.glob("trace.*.pftrace"))) >= 2)
    recorder.terminate()
    recorder.wait()
    first = min(lab.folder.glob("trace.*.pftrace"))
    assert lab.load(first).count(WHOLE) > 0
