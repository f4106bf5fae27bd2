"""CUPTI crashes in a later recording if its records went off while a thread was in a copy."""

import pytest
from harness.attaching import LINKED, RELEASED, one_session, start_dormant


@pytest.fixture
def program(lab):
    return start_dormant(lab)


@pytest.mark.parametrize("settings", ["", "host_calls=none"])
def test_threads_that_are_nearly_always_in_a_copy_survive_many_sessions(lab, program, settings):
    program.do("(rounds := [keep(lambda: copy(64, lasts=MS // 4), launch) for _ in range(2)])")
    for _ in range(5):
        session = one_session(lab, program, "[wait_for_rounds(it) for it in rounds]", settings)
        program.do(RELEASED)
    assert session.load().count("kind = 'kernel'") > 0
    program.finish()


def test_records_stay_on_until_a_long_copy_has_returned(lab, program):
    copying = "(copy(64, lasts=3000 * MS), returns.append(1))"
    source = f"lambda: ({copying}, wait_for(lambda: is_recorded_again), launch())"
    program.do("(is_recorded_again := False), (returns := [])")
    one_session(lab, program, f"(thread := on_a_thread({source})), time.sleep(0.1)")
    program.do(f"wait_for(lambda: returns), {RELEASED}")
    session = one_session(lab, program, "(is_recorded_again := True), thread.join()")
    assert session.load().count(LINKED) == 1
    program.finish()
