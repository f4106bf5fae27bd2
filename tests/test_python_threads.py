"""Reading other threads' Python stacks, the GIL and the collector's flag, on real interpreters.

GPUFETTO_TEST_SAMPLES sets how many samples the stress test takes of each version.
"""

import json
import os
import platform
import textwrap

import pytest
from harness import GPUFETTO, ROOT, exhaustive
from harness.downloads import conda_python, fetched
from harness.possible_stacks import PossibleStacks

pytestmark = pytest.mark.no_standins

PROGRAMS = ROOT / "tests/programs/observed"
VERSIONS = ["3.9", *exhaustive("3.10", "3.11"), "3.12", *exhaustive("3.13", "3.14"), "3.15"]
SAMPLES = int(os.environ.get("GPUFETTO_TEST_SAMPLES", 24_000))
PRELUDE = """
import ctypes, gc, os, struct, sys, threading, time
from observer import Observer
me = threading.get_native_id()
"""


def run(lab, version, *arguments, path=PROGRAMS):
    env = {"OBSERVER": str(GPUFETTO.parent / "examples/libobserver.so"), "PYTHONPATH": str(path)}
    return lab.run(conda_python(f"python-{version}"), "-B", *arguments, env=env).stdout


def run_source(lab, version, *sources):
    return run(lab, version, "-c", PRELUDE + "".join(map(textwrap.dedent, sources)))


@pytest.mark.timeout(300 + SAMPLES // 500)
@pytest.mark.parametrize("version", VERSIONS)
def test_a_running_program_gives_only_stacks_that_it_can_have(lab, version):
    run(lab, version, PROGRAMS / "stress.py", SAMPLES, path=fetched(f"greenlet-for-{version}"))
    possible = PossibleStacks(json.loads((lab.folder / "possible").read_text()))
    scenes = {path.stem: json.loads(path.read_text()) for path in lab.folder.glob("*.samples")}
    assert len(scenes) == 13
    read = torn = 0
    for name, scene in scenes.items():
        for is_main, frames, count in scene["stacks"]:
            # The daemon threads play what the main thread played for the oracle.
            plays_main = is_main or name in ["daemons", "shutdown"]
            assert possible.allows(plays_main, frames), (name, frames)
            read += count
        functions = {frame[1] for _, frames, _ in scene["stacks"] for frame in frames}
        assert name in functions or name in ["forked_child", "daemons", "shutdown"], name
        torn += scene["torn"]
        print(f"{name}: {scene['changes']} changes, {scene['median_ns']} ns for a look at all")
    print(f"Python {version}: {read} stacks were read, and {torn} were torn.")
    assert torn < read / 4
    assert any(is_main for is_main, _, _ in scenes["forked_child"]["stacks"])
    # The observer counts stacks by their addresses.
    stacks = [str(frames) for _, frames, _ in scenes["tiny_calls"]["stacks"]]
    assert len(stacks) == len(set(stacks))


def test_the_oracle_refuses_what_a_torn_read_would_give():
    def stack(*calls):
        return [["/scenes.py", function, line] for function, line in calls]

    traced = [[("main", 1), ("through", 5), ("a", 7)], [("main", 2), ("through", 5), ("b", 9)]]
    possible = PossibleStacks([(True, stack(*calls)) for calls in traced])
    assert possible.allows(True, stack(*traced[0])) and possible.allows(True, stack(("main", 2)))
    assert not possible.allows(False, stack(*traced[0]))
    assert not possible.allows(True, stack(("main", 1), ("through", 5), ("b", 9)))
    assert not possible.allows(True, stack(("main", 1), ("through", 5), ("a", 9)))
    assert not possible.allows(True, stack(("through", 5), ("a", 7)))


@pytest.mark.parametrize("version", VERSIONS)
def test_a_waiting_threads_stack_equals_pythons_own(lab, version):
    compared, deepest = map(int, run(lab, version, PROGRAMS / "compare.py").split())
    assert compared > 1200 and deepest > 950


@pytest.mark.parametrize("version", VERSIONS)
def test_the_gil_and_the_collector(lab, version):
    source = """
        observer, holding = Observer(), ctypes.PyDLL(None)
        # Nobody asks for the GIL, so a thread keeps it through the calls of `holding`.
        sys.setswitchinterval(1000)
        def holder():
            holding.write(observer.requests, b'{"thread": 1}\\n', 14)
            readable = struct.pack("ihh", observer.answers.fileno(), 1, 0)
            holding.poll(ctypes.create_string_buffer(readable), 1, -1)
            return observer.answer()["gil_holder"]
        assert holder() == me
        seen = []
        other = threading.Thread(target=lambda: seen.append(holder()))
        other.start(); other.join()
        assert seen == [other.native_id]
        while observer.ask(thread=me)["gil_holder"] is not None: pass

        gc.disable()
        class Cycle:
            def __del__(self): seen.append(observer.ask(thread=me)["is_collecting"])
        cycle = Cycle(); cycle.me = cycle; del cycle
        gc.collect()
        assert seen[-1] is True and observer.ask(thread=me)["is_collecting"] is False

        def futex_of(thread):
            file = os.open(f"/proc/self/task/{thread.native_id}/syscall", os.O_RDONLY)
            text = ctypes.create_string_buffer(200)
            while text.value.split()[:1] not in ([b"202"], [b"98"]):
                holding.usleep(1000); holding.pread(file, text, 199, ctypes.c_long(0))
            return int(text.value.split()[1], 16)
        def waits_for_gil(thread):
            return observer.ask(thread=me, futex=futex_of(thread))["is_gil_futex"]
        def nap():
            while True: time.sleep(0.0001)
        lock = threading.Lock(); lock.acquire()
        blocked, napping = (threading.Thread(target=f, daemon=True) for f in (lock.acquire, nap))
        blocked.start()
        while waits_for_gil(blocked): pass
        napping.start()
        assert waits_for_gil(napping)
        print("done")"""
    assert run_source(lab, version, source) == "done\n"


@pytest.mark.parametrize("version", ["3.9", "3.15"])
def test_deep_stacks_are_cut_and_threads_without_frames_have_none(lab, version):
    source = """
        sys.setrecursionlimit(9000); observer = Observer()
        deep = lambda depth: deep(depth - 1) if depth else observer.ask(thread=me)["stack"]
        stack = deep(5000)
        print(len(stack), stack[0][1], stack[1][1])
        foreign, = set(map(int, os.listdir("/proc/self/task"))) - {me}
        print(observer.ask(thread=foreign)["stack"])"""
    assert run_source(lab, version, source) == "2048 (outer frames) <lambda>\nNone\n"


@pytest.mark.parametrize(
    ("version", "change", "part"),
    [
        ("3.9", "word(runtime + gil_in_runtime + gil_interval).value = runtime << 20", "GIL"),
        # The collector still works if it puts new objects into its second generation.
        ("3.12", "word(main + youngest_generation).value += 24", "garbage collector"),
        ("3.12", "word(word(main + first_thread).value + pthread).value = main", "threads"),
        ("3.15", "word(runtime).value = 0", "debug offsets"),
        ("3.15", "word(runtime + debug_position).value += 8", "frames"),
        ("3.15", "word(runtime + debug_first_thread).value = 1 << 62", "threads"),
    ],
)
def test_a_layout_that_fails_its_check_is_refused(lab, version, change, part):
    offsets = (ROOT / f"tests/offsets/python-{version}.txt").read_text().replace(" ", " = ")
    source = f"""
        gc.disable(); observer = Observer(); word = ctypes.c_size_t.from_address
        runtime = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
        ctypes.pythonapi.PyInterpreterState_Main.restype = ctypes.c_size_t
        main = ctypes.pythonapi.PyInterpreterState_Main()
        {change}
        print(observer.ask(thread=me)["error"], flush=True); os._exit(0)"""
    said = run_source(lab, version, offsets, source)
    assert said == f"this build of Python has an unknown layout for its {part}\n"


SECCOMP = """
    KILL, EPERM, ALLOW = 0x80000000, 0x50001, 0x7FFF0000
    WRITEV, PROCESS_VM_READV, PROCESS_VM_WRITEV, SECCOMP = 20, 310, 311, 317
    def forbid(verdict, *calls):
        # This loads the call's number, and skips each verdict unless the number is equal.
        steps = [(0x20, 0, 0, 0)]
        for call in calls: steps += [(0x15, 0, 1, call), (0x06, 0, 0, verdict)]
        steps.append((0x06, 0, 0, ALLOW))
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        libc, no_new_privileges, set_filter, all_threads = ctypes.CDLL(None), 38, 1, 1
        assert libc.prctl(no_new_privileges, *map(ctypes.c_long, [1, 0, 0, 0])) == 0
        program = struct.pack("HP", len(steps), ctypes.addressof(code))
        assert libc.syscall(SECCOMP, set_filter, all_threads, program) == 0
    observer = Observer()
    def outermost(): return observer.ask(thread=me)["stack"][0][1]
"""
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the filter is for x86-64")


@on_x86
def test_a_filter_that_kills_for_process_vm_calls_is_never_tripped(lab):
    source = """
        print(outermost())
        descriptors = lambda: {n for n in range(100) if os.path.exists(f"/proc/self/fd/{n}")}
        before = descriptors()
        forbid(KILL, PROCESS_VM_READV, PROCESS_VM_WRITEV)
        print(outermost())
        # The program may put its own file under the numbers of our pipe.
        pipe, file = descriptors() - before, os.open("own", os.O_RDWR | os.O_CREAT)
        for number in pipe: os.dup2(file, number)
        print(outermost(), len(pipe), os.path.getsize("own"))"""
    assert run_source(lab, "3.12", SECCOMP, source) == "<module>\n<module>\n<module> 2 0\n"


@on_x86
def test_forbidden_reads_are_named(lab):
    source = """
        forbid(EPERM, PROCESS_VM_READV, PROCESS_VM_WRITEV, WRITEV)
        print(observer.ask(thread=me)["error"])"""
    said = "the job may not copy its own memory: Operation not permitted (os error 1)\n"
    assert run_source(lab, "3.12", SECCOMP, source) == said
