"""CUPTI would freeze a program by attaching beside a kernel that never ends."""

import pytest
from harness.attaching import (
    A_WHILE,
    FINALIZING,
    LINKED,
    RELEASED,
    STEPS,
    await_finalize,
    one_session,
    start_dormant,
)

PERSISTENT = "launch('persistent', stream=8, duration=30_000 * MS)"
HARMS = "state().waits_for_work, driver_count('invalidated_captures'), driver_count('held_handles')"
on_one_gpu_and_on_several = pytest.mark.parametrize("gpus", ["1", "2"])


def assert_refused(session, program, patience):
    notices = session.load().notices()
    assert program.do(f"{HARMS}, state().subscribed, state().kinds") == "(0, 0, 0, 0, 0)"
    assert f"a kernel has been running for {patience}" in notices


@on_one_gpu_and_on_several
def test_by_default_each_session_is_refused_beside_a_persistent_kernel(lab, gpus):
    program = start_dormant(lab, gpus)
    program.do(PERSISTENT)
    for _ in range(2):
        assert_refused(one_session(lab, program), program, "2s")
    assert "a kernel has been running for 2s" in program.finish().stderr


@on_one_gpu_and_on_several
def test_a_session_that_would_attach_again_is_refused_beside_a_persistent_kernel(lab, gpus):
    program = start_dormant(lab, gpus, under=FINALIZING)
    one_session(lab, program)
    await_finalize(program)
    program.do(PERSISTENT)
    assert_refused(one_session(lab, program, settings="attach_wait=100ms"), program, "100ms")


@on_one_gpu_and_on_several
def test_the_checkpoint_lock_finds_a_persistent_kernel_in_a_job_with_graphs(lab, gpus):
    program = start_dormant(lab, gpus)
    program.do(f"replay(), {PERSISTENT}")
    assert_refused(one_session(lab, program, settings="attach_wait=100ms"), program, "100ms")


@pytest.mark.parametrize(
    ("gpus", "before", "settings", "is_taken"),
    [
        ("1", "step()", "", True),
        ("1", "step()", "attach_wait=0s", False),
        ("2", "step()", "", False),
        ("2", "step()", "attach_wait=1s", False),
        ("2", "replay()", "", False),
        ("2", "replay()", "attach_wait=1s", True),
    ],
)
def test_the_checkpoint_lock_is_taken_only_on_one_gpu_or_on_request(
    lab, gpus, before, settings, is_taken
):
    program = start_dormant(lab, gpus)
    program.do(before)
    assert one_session(lab, program, settings=settings).load().count(LINKED) == 1
    assert program.do("driver_count('checkpoint_locks') > 0") == str(is_taken)


def test_an_open_capture_survives_the_start_of_a_session(lab):
    program = start_dormant(lab)
    program.do("begin_capture()")
    assert one_session(lab, program, "end_capture(), step()").load().count(LINKED) == 1
    assert program.do(HARMS) == "(0, 0, 0)"


def test_a_first_capture_that_begins_while_the_events_are_made_survives(lab):
    program = start_dormant(lab)
    is_held = "wait_for(lambda: driver_count('held_event_creations'))"
    capture = f"({is_held}, begin_capture(), hold_event_creation(False))"
    program.do(f"hold_event_creation(True), on_a_thread(lambda: {capture})")
    session = one_session(lab, program, "wait_for(lambda: is_capturing[7]), end_capture(), step()")
    assert session.load().count(LINKED) == 1 and program.do(HARMS) == "(0, 0, 0)"


def test_a_first_capture_that_begins_while_the_session_waits_survives(lab):
    program = start_dormant(lab)
    is_waiting = "wait_for(lambda: driver_count('event_queries'))"
    program.do(f"{PERSISTENT}, on_a_thread(lambda: ({is_waiting}, begin_capture()))")
    session = one_session(lab, program, "wait_for(lambda: is_capturing[7])")
    assert_refused(session, program, "2s")


@on_one_gpu_and_on_several
def test_a_session_waits_for_a_kernel_that_ends_in_time(lab, gpus):
    program = start_dormant(lab, gpus)
    program.do("launch(duration=500 * MS)")
    assert one_session(lab, program).load().count(LINKED) == 1
    assert program.do(HARMS) == "(0, 0, 0)"


@on_one_gpu_and_on_several
def test_the_program_waits_longer_for_a_recording_of_its_own(lab, gpus):
    source = f"""
    import gpufetto
    launch(duration=3000 * MS)
    with gpufetto.record("{lab.output}"):
        step()"""
    lab.gpufetto("run", "--", *lab.program(STEPS + source), env={"SIM_GPUS": gpus})
    assert lab.load().count(LINKED) == 1


def test_a_later_session_waits_for_nothing_where_cupti_has_stayed(lab):
    program = start_dormant(lab)
    one_session(lab, program)
    program.do(f"{RELEASED}, {A_WHILE}, {PERSISTENT}")
    assert one_session(lab, program).load().count(LINKED) == 1
    assert program.do(HARMS) == "(0, 0, 0)"
