"""Checks when gpufetto attaches CUPTI, and when it finalizes (detaches) it.

The stand-in for CUPTI faults and crashes wherever the real one would on a GPU.
"""

import pytest
from harness import ROOT
from harness.attaching import (
    A_WHILE,
    FINALIZED,
    FINALIZING,
    LINKED,
    RELEASED,
    STEPS,
    await_finalize,
    one_session,
    start_dormant,
)
from harness.build import compile_c

STATE = "state().subscribed, state().kinds"
STAYS = "CUPTI stays attached"
LEAKS = "CUPTI 13.0 leaks 32 MB"


@pytest.fixture
def program(lab):
    return start_dormant(lab, "1", under=FINALIZING)


def test_by_default_cupti_is_left_attached_and_free_and_the_price_is_said_once(lab):
    program = start_dormant(lab)
    for _ in range(3):
        assert one_session(lab, program).load().count(LINKED) == 1
        program.do(f"{RELEASED}, step(), {A_WHILE}")
    assert program.do(f"{FINALIZED}, {STATE}") == "(0, 0, 0)"
    (said,) = program.finish().stderr.splitlines()
    assert STAYS in said and "about 6%" in said and "finalize=on" in said


def test_cupti_does_not_have_to_allocate_its_table_while_it_subscribes(lab):
    program = start_dormant(lab)
    for _ in range(2):
        assert one_session(lab, program).load().count(LINKED) == 1
        program.do(f"{RELEASED}, step(), {A_WHILE}")
    assert program.do("state().tables_allocated_late") == "0"


@pytest.mark.parametrize("doing", ["instantiate(), replay()", "replay()"])
@pytest.mark.parametrize(("release", "leaks"), [("13.0", True), ("13.3", True), ("13.4", False)])
def test_by_default_a_cupti_that_would_leak_is_finalized(lab, builds, release, leaks, doing):
    lab.start_traced()
    program = lab.dormant(STEPS, env=builds.cupti(release))
    one_session(lab, program, doing)
    program.do(f"wait_for(lambda: step() or not state().kinds), {A_WHILE}")
    leaked = program.do("state().leaked_bytes")
    program.do("instantiate(2), replay(2), replay(), storm(1000)")
    assert program.do(f"{FINALIZED}, state().leaked_bytes") == f"({int(leaks)}, {leaked})"
    said = program.finish().stderr
    assert (STAYS in said) != leaks and "leaks" not in said


@pytest.mark.parametrize(("release", "leaks"), [("13.0", True), ("13.4", False)])
def test_a_cupti_that_leaks_is_finalized_after_a_session_that_saw_cuda_start(
    lab, builds, release, leaks
):
    lab.start_traced()
    session = lab.session()
    program = lab.dormant(STEPS, env=builds.cupti(release))
    program.do("step()")
    assert session.stop().load().count(LINKED) == 1
    program.do("wait_for(lambda: step() or not state().kinds)")
    program.do(f"{A_WHILE}, instantiate(), replay(), storm(1000)")
    assert program.do(f"{FINALIZED}, state().leaked_bytes") == f"({int(leaks)}, 0)"
    assert (STAYS in program.finish().stderr) != leaks


def test_a_leak_that_cannot_be_ended_is_said_once(lab):
    program = start_dormant(lab)
    for _ in range(2):
        one_session(lab, program, "instantiate(), replay(), on_a_thread(replay).join()")
        program.do(RELEASED)
    why, leak = program.finish().stderr.splitlines()
    assert "several threads use graphs" in why and LEAKS in leak


def test_idle_means_detached(lab, program):
    assert program.do(STATE) == "(0, 0)"
    assert one_session(lab, program).load().count(LINKED) == 1
    await_finalize(program)
    assert program.do(STATE) == "(0, 0)"
    ours = "['gpufetto', 'gpufetto-listen', 'gpufetto-traced']"
    program.do(f"wait_for(lambda: sorted(thread_names()[1:]) == {ours})")


def test_two_hundred_sessions_over_graph_replays_each_finalize_and_spoil_nothing(lab, program):
    program.do("(rounds := keep(replay, pause))")
    for number in range(1, 201):
        session = lab.session(lab.config(size_kb=2048))
        program.do("wait_for_rounds(rounds), storm(50, name='eager', stream=8)")
        session.stop()
        await_finalize(program, number)
        if number % 50 == 0:
            assert session.load().count(f"name = 'eager' AND {LINKED}") == 50
    program.do("wait_for_rounds(rounds)")
    assert program.do("state().finalized_in_callback") == "200"
    assert program.finish().stderr == ""


def test_a_session_that_starts_before_the_finalize_leaves_no_gap_in_the_records(lab, program):
    for graph in [1, 2, 3]:
        one_session(lab, program, f"replay({graph})", "sync=records" * (graph == 2))
        program.do(f"launch_graph([], graph={graph + 10})")
    assert program.do(FINALIZED) == "0"
    assert program.do(f"sync(), {FINALIZED}, {STATE}") == "(None, 1, 0, 0)"
    program.do("[replay(graph) for graph in [1, 2, 3, 11, 12, 13]]")
    assert program.finish().stderr == ""


def test_graphs_on_two_threads_keep_cupti_attached_for_good(lab, program):
    program.do("(rounds := [keep(lambda n=n: replay(n, stream=n), pause) for n in [1, 2]])")
    for _ in range(3):
        session = one_session(lab, program, "[wait_for_rounds(each) for each in rounds]")
        assert session.load().count(LINKED) >= 2
        program.do(RELEASED)
    assert program.do(f"[wait_for_rounds(each) for each in rounds] and {FINALIZED}") == "0"
    said, leak = program.finish().stderr.splitlines()
    assert STAYS in said and "several threads use graphs" in said and LEAKS in leak


def test_only_the_thread_that_uses_graphs_finalizes(lab, program):
    one_session(lab, program, "replay()")
    assert program.do(f"on_a_thread(step).join(), {A_WHILE}, {FINALIZED}") == "(None, None, 0)"
    assert program.do(f"replay(), {FINALIZED}") == "(None, 1)"


def test_once_records_were_off_no_later_session_finalizes(lab, program):
    one_session(lab, program, settings="finalize=off")
    program.do(f"{RELEASED}, replay()")
    one_session(lab, program)
    assert program.do(f"{RELEASED}, step(), replay(), {FINALIZED}") == "(None, None, None, 0)"


@pytest.mark.parametrize("gpus", ["1", "2"])
def test_graphs_that_another_tool_may_have_spoiled_are_not_finalized_under(lab, gpus):
    program = start_dormant(lab, gpus)
    program.do("cupti().cuptiActivityEnable(KERNEL), cupti().cuptiActivityDisable(KERNEL)")
    program.do("replay(1)")
    one_session(lab, program, "replay(2)")
    assert program.do(f"step(), {RELEASED}, replay(1), {FINALIZED}") == "(None, None, None, 0)"
    assert "another tool" in program.finish().stderr


def test_training_with_helper_threads_is_finalized_at_every_stop(lab, program):
    program.do("keep(lambda: call('cudaHostAlloc_v3020', lasts=MS), pause)")
    program.do("(rounds := keep(step, lambda: on_a_thread(step).join(), pause))")
    for number in range(1, 21):
        one_session(lab, program, "wait_for_rounds(rounds)")
        await_finalize(program, number)
    assert program.finish().stderr == ""


@pytest.mark.parametrize("began", ["in the session", "before the session"])
def test_no_finalize_during_a_capture(lab, program, began):
    if began == "before the session":
        program.do("begin_capture()")
    one_session(lab, program, "begin_capture()" if began == "in the session" else "launch()")
    assert program.do(f"step(stream=8), {A_WHILE}, {FINALIZED}") == "(None, None, 0)"
    assert program.do(f"end_capture(), step(), {FINALIZED}") == "(None, None, 1)"


def test_no_finalize_during_a_recapture(lab, program):
    one_session(lab, program, "call('cudaStreamBeginRecaptureToGraph_v13030')")
    assert program.do(f"step(stream=8), {A_WHILE}, {FINALIZED}") == "(None, None, 0)"
    assert program.do(f"end_capture(), step(), {FINALIZED}") == "(None, None, 1)"


def test_a_capture_that_ends_while_callbacks_are_being_enabled_does_not_stay_open(lab):
    lab.start_traced()
    source = """
    def meanwhile():
        wait_for(lambda: state().is_enabling_held)
        launch(); end_capture(); state().held_callback = 0
    state().held_callback = IDS["cuLaunchKernel"]; begin_capture()
    thread = on_a_thread(lambda: (meanwhile(), wait_for(lambda: has_stopped), step()))
    has_stopped = False"""
    program = lab.dormant(STEPS + source, under=FINALIZING)
    lab.session().stop()
    program.do("(has_stopped := True), thread.join()")
    assert program.do(FINALIZED) == "1"


def test_a_buffer_taken_after_the_end_is_no_sign_of_another_tool(lab):
    lab.start_traced()
    program = lab.dormant(STEPS, env={"SIM_STRAGGLER": "1"})
    trace = one_session(lab, program, settings="finalize=off").load()
    assert trace.totals()["vendor_loss_unknown"] == 0 and program.finish().stderr == ""


@pytest.mark.parametrize("api", ["cudaDeviceReset_v3020", "cuCtxCreate_v4", "cuGreenCtxDestroy"])
def test_a_program_that_changes_contexts_stays_attached(lab, program, api):
    program.do(f"(rounds := keep(lambda: change_context('{api}', 60 * MS), step))")
    for _ in range(5):
        assert one_session(lab, program, "wait_for_rounds(rounds)").load().count(LINKED) > 0
        program.do(f"{RELEASED}, wait_for_rounds(rounds)")
    assert program.do(FINALIZED) == "0"
    (said,) = program.finish().stderr.splitlines()
    assert STAYS in said and "resets contexts" in said


def test_a_first_session_attaches_after_a_reset_and_the_new_context(lab, program):
    both = "[change_context(api, 700 * MS) for api in ['cudaDeviceReset_v3020', 'cuCtxCreate_v4']]"
    program.do(f"(changing := on_a_thread(lambda: {both})), time.sleep(0.05)")
    assert one_session(lab, program, "changing.join(), step()").load().count(LINKED) == 1
    assert program.do("state().attaches_in_a_change") == "0"


@pytest.mark.parametrize("settings", ["", "host_calls=none"])
def test_no_finalize_under_a_call_that_began_in_the_session(lab, program, settings):
    enter = "on_a_thread(lambda: call('cudaMalloc_v3020', lasts=3000 * MS))"
    one_session(lab, program, f"(inside := {enter}), time.sleep(0.2)", settings)
    answer = program.do(f"step(), {A_WHILE}, {FINALIZED}, inside.is_alive()")
    assert answer == "(None, None, 0, True)"
    await_finalize(program)


def test_no_finalize_under_a_kernel_launched_after_the_stop(lab, program):
    one_session(lab, program, "replay()")
    program.do("launch(stream=8, duration=1000 * MS), step()")
    assert program.do(f"{FINALIZED}, sync(), {FINALIZED}") == "(0, None, 1)"
    assert program.do("state().waits_for_work") == "0"


@pytest.mark.parametrize(
    ("during", "after", "why"),
    [
        ("launch(duration=60_000 * MS)", "0", "a kernel was still running"),
        ("replay()", "launch()", "did not wait for an idle GPU"),
    ],
)
def test_without_a_safe_moment_all_goes_off_and_the_reason_is_given(lab, during, after, why):
    lab.shorten(detach="1s")
    program = start_dormant(lab, "1", under=FINALIZING)
    one_session(lab, program, during)
    program.do(f"{after}, {RELEASED}")
    assert program.do(f"{FINALIZED}, state().waits_for_work") == "(0, 0)"
    said, *more = program.finish().stderr.splitlines()
    assert STAYS in said and why in said
    assert [LEAKS in line for line in more] == [True] * ("replay" in during)


def test_an_idle_server_is_finalized_whenever_its_next_request_comes(lab):
    lab.shorten(detach="1s")
    program = start_dormant(lab, "1", under=FINALIZING)
    one_session(lab, program, "replay()")
    assert program.do(f"time.sleep(2.5), replay(), {FINALIZED}") == "(None, None, 1)"


def test_no_finalize_from_an_exit_handler(lab, builds, program):
    source = ROOT / "tests/standin/sync_at_exit.c"
    cupti = builds.cuda / "cuda-13/libcupti.so.13"
    handler = compile_c(source, lab.folder / "handler.so", cupti)
    one_session(lab, program, "replay()")
    # This exit handler is registered last, so it runs before gpufetto's.
    program.do(f"c.CDLL('{handler}').sync_at_exit(IDS['cudaDeviceSynchronize_v3020'])")
    assert program.finish().stdout == "subscribed 1, finalized 0\n"


@pytest.mark.parametrize(
    ("settings", "version", "reason"),
    [
        ("finalize=off", "130001", None),
        ("", "23", "before CUDA 12.6"),
        ("host_calls=records", "130001", "host_calls=records"),
    ],
)
def test_cupti_stays_when_asked_old_or_unwatched_and_keeps_its_clock(
    lab, settings, version, reason
):
    lab.start_traced()
    program = lab.dormant(STEPS, under=FINALIZING, env={"SIM_VERSION": version})
    for _ in range(3):
        assert one_session(lab, program, settings=settings).load().count(LINKED) == 1
        program.do(f"{RELEASED}, step()")
    assert program.do(f"{FINALIZED}, state().clock_registrations") == "(0, 1)"
    said = program.finish().stderr.splitlines()
    assert [reason in line for line in said] == ([True] if reason else [])


def test_a_cupti_that_keeps_our_clock_through_a_finalize_is_not_given_it_again(lab):
    lab.start_traced()
    program = lab.dormant(STEPS, under=FINALIZING, env={"SIM_VERSION": "130500"})
    for number in [1, 2]:
        assert one_session(lab, program).load().count(LINKED) == 1
        await_finalize(program, number)
    assert program.do("state().clock_registrations") == "1"


def test_the_program_finalizes_as_it_ends_its_own_recording_of_graphs(lab, alone):
    source = """
    import gpufetto
    rounds = keep(lambda: step(stream=8), lambda: time.sleep(0.02))
    for number in range(1, 4):
        with gpufetto.record("own.pftrace", "finalize=on"):
            replay()
        print(state().finalized, state().subscribed); replay()"""
    result = lab.run(*lab.program(STEPS + source), env=alone)
    assert (result.stdout, result.stderr) == ("1 0\n2 0\n3 0\n", "")


def test_another_subscriber_is_left_alone_and_the_next_session_tries_again(lab, program):
    assert program.do("cupti().cuptiSubscribe(c.byref(c.c_void_p()), None, None)") == "0"
    trace = one_session(lab, program).load()
    assert trace.count() == 0 and "another tool" in trace.notices()
    assert program.do(STATE) == "(1, 0)"
    assert one_session(lab, program, settings="host_calls=records").load().count(LINKED) == 1
    assert program.do(f"{A_WHILE}, {STATE}, {FINALIZED}") == "(None, 1, 0, 0)"
    program.do("cupti().cuptiUnsubscribe(c.byref(c.c_void_p()))")
    assert one_session(lab, program).load().count(LINKED) == 1
    assert "another tool" in program.finish().stderr


@pytest.mark.parametrize("brings_clock", [0, 1])
def test_a_tool_that_takes_our_buffers_is_reported_and_not_disturbed(lab, program, brings_clock):
    go_on = "[(launch(), time.sleep(0.1)) for _ in range(12)]"
    take = f"launch(), cupti().sim_other_tool({brings_clock}), {go_on}"
    assert "has taken its buffers" in one_session(lab, program, take).load().notices()
    assert program.do(f"{A_WHILE}, state().kinds >> KERNEL & 1, {FINALIZED}") == "(None, 1, 0)"
    # When we register again we get the other tool's buffer, which we must neither read nor free.
    program.do("launch('theirs')")
    assert lab.session().stop().load().work() == []
    assert one_session(lab, program).load().count(LINKED) == 1
