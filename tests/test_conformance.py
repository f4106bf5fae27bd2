"""What holds for every vendor. Each has a module of its name in harness/, which makes the machine,
and one in standin/, which the program calls as `gpu`."""

import textwrap

import pytest
from harness import GPUFETTO, MS, amd, intel, nvidia
from harness.trace import LOSSES
from harness.upstream import stacks
from harness.waits import counting, in_constructor, waited

LINKED = "launch_id IS NOT NULL"
PROFILE = "(gpu.start_profiler(), step('theirs'), gpu.stop_profiler())[-1]"


class Machine:
    def __init__(self, vendor, builds):
        self.vendor, self.env = vendor, vendor.environment(builds)

    def source(self, body):
        name = self.vendor.__name__.removeprefix("harness.")
        step = "step = lambda name: gpu.launch(name, MS) or gpu.wait()"
        return f"import {name} as gpu\n{step}\n{textwrap.dedent(body)}"

    def dormant(self, lab, body):
        lab.start_traced()
        program = lab.dormant(self.source(body), env=self.env)
        lab.wait_for_producers()
        return program


@pytest.fixture(params=[nvidia, amd, intel], ids=["nvidia", "amd", "intel"])
def machine(request, builds):
    return Machine(request.param, builds)


def names(trace, where=LINKED):
    return [item.name for item in trace.work(where)]


def test_a_start_in_a_constructor_is_recorded_and_hardly_delayed(lab, machine):
    body = in_constructor(lab, "gpu.start(); gpu.launch('inside', MS)") + "step('after')"
    trace = lab.record([*counting(lab), *lab.program(machine.source(body))], env=machine.env)
    assert names(trace) == ["inside", "after"] and waited(trace) <= 200


def test_a_backend_that_is_called_on_the_launching_thread_gives_stacks(lab, machine):
    lab.record(machine.source("gpu.start()\ndef train(): step('a')\ntrain()"), env=machine.env)
    weighed = [frames[1].function for _, frames, weight in stacks(lab.output) if weight]
    assert weighed == ["train"] * (machine.vendor != intel)


def test_a_child_forked_between_loading_and_starting_is_traced_as_itself(lab, machine):
    body = """
        gpu.load_profiler()
        child = os.fork()
        gpu.start(); step('parent' if child else 'child')
        if child: print(os.getpid(), child, os.wait()[1])"""
    trace = lab.record(machine.source(body), env=machine.env)
    parent, child, status = map(int, trace.stdout.split())
    launchers = trace.tuples("""
        SELECT w.name, pid FROM gpufetto_work w JOIN thread ON utid = launch_utid
        JOIN process p ON p.upid = thread.upid ORDER BY 1""")
    assert (launchers, status) == ([("child", child), ("parent", parent)], 0)


def test_a_child_forked_after_the_start_exits_and_spoils_nothing(lab, machine):
    body = """
        gpu.start(); step('before'); time.sleep(0.05)
        if os.fork() == 0: sys.exit(5)
        print(os.waitstatus_to_exitcode(os.wait()[1])); step('after')"""
    trace = lab.record(machine.source(body), env=machine.env)
    assert (trace.stdout, names(trace, "1")) == ("5\n", ["before", "after"])


def test_a_stop_waits_for_work_in_flight_or_counts_it(lab, machine):
    program = machine.dormant(lab, "gpu.start()")
    session = lab.session()
    program.do("gpu.launch('short', 300 * MS), gpu.launch('endless', 10**12)")
    trace = session.stop().load(tolerating=LOSSES)
    totals = trace.totals()
    assert [item.dur for item in trace.work(f"name = 'short' AND {LINKED}")] == [300 * MS]
    assert totals.get("unfinished", 0) + totals.get("lost_in_flight", 0) == 1


def test_late_sessions_each_get_their_own_work(lab, machine):
    program = machine.dormant(lab, "gpu.start(); step('before')")
    for name in ["first", "second"]:
        session = lab.session()
        program.do(f"step('{name}')")
        trace = session.stop().load()
        assert names(trace, "1") == names(trace) == [name]
        program.do("step('between')")
    assert program.finish().stderr == (nvidia.AFTER_A_SESSION if machine.vendor is nvidia else "")


def test_a_second_tool_works_while_we_are_dormant(lab, machine):
    program = machine.dormant(lab, "gpu.load_profiler(); gpu.start()")
    assert [program.do(PROFILE) for _ in range(2)] == ["1", "1"]
    assert program.finish().stderr == ""


def test_a_second_tool_gets_its_work_while_we_record(lab, machine):
    """It may get ours too, since CUPTI has one buffer for all. There, only silence tells us."""
    body = """
        gpu.load_profiler(); gpu.start(); step('ours'); time.sleep(0.3)
        gpu.start_profiler()
        for _ in range(12): step('theirs'); time.sleep(0.1)
        print(gpu.stop_profiler())"""
    trace = lab.record(machine.source(body), env=machine.env)
    assert int(trace.stdout) >= 12 and "ours" in names(trace)
    assert names(trace).count("theirs") == 12 or "another tool" in trace.notices()


def test_without_the_tracing_library_the_program_runs_and_record_has_the_remedy(lab, machine):
    env = machine.vendor.without_tracing_library(machine.env)
    program = lab.program(machine.source("gpu.start(); step('k'); print('done'); sys.exit(7)"))
    result = lab.run(GPUFETTO, "run", "--", *program, env=env, status=7)
    assert (result.stdout, result.stderr) == ("done\n", "")
    result = lab.run(*lab.record_command(program), env=env, status=7)
    assert result.stdout == "done\n" and result.stderr.count(machine.vendor.REMEDY) == 1


def test_doctor_tells_whether_the_tracing_library_is_there(lab, machine):
    def verdict(env):
        lines = map(str.split, lab.gpufetto("doctor", env=env).stdout.splitlines())
        return [words[0] for words in lines if words[1:2] == [machine.vendor.TRACING_LIBRARY]]

    assert verdict(machine.env) == ["ok"]
    assert verdict(machine.vendor.without_tracing_library(machine.env)) == ["missing"]
