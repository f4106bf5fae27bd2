"""The records of copies between GPUs make graphs cost more, so they are asked for only at need."""

import pytest
from harness.machine import Machine

IS_ASKED = "state().kinds >> PEER_COPY & 1"


def record_on(lab, source, cards=2, seen=2, flags=()):
    """Returns whether the records were on after `source`, and the trace."""
    source = f"""
        init(); flushes = state().flushes
        wait_for(lambda: state().flushes > flushes + 1); launch(); {source}; sync()
        print({IS_ASKED})"""
    command = Machine(lab).with_nvidia_cards(cards).command(*lab.record_command(source, *flags))
    return lab.run(*command, env={"SIM_GPUS": str(seen)}).stdout == "1\n", lab.load()


def test_a_process_that_keeps_to_one_gpu_never_asks(lab):
    is_asked, trace = record_on(lab, "copy(64); copy(8, kind=FILL); malloc(64)")
    assert not is_asked and trace.count() == 3


@pytest.mark.parametrize("flags", [[], ["--set", "host_calls=none", "--set", "finalize=off"]])
@pytest.mark.parametrize(
    "source",
    [
        "copy(64, kind=PEER_COPY)",
        "call('cudaMemcpyPeer_v4000', works=[work(kind=PEER_COPY, bytes=64)])",
        "call('cuGraphAddMemcpyNode'); launch_graph([work(kind=PEER_COPY, graph=1, node=1)])",
    ],
)
def test_the_first_copy_between_gpus_is_recorded(lab, source, flags):
    _, trace = record_on(lab, source, flags=flags)
    assert trace.count("name GLOB '*PtoP*'") == 1


@pytest.mark.parametrize(("cards", "seen", "is_asked"), [(1, 1, False), (2, 1, True), (1, 2, True)])
def test_mapping_another_processs_memory_asks_where_there_is_another_gpu(
    lab, cards, seen, is_asked
):
    assert record_on(lab, "call('cuIpcOpenMemHandle_v2')", cards, seen)[0] == is_asked


def test_a_recording_without_callbacks_asks_at_once(lab):
    assert record_on(lab, "pass", flags=["--set", "host_calls=records"])[0]


def test_a_later_session_asks_at_once_and_each_switches_them_off(lab):
    lab.start_traced()
    program = lab.dormant("init()")
    for action in ["copy(64, kind=PEER_COPY)", "launch_graph([work(kind=PEER_COPY, graph=1)])"]:
        session = lab.session()
        program.do(f"{action}, sync()")
        assert session.stop().load().count("name GLOB '*PtoP*'") == 1
        program.do("wait_for(lambda: (sync(), not state().kinds)[-1])")


def test_kernels_are_recorded_even_if_cupti_refuses_copies_between_gpus(lab):
    source = "init(); launch(); copy(64, kind=PEER_COPY); sync()"
    trace = lab.record(source, env={"SIM_FAIL": "CUPTI_ACTIVITY_KIND_MEMCPY2"})
    assert trace.count() == 1 and "copies between GPUs are not recorded" in trace.notices()
