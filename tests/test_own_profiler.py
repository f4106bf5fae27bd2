"""The program's own profiler works before, during and after a session, and so does the session."""

import pytest
from harness import GPUFETTO, ROOT
from harness.build import cuda_headers

LINKED = "launch_id IS NOT NULL"
PROFILERS = """
    cupti(); kineto = c.CDLL(os.environ["KINETO"])
    def step(name):
        launch(name); sync()
    def torch_profile():
        kineto.start_profile(); step("theirs"); step("theirs")
        return kineto.stop_profile()
    def jax_profile():
        # XLA looks each function up when it first needs it, and finalizes CUPTI as it stops.
        handle, library = c.c_void_p(), c.CDLL(cupti()._name)
        refusal = library.cuptiSubscribe(c.byref(handle), None, None)
        step("theirs")
        return refusal or library.cuptiUnsubscribe(handle) or library.cuptiFinalize()
    def resumed():
        wait_for(lambda: state().kinds >> KERNEL & 1)
        flushes = state().flushes; wait_for(lambda: state().flushes > flushes)
    init()"""


def start_program(lab, cupti, library="libtorch_cpu.so", binding="now", source=PROFILERS):
    env = cupti | {"KINETO": str(lab.folder / library)}
    includes = ["-isystem", cuda_headers()]
    kineto = ROOT / "tests/standin/kineto_cupti.cpp"
    linking = [f"-Wl,-z,{binding},-z,relro,-soname,{library}", env["SIM_CUPTI"]]
    lab.run("c++", "-shared", "-fPIC", *includes, kineto, *linking, "-o", env["KINETO"])
    lab.start_traced()
    return lab.dormant(source, env=env)


@pytest.fixture(params=["13.0", "13.5"])
def program(lab, builds, request):
    return start_program(lab, builds.cupti(request.param))


def names(trace):
    return [work.name for work in trace.work(LINKED)]


@pytest.mark.parametrize(("profile", "result"), [("torch_profile()", "2"), ("jax_profile()", "0")])
def test_we_give_way_to_each_profile_and_go_on_after_it(lab, program, profile, result):
    session = lab.session()
    for _ in range(2):
        program.do("step('ours')")
        assert program.do(profile) == result
        program.do("resumed()")
    program.do("step('ours')")
    trace = session.stop().load()
    assert names(trace) == ["ours"] * 3
    lacks_callbacks = profile == "torch_profile()"
    assert trace.notices().count("Python stacks or operators") == lacks_callbacks
    assert trace.totals()["gaps"] == 2 + lacks_callbacks
    assert "own profiler has taken CUPTI" in trace.notices()
    assert program.do(profile) == result


@pytest.mark.parametrize("binding", ["now", "lazy"])
def test_we_give_way_to_any_tool_that_is_linked_with_cupti(lab, builds, binding):
    program = start_program(lab, builds.cupti("13.0"), "libtool.so", binding)
    session = lab.session()
    assert program.do("torch_profile()") == "2"
    assert "own profiler has taken CUPTI" in session.stop().load().notices()


def test_a_late_session_after_torch_profiler_has_its_kernels_but_no_copies(lab, program):
    assert program.do("torch_profile()") == "2"
    session = lab.session()
    program.do("copy(64), step('ours')")
    trace = session.stop().load()
    assert names(trace) == ["ours"] and trace.totals()["gaps"] == 1
    assert "there are no copies, fills, Python stacks" in trace.notices()
    assert program.do("torch_profile()") == "2"


def test_a_session_that_began_with_cuda_has_no_more_copies_after_torch_profiler(lab, builds):
    program = start_program(lab, builds.cupti("13.0"), source=PROFILERS.removesuffix("init()"))
    session = lab.session()
    program.do("init(), copy(64), sync(), torch_profile(), resumed(), copy(64), step('ours')")
    trace = session.stop().load()
    assert (trace.count("kind = 'copy'"), trace.count("name = 'ours'")) == (1, 1)
    assert "there are no copies, fills, Python stacks" in trace.notices()


def test_a_session_during_a_profile_is_refused_and_takes_nothing_from_it(lab, program):
    program.do("kineto.start_profile(), step('theirs')")
    flags = ["-o", lab.output, "--pid", program.pid, "--duration", "200ms"]
    said = lab.run(GPUFETTO, "record", *flags, status=1).stderr
    assert "another tool" in said and "nothing lost" not in said
    assert program.do("step('theirs'), kineto.stop_profile()") == "(None, 2)"


def test_giving_way_can_be_switched_off(lab, program):
    session = lab.session(lab.config("give_way=off"))
    assert program.do("torch_profile()") == "0"
    assert names(session.stop().load()) == ["theirs"] * 2


def test_a_profiler_that_finalizes_spoils_no_graph_that_ran_after_our_session(lab, program):
    replay = "launch_graph([work(graph=1, node=1)])"
    lab.session().stop()
    program.do(f"wait_for(lambda: not state().kinds), {replay}")
    assert program.do("jax_profile()") == "0"
    program.do(replay)


def test_a_tool_with_no_clock_of_its_own_reads_the_wall_clock_at_any_time(lab, builds):
    """JAX's profiler drops every record that is not between its own two readings."""
    program = start_program(lab, builds.cupti("13.0"))
    reading = "(lambda t: cupti().cuptiGetTimestamp(c.byref(t)) or t.value)(u64())"
    agrees = f"time.time_ns() - MS < min({reading}, stamp(now())) < time.time_ns() + MS"
    session = lab.session()
    for step in ["step('ours')", "jax_profile()", "resumed()"]:
        program.do(step)
        assert program.do(agrees) == "True"
    session.stop()
    assert program.do(agrees) == "True"
