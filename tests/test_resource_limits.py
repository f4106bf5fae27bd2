"""Jobs that are near a limit on their memory or on their processes."""

import pathlib

import pytest
from harness.late import LateRecording

LIMITS = """
    import resource
    def leave_free(limit, line, mebibytes):
        used = int(open("/proc/self/status").read().split(line)[1].split()[0]) << 10
        resource.setrlimit(limit, (used + (mebibytes << 20), resource.RLIM_INFINITY))
    def take(mebibytes):
        return b"x" * (mebibytes << 20)
    init()"""
REFUSED = "recording could get it killed"


@pytest.mark.parametrize(("limit", "line"), [("RLIMIT_AS", "VmSize:"), ("RLIMIT_DATA", "VmData:")])
def test_a_session_is_refused_where_our_allocations_would_abort_the_job(lab, limit, line):
    program = lab.dormant(LIMITS)
    program.do(f"leave_free(resource.{limit}, '{line}', 12)")
    record = LateRecording(lab, program, "--duration", "1s")
    program.do("storm(200_000)")
    said = record.wait(status=1)
    assert REFUSED in said and "nothing lost" not in said and not lab.output.exists()
    assert "gave no stacks: it has only" in said
    assert program.do("state().subscribed") == "0"
    program.finish()


def test_a_recording_ends_whole_when_the_job_grows_towards_its_limit(lab):
    program = lab.dormant(LIMITS)
    program.do("leave_free(resource.RLIMIT_DATA, 'VmData:', 400)")
    record = LateRecording(lab, program)
    program.do("launch(), sync(), (kept := take(280)) and None")
    program.do("wait_for(lambda: not state().subscribed), storm(200_000)")
    program.finish()
    said = record.wait()
    assert "the recording ends here" in said and "GPU work may be missing" in said
    assert lab.load().count() == 1


def test_the_margin_can_be_lowered(lab):
    program = lab.dormant(LIMITS)
    program.do("leave_free(resource.RLIMIT_DATA, 'VmData:', 200)")
    record = LateRecording(lab, program, "--set", "min_free_memory=100M")
    program.do("launch(), sync()")
    program.finish()
    assert "nothing lost" in record.wait() and lab.load().count() == 1


# The files are named and laid out as in the kernel's Documentation/admin-guide.
CGROUP_FILES = {
    "0::": ("", "memory.max", "memory.current", "inactive_file"),
    "memory:": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


@pytest.mark.parametrize(("page_cache", "is_refused"), [(0, True), (500 << 20, False)])
def test_a_cgroup_s_limit_counts_and_its_page_cache_does_not(lab, page_cache, is_refused):
    lab.need_namespaces()
    memberships = pathlib.Path("/proc/self/cgroup").read_text()
    versions = [files for sign, files in CGROUP_FILES.items() if sign in memberships]
    if not versions:
        pytest.skip("this process is in no memory cgroup")
    for root, limit, usage, cache in versions:
        folder = lab.folder / "cgroup" / root
        folder.mkdir(parents=True, exist_ok=True)
        (folder / limit).write_text(f"{1000 << 20}\n")
        (folder / usage).write_text(f"{950 << 20}\n")
        (folder / "memory.stat").write_text(f"anon 1\n{cache} {page_cache}\n")
    mount = 'mount --bind cgroup /sys/fs/cgroup && exec "$@"'
    program = lab.program("init(); launch(); sync(); print('ran')")
    command = lab.record_command(["unshare", "--mount", "sh", "-c", mount, "sh", *program])
    result = lab.run(*command, status=int(is_refused))
    assert result.stdout == "ran\n" and lab.output.exists() != is_refused
    assert ("50 MiB of memory left under its cgroup's limit" in result.stderr) == is_refused


# Root is exempt from `ulimit -u`, and others would count the rest of the machine's tests in it.
FEW_THREADS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
int pthread_create(void *thread, void *attributes, void *body, void *argument) {
  static int started;
  int (*real)(void *, void *, void *, void *) = dlsym(RTLD_NEXT, "pthread_create");
  const char *limited = getenv("LIMITED");
  if (!strncmp(program_invocation_short_name, limited, strlen(limited)) &&
      __atomic_fetch_add(&started, 1, __ATOMIC_SEQ_CST) >= atoi(getenv("THREADS")))
    return EAGAIN;
  return real(thread, attributes, body, argument);
}"""


@pytest.mark.parametrize("limited", ["gpufetto", "python"])
def test_running_out_of_threads_is_said_and_never_stops_a_program_that_has_started(lab, limited):
    (lab.folder / "few.c").write_text(FEW_THREADS)
    lab.run("cc", "-shared", "-fPIC", "few.c", "-o", "few.so")
    command = lab.record_command("init(); launch(); time.sleep(0.3); print('ran'); sys.exit(7)")
    outcomes = set()
    for threads in range(9):
        env = {"LD_PRELOAD": f"{lab.folder}/few.so", "LIMITED": limited, "THREADS": str(threads)}
        result = lab.run(*command, env=env, status=None)
        assert "panicked" not in result.stderr
        assert (result.stdout, result.returncode) in [("ran\n", 7), ("", 1)]
        is_whole = "1 kernel" in result.stderr and "nothing lost" in result.stderr
        assert is_whole or "Resource temporarily unavailable" in result.stderr
        outcomes.add(is_whole)
    assert outcomes == {True, False}
