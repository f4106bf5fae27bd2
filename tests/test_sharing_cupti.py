"""CUPTI 13.3 and later: records with chosen fields, and other tools beside us."""

import pytest
from harness import GPUFETTO

STEPS = """
    def step():
        launch(); sync()
    init()"""
ON_TIME = "launch_id IS NOT NULL AND ts - launch_ts BETWEEN 0 AND 1e9"
RELEASED = "wait_for(lambda: not state().subscribed and not state().kinds)"
EVERY_KIND = """
    init()
    launch("_Z4gemmPf", stream=7, duration=50 * MS); record(1, 7); wait(8, 1)
    copy(4096, stream=8); copy(64, kind=FILL, stream=8); copy(128, kind=PEER_COPY, device=1)
    launch_graph([work("node", graph=3, node=1 << 33)], graph=3)
    malloc(1 << 20); sync()
    print(state().chosen_kernel_bytes, state().refused_calls)"""


@pytest.fixture(params=["13.3", "13.5"])
def program(lab, builds, request):
    lab.start_traced()
    return lab.dormant(
        STEPS,
        under=[GPUFETTO, "run", "--set", "finalize=on", "--"],
        env=builds.cupti(request.param),
    )


def one_session(lab, program, doing="step()", settings=""):
    session = lab.session(lab.config(settings))
    program.do(doing)
    return session.stop().load()


@pytest.mark.parametrize("release", ["13.3", "13.5"])
def test_chosen_fields_give_the_trace_that_whole_records_do(lab, builds, release):
    def contents(release):
        settings = ["sync=records", "event_timestamps=on", "stacks=off"]
        flags = [word for setting in settings for word in ("--set", setting)]
        trace = lab.record(EVERY_KIND, *flags, env=builds.cupti(release))
        assert trace.count(ON_TIME) == trace.count() == 5
        ids = {"process_id", "process_name", "upid", "context_id", "hw_queue_id"}
        work = {
            it.name: (
                it.dur,
                {key: value for key, value in trace.args(it).items() if key not in ids},
            )
            for it in trace.work()
        }
        events = [trace.args(it) for it in trace.slices("Event reached")]
        memory = trace.column("SELECT value FROM counter")
        return trace.stdout, (work, trace.arrows(), events, memory)

    (said_chosen, chosen), (said_whole, whole) = contents(release), contents("13.0")
    assert (said_chosen, said_whole) == ("112 0\n", "0 0\n")
    assert chosen == whole and all(whole)


def test_the_first_release_of_13_3_is_not_shared(lab, builds):
    """NVIDIA's notes for Update 1 list a crash when several subscribers ask for records at once."""
    trace = lab.record(EVERY_KIND, env=builds.cupti("13.3") | {"SIM_VERSION": "130300"})
    assert (trace.stdout, trace.count(ON_TIME)) == ("0 0\n", 5)


def test_alone_each_session_ends_in_a_finalize_that_spoils_no_graph(lab, program):
    replay = "(launch_graph([work(graph=1, node=1)]), sync())"
    for number in [1, 2, 3]:
        assert one_session(lab, program, replay).count(ON_TIME) == 1
        assert program.do(f"{replay} and state().finalized") == str(number)
    assert (
        program.do(f"{replay} and (state().chosen_kernel_bytes, state().refused_calls)")
        == "(112, 0)"
    )
    assert program.finish().stderr == ""


@pytest.mark.parametrize("other_comes", ["first", "during the session"])
def test_another_subscriber_records_on_and_our_times_stay_right(lab, program, other_comes):
    subscribe = "setattr(state(), 'other_subscribers', 1)"
    if other_comes == "first":
        program.do(subscribe)
    for _ in range(2):
        assert one_session(lab, program, f"step(), {subscribe}, step()").count(ON_TIME) == 2
        program.do(f"step(), {RELEASED}")
    assert program.do("state().finalized, state().other_subscribers") == "(0, 1)"
    (said,) = program.finish().stderr.splitlines()
    assert "stays attached: another tool is recording with it" in said


def test_after_a_tool_that_does_not_share_we_record_as_it_did(lab, program):
    program.do("cupti().cuptiActivityEnable(KERNEL), cupti().cuptiActivityDisable(KERNEL)")
    assert one_session(lab, program).count(ON_TIME) == 1
    assert program.do("state().chosen_kernel_bytes, state().refused_calls") == "(0, 0)"


def test_a_tool_that_does_not_share_is_refused_only_while_we_do(lab, program):
    other = "print(cupti().cuptiActivityEnable(FILL), file=sys.stderr)"
    one_session(lab, program, other, "finalize=off")
    program.do(RELEASED)
    one_session(lab, program, other, "host_calls=records")
    assert program.finish().stderr.split() == ["14", "0"]


def test_a_session_that_starts_before_the_finalize_goes_on_with_the_subscription(lab, program):
    one_session(lab, program, "launch_graph([work(graph=1, node=1)])")
    assert program.do("state().subscribed, state().finalized") == "(1, 0)"
    assert one_session(lab, program).count(ON_TIME) == 1
    assert program.do("step(), state().finalized, state().refused_calls") == "(None, 1, 0)"


def test_host_calls_from_records_take_over_from_a_session_that_shared(lab, program):
    one_session(lab, program, "launch_graph([work(graph=1, node=1)])")
    assert program.do("state().subscribed") == "1"
    assert one_session(lab, program, settings="host_calls=records").count(ON_TIME) == 1
    assert program.do("state().refused_calls") == "0"


def test_a_finalize_by_another_tool_is_reported_and_the_next_session_records(lab, program):
    displaced = one_session(
        lab, program, "step(), cupti().sim_other_tool_finalizes(), time.sleep(0.3)"
    )
    assert "GPU work is missing from here on" in displaced.notices()
    assert one_session(lab, program).count(ON_TIME) == 1
    assert program.do("state().finalized") == "1"
