"""`record --attach`, on programs that were started without gpufetto."""

import ctypes
import itertools
import pathlib
import platform
import signal
import struct

import pytest
from harness import GPUFETTO, ROOT, nvidia, wait_for
from harness.build import compile_c
from harness.lab import Puppet, finish
from harness.upstream import stacks

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="--attach is for x86-64")


@pytest.fixture
def start(lab, builds):
    driver = builds.cuda / "driver/libcuda.so.1"
    program = compile_c(ROOT / "tests/programs/attach_target.c", lab.folder / "target", driver)
    return lambda mode: Puppet(lab.spawn(program, mode, env=nvidia.environment(builds)))


def attach(lab, target, *flags):
    flags = ["--pid", target.pid, "--attach", *flags]
    return [GPUFETTO, "record", "-o", lab.output, *flags]


def record_until_it_ends(lab, target, *flags):
    """Attaches to `target`, ends it during the recording, and returns what `record` printed."""
    record, said = lab.spawn(*attach(lab, target, *flags)), ""
    while "recording 1 process" not in said:
        said += (line := record.stderr.readline())
        assert line, said
    assert_undisturbed(target)
    assert record.wait() == 0
    return said + record.stderr.read()


def assert_undisturbed(target):
    target.process.terminate()
    assert target.finish().stdout == "undisturbed\n"


def is_free(pid):
    """Returns whether no thread of the process is traced or stopped."""
    statuses = [it.read_text() for it in pathlib.Path(f"/proc/{pid}/task").glob("*/status")]
    return all("TracerPid:\t0\n" in it and "stop" not in it.split("\n")[2] for it in statuses)


@pytest.mark.parametrize("mode", ["sleep", "select", "epoll", "spin", "allocate", "load"])
def test_a_target_is_recorded_and_notices_nothing(lab, start, mode):
    places = []
    for _ in range(5):
        said = record_until_it_ends(lab, start(mode), "-v")
        places += [line for line in said.splitlines() if "was_waiting" in line]
    if mode in ["spin", "allocate", "load"]:
        assert all("was_waiting=false" in line for line in places) and len(places) == 5
    else:
        assert any("was_waiting=true" in line for line in places)
    trace = lab.load()
    assert trace.count(f"name = '{mode}' AND launch_id IS NOT NULL") >= 2
    assert "NVTX ranges are missing" in said and "NVTX ranges are missing" in trace.notices()


@pytest.mark.parametrize("mode", ["sleep", "spin"])
def test_a_target_runs_on_wherever_record_is_killed(lab, start, mode):
    killer = compile_c(ROOT / "tests/dies_midway.c", lab.folder / "dies_midway.so")
    for calls in itertools.count(1):
        target = start(mode)
        env = {"LD_PRELOAD": str(killer), "DIE_AFTER": str(calls)}
        command = attach(lab, target, "--duration", "100ms")
        if lab.run(*command, env=env, status=None).returncode != -signal.SIGKILL:
            break
        assert_undisturbed(target)
    # A whole attach makes nine calls: it writes the stub, seizes, interrupts, reads the registers,
    # writes the frame, sets the registers, detaches, and writes the library and the request.
    assert calls > 9 or mode == "spin" and calls > 5


def test_a_second_try_works_after_one_that_was_killed(lab, start):
    killer = compile_c(ROOT / "tests/dies_midway.c", lab.folder / "dies_midway.so")
    target = start("sleep")
    env = {"LD_PRELOAD": str(killer), "DIE_AFTER": "6"}
    lab.run(*attach(lab, target), env=env, status=-signal.SIGKILL)
    record_until_it_ends(lab, target)
    assert lab.load().count() >= 2


def test_a_target_with_no_safe_point_is_left_alone(lab, start):
    lab.shorten(safe_point="1s")
    target = start("deadlock")
    state = pathlib.Path(f"/proc/{target.pid}/syscall")
    wait_for(lambda: state.read_text().startswith("202 "), "the wait for the lock")
    assert "runs on unchanged" in lab.run(*attach(lab, target), status=1).stderr
    assert is_free(target.pid) and not lab.output.exists()


@pytest.mark.parametrize("mode", ["spin_in_handler", "sleep_in_handler"])
def test_a_thread_in_a_signal_handler_is_left_alone(lab, start, mode):
    """The handler could have interrupted `malloc`, whose lock starting a thread needs."""
    lab.shorten(safe_point="1s")
    target = start(mode)
    assert target.process.stdout.readline() == "in the handler\n"
    refusal = lab.run(*attach(lab, target, "--duration", "100ms"), status=1).stderr
    assert "runs on unchanged" in refusal
    assert_undisturbed(target)


def test_a_thread_whose_signal_handler_has_returned_is_used(lab, start):
    record_until_it_ends(lab, start("sleep_after_handler"))
    assert lab.load().count("name = 'sleep_after_handler'") >= 2


def test_a_python_job_gets_stacks_and_is_dormant_afterwards(lab):
    job = lab.dormant("init()\ndef train(): launch(); time.sleep(0.01)\nkeep(train)", under=[])
    plain = [GPUFETTO, "record", "-o", lab.output, "--pid", job.pid]
    assert "Add --attach" in lab.run(*plain, status=1).stderr
    lab.run(*attach(lab, job, "--duration", "1s", "--set", "stacks=off"))
    assert lab.load().count() and not stacks(lab.output)
    lab.run(*plain, "--duration", "1s")
    assert "train" in [frame.function for frame in stacks(lab.output)[0].frames]
    assert job.finish().stdout == ""


def test_two_at_once_load_one_copy(lab):
    job = lab.dormant("init(); keep(launch, lambda: time.sleep(0.01))", under=[])
    flags = ["--duration", "1s", "-o"]
    command = [GPUFETTO, "record", "--pid", job.pid, "--attach", *flags]
    for record in [lab.spawn(*command, name) for name in "ab"]:
        assert "nothing lost" in finish(record).stderr
    assert job.do("thread_names().count('gpufetto')") == "1"


def test_a_setting_names_cupti_for_a_job_that_has_none(lab, builds):
    job = lab.dormant("init(False); keep(launch, lambda: time.sleep(0.01))", under=[])
    setting = f"cupti_library={builds.cuda}/cuda-13/libcupti.so.13"
    lab.run(*attach(lab, job, "--duration", "1s", "--set", setting))
    assert lab.load().count()


def forbid_ptrace():
    """Installs a seccomp filter that refuses ptrace, as a container's does."""
    load_call, if_equal, give, ptrace, eperm, allow = 0x20, 0x15, 0x06, 101, 0x50001, 0x7FFF0000
    rules = [
        (load_call, 0, 0, 0),
        (if_equal, 0, 1, ptrace),
        (give, 0, 0, eperm),
        (give, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    prctl, no_new_privileges, seccomp = ctypes.CDLL(None).prctl, 38, 22
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(seccomp, 2, struct.pack("HP", len(rules), ctypes.addressof(code))) == 0


def test_a_refusal_names_the_fix(lab, start):
    target = start("sleep")
    refusal = lab.run(*attach(lab, target), status=1, preexec_fn=forbid_ptrace).stderr
    assert "--cap-add SYS_PTRACE" in refusal and "gpufetto run" in refusal
    assert_undisturbed(target)


def test_a_target_under_a_debugger_is_refused(lab):
    job = lab.dormant("init(); c.CDLL(None).ptrace(0, 0, 0, 0)", under=[])
    assert "is debugging it" in lab.run(*attach(lab, job), status=1).stderr
    assert job.do("1 + 1") == "2"


def test_a_stopped_target_stays_as_its_user_left_it(lab, start):
    target = start("sleep")
    target.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: not is_free(target.pid), "the stop")
    assert "it is stopped" in lab.run(*attach(lab, target), status=1).stderr
    assert not is_free(target.pid)
    target.process.send_signal(signal.SIGCONT)
    assert_undisturbed(target)


def test_a_process_without_a_gpu_is_not_touched(lab):
    job = lab.dormant("", under=[])
    assert "has started CUDA" in lab.run(*attach(lab, job), status=1).stderr
    assert job.do("len(thread_names())") == "1"
