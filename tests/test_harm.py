"""The program is never harmed, and nothing is lost without a count."""

import os
import re
import shutil
import signal
import socket
import threading

import pytest
from harness import GPUFETTO, MS, wait_for
from harness.lab import Puppet, finish
from harness.nvidia import HOLD_WORKER
from harness.trace import LOSSES

STEADY = """
    init()
    end = now() + 1500 * MS
    while now() < end:
        launch(); time.sleep(0.002)
    print(now())
"""
WORKED = "init(); launch(); time.sleep(0.5)"
LOST_IN_ALL = "Records lost in all"
MEMORY = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) >> 10"
# Our threads open some files for a moment, so this takes the fewest of several looks.
HANDLES = (
    "[min(time.sleep(0.02) or len(os.listdir(f'/proc/self/{it}')) for _ in range(10))"
    " for it in ['fd', 'task']]"
)


def last_kernel(trace):
    return trace.value("SELECT max(ts) AS last FROM gpufetto_work")


def lost(stderr):
    found = re.search(r"(\d+) records LOST", stderr)
    return int(found[1]) if found else 0


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("os.kill(os.getpid(), 9)", -9),
        ("os.kill(os.getpid(), 15)", -15),
        ("raise KeyboardInterrupt", -2),
        ("os.abort()", -6),
        ("c.string_at(0)", -11),
        ("os._exit(7)", 7),
        ("os.execlp('true', 'true')", 0),
    ],
)
def test_any_end_of_the_program_loses_under_a_second(lab, ending, status):
    trace = lab.record(f"{STEADY}    {ending}", status=status, tolerating=LOSSES)
    assert int(trace.stdout) - last_kernel(trace) < 1000 * MS
    assert trace.has_only_lost_in_transit()


def test_what_dies_with_the_program_on_its_way_to_record_is_counted(lab):
    program = lab.dormant(WORKED, under=lab.record_command([]))
    pid = int(program.do("os.getpid()"))
    program.process.send_signal(signal.SIGSTOP)
    program.do("storm(40_000, period=40_000), time.sleep(1)")
    os.kill(pid, signal.SIGKILL)
    program.process.send_signal(signal.SIGCONT)
    stderr = program.finish(status=-signal.SIGKILL).stderr
    trace = lab.load(tolerating=LOSSES)
    assert lost(stderr) > 0 and trace.has_only_lost_in_transit()
    assert trace.count() + len(trace.calls()) + lost(stderr) == 2 * 40_001


def test_the_trace_and_the_program_outlive_record(lab):
    trace = lab.record(
        f"{STEADY}    os.kill(os.getppid(), 9); storm(50_000, period=10_000); print('ran on')",
        status=-9,
    )
    killed, after = trace.stdout.splitlines()
    assert int(killed) - last_kernel(trace) < 1000 * MS and after == "ran on"


def test_children_forked_under_load_neither_hang_nor_write(lab):
    trace = lab.record("""
        import warnings; warnings.simplefilter("ignore")
        init(); nvtx().push(b"parent")
        load = threading.Thread(target=storm, args=[30_000, "parent", 30_000]); load.start()
        for number in range(100):
            if os.fork() == 0:
                nvtx().push(b"child"); nvtx().pop()
                os.write(1, b"%d" % sockets())
                c.CDLL(None).exit(0)
            assert (status := os.wait()[1]) == 0, status
        load.join(); sync()""")
    assert trace.stdout == "0" * 100
    assert trace.count("launch_id IS NOT NULL") == trace.count() == 30_000
    assert trace.slices("child") == []


def test_a_child_forked_while_a_thread_registers_strings_can_register_its_own(lab):
    program = lab.program("""
        import signal, warnings; warnings.simplefilter("ignore")
        nvtx().mark(b"first"); on_a_thread(nvtx().register_for_ever)
        registered = c.c_long.in_dll(nvtx(), "registered")
        for _ in range(50):
            before = registered.value; wait_for(lambda: registered.value > before)
            if os.fork() == 0:
                signal.alarm(20); nvtx().push_registered_in(b"domain", b"child", 0); os._exit(0)
            assert (status := os.wait()[1]) == 0, status
        os._exit(0)""")
    lab.gpufetto("run", "--", *program)


def test_a_child_forked_while_we_connect_does_not_inherit_the_socket(lab):
    with socket.socket(socket.AF_UNIX) as busy, socket.socket(socket.AF_UNIX) as first_in_line:
        busy.bind(lab.env["PERFETTO_PRODUCER_SOCK_NAME"])
        busy.listen(0)
        first_in_line.connect(busy.getsockname())
        program = lab.program("""
            init(); wait_for(lambda: sockets() == 2)  # One is for `record --pid`.
            if os.fork() == 0:
                os._exit(sockets())
            print(os.wait()[1])""")
        assert lab.gpufetto("run", "--", *program).stdout == "0\n"


def test_a_forked_child_that_starts_cuda_is_traced_as_itself(lab):
    trace = lab.record("""
        import warnings; warnings.simplefilter("ignore")
        nvtx().mark(b"the parent is recording")
        if child := os.fork():
            os.wait(); print(child)
        else:
            init(); launch(); sync()""")
    launcher = trace.value("""
        SELECT pid FROM gpufetto_work JOIN thread ON utid = launch_utid
        JOIN process p ON p.upid = thread.upid""")
    assert launcher == int(trace.stdout)
    assert len(trace.slices("the parent is recording")) == 1


def test_no_descriptor_of_ours_crosses_exec(lab):
    lab.start_traced()
    lab.session()
    trace = lab.record(f"{WORKED}; os.execlp('ls', 'ls', '/proc/self/fd')")
    assert trace.stdout.split() == ["0", "1", "2", "3"]


def test_a_program_that_closes_all_descriptors_gets_none_of_our_bytes(lab):
    lab.start_traced()
    lab.session()
    trace = lab.record(f"""
        import socket
        {WORKED}
        os.closerange(3, 1024)
        pairs = [socket.socketpair() for _ in range(4)]
        files = [open(f"own{{number}}", "wb") for number in range(8)]
        storm(5000, period=100_000); time.sleep(0.3)
        import select
        readable = select.select([end for pair in pairs for end in pair], [], [], 0)[0]
        print(readable, [os.fstat(file.fileno()).st_size for file in files])""")
    assert trace.stdout == f"[] {[0] * 8}\n"


def test_ten_million_kernels_take_flat_memory(lab):
    lab.output = "/dev/null"
    source = """
        init()
        def run(batches):
            for _ in range(batches):
                flushes = state().flushes
                for _ in range(10):
                    storm(2000); record(5, stream=7); wait(8, 5); launch(stream=8)
                # At the worker's pace, whatever the machine's speed.
                wait_for(lambda: state().flushes > flushes)"""
    program = lab.dormant(source, under=lab.record_command([], "--no-compress"))
    before, *peaks = (int(program.do(f"run({batches}) or {MEMORY}")) for batches in (0, 250, 250))
    # Five million kernels more would show a leak of four bytes each.
    assert peaks[1] - before < 64 and peaks[1] - peaks[0] < 16
    stderr = program.finish().stderr
    kernels, calls = map(int, re.search(r"(\d+) kernels.* (\d+) host calls", stderr).groups())
    in_sink = re.search(r"(\d+) sink", stderr)
    # Each wait's event record is a call, and what the sink refused was counted as seen too.
    assert (
        kernels + calls + lost(stderr) - int(in_sink[1] if in_sink else 0)
        == 2 * 10_005_000 + 10_000
    )


def test_a_worker_that_falls_behind_fills_its_buffers_and_takes_no_more(lab):
    lab.output = "/dev/null"
    source = """
    def run(launches):
        with worker_held():
            storm(launches)"""
    program = lab.dormant(HOLD_WORKER + source, under=lab.record_command([], "--no-compress"))
    before, *peaks = (int(program.do(f"run({n}) or {MEMORY}")) for n in (0, 400_000, 2_000_000))
    assert peaks[1] - before < 64 and peaks[1] - peaks[0] < 16
    stderr = program.finish().stderr
    assert "thread_buffers" in stderr and "queue" in stderr and "got no kernel" not in stderr


@pytest.mark.parametrize("long_kernels", [0, 1])
def test_a_worker_that_catches_up_links_all_the_work_that_was_waiting(lab, long_kernels):
    # As in PyTorch, the launches are only a part of what the threads write.
    source = f"""
    with worker_held():
        for _ in range({long_kernels}): launch("long", stream=8, duration=600_000 * MS)
        for _ in range(60):
            storm(1000)
            for _ in range(2000): call("cudaStreamSynchronize_v3020", parameters=(7 << 8, 0))"""
    trace = lab.record(HOLD_WORKER + source)
    assert "nothing lost" in trace.stderr
    assert trace.count("name = 'k' AND launch_id IS NOT NULL") == 60_000


def test_short_lived_threads_streams_and_names_stay_bounded(lab):
    source = """
        init()
        def one(number):
            nvtx().push(b"range %d" % number)
            launch(f"kernel {number} " + "x" * 2000, stream=number)
            nvtx().pop()
        def churn(first, count):
            for number in range(first, first + count):
                thread = threading.Thread(target=one, args=[number]); thread.start(); thread.join()
                time.sleep(0.0002)
            time.sleep(0.3)"""
    program = lab.dormant(source, under=lab.record_command([]))
    # The first kernel brings a socket for the counters, once the worker has come round to it.
    program.do("launch(), sync(), (first := state().flushes)")
    program.do("wait_for(lambda: state().flushes > first + 2)")
    # It also has the sampler open the main thread's files, of which this is the last.
    program.do("wait_for(lambda: any(path.endswith('/syscall') for path in open_files()))")
    before, handles = int(program.do(MEMORY)), program.do(HANDLES)
    program.do("churn(100, 12_000)")
    assert int(program.do(MEMORY)) - before < 64 and program.do(HANDLES) == handles
    assert "12001 kernels" in program.finish().stderr
    assert (
        lab.load().count("launch_id IS NOT NULL AND name GLOB 'kernel ' || stream || ' *'")
        == 12_000
    )


def test_max_size_stops_cleanly_and_detaches(lab):
    source = "init()\nwhile state().subscribed: storm(1000, period=20_000)"
    trace = lab.record(source, "--max-size", "1M", "--no-compress")
    assert 700_000 < lab.output.stat().st_size <= 1 << 20
    assert (
        trace.count() > 1000
        and "--max-size was reached" in trace.stderr
        and "nothing lost" in trace.stderr
    )


def test_a_full_disk_loses_records_and_says_exactly_how_many(lab):
    command = lab.record_command(
        "init(); storm(20_000, period=20_000); time.sleep(0.1); sys.exit(7)", "--no-compress"
    )
    lab.gpufetto("env")  # Unpacks the library, which is larger than the limit.
    # A limit on file size fails a write part-way, as a full disk does, and needs no mount.
    stderr = lab.run("prlimit", "--fsize=500000", *command, status=7).stderr
    trace = lab.load(tolerating=LOSSES)
    assert trace.count() + len(trace.calls()) + lost(stderr) == 40_000
    assert trace.totals(LOST_IN_ALL) == {"lost_file": lost(stderr)} and "ends early" in stderr
    assert trace.problems() == {"traced_buf_trace_writer_packet_loss": lost(stderr)}


@pytest.mark.parametrize("flags", [[], ["--no-compress"]])
def test_a_stalled_file_does_not_hold_the_program_and_every_loss_is_counted(lab, flags):
    os.mkfifo(lab.output)
    source = (
        "init(); storm(200_000, period=5000); time.sleep(0.1); print('ready'); print(os.getpid())"
    )
    process = lab.spawn(*lab.record_command(source, *flags))
    with lab.output.open("rb") as pipe:
        pid = Puppet(process).process.stdout.readline().strip()
        wait_for(lambda: not os.path.exists(f"/proc/{pid}"), "the program to exit")
        (lab.folder / "copy").write_bytes(pipe.read())
    stderr = finish(process).stderr
    trace = lab.load(lab.folder / "copy", tolerating=LOSSES)
    assert lost(stderr) > 0 and trace.count() + len(trace.calls()) + lost(stderr) == 400_000
    assert sum(trace.totals(LOST_IN_ALL).values()) == lost(stderr)


def test_a_closed_pipe_is_no_signal_for_the_program(lab):
    os.mkfifo(lab.output)
    threading.Thread(target=lambda: lab.output.open("rb").read(10)).start()
    source = """
        import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        init(); time.sleep(0.3); storm(5000, period=50_000); time.sleep(0.1); sys.exit(7)"""
    stderr = lab.run(*lab.record_command(source), status=7).stderr
    assert "Broken pipe" in stderr and lost(stderr) == 10_000


def test_our_threads_take_no_signals_and_install_no_handlers(lab):
    trace = lab.record("""
        def field(task, name):
            return int(open(f"/proc/self/task/{task}/status").read().split(name)[1].split()[0], 16)
        before = field(os.getpid(), "SigCgt:")
        init(); launch(); sync()
        ours = [task for task in os.listdir("/proc/self/task") if int(task) != os.getpid()]
        # The C library takes two real-time signals for itself when a first thread starts.
        newly_caught = (field(os.getpid(), "SigCgt:") ^ before) % 2**31
        print(newly_caught, {field(task, "SigBlk:") >> 14 & 1 for task in ours})""")
    assert trace.stdout == "0 {1}\n"


def test_a_fault_on_our_thread_reaches_the_programs_crash_handler(lab):
    source = """
        import faulthandler, signal
        faulthandler.enable(); init(); launch(); sync()
        ours = next(task for task in os.listdir("/proc/self/task") if int(task) != os.getpid())
        c.CDLL(None).tgkill(os.getpid(), int(ours), signal.SIGSEGV); time.sleep(20)"""
    result = lab.run(*lab.record_command(source), status=-signal.SIGSEGV)
    assert "Fatal Python error: Segmentation fault" in result.stderr


CUPTI_FUNCTIONS = """GetVersion GetResultString GetTimestamp GetCallbackName GetStreamIdEx
    GetGraphNodeId GetThreadIdType SetThreadIdType Subscribe Unsubscribe EnableCallback GetContextId
    Finalize ActivityEnable ActivityDisable ActivityFlushAll ActivityGetNextRecord
    ActivityRegisterCallbacks ActivityRegisterTimestampCallback"""


@pytest.mark.parametrize("function", CUPTI_FUNCTIONS.split())
def test_each_cupti_call_may_fail(lab, function):
    source = """
        import gpufetto
        init()
        for mode in ["default", "records"]:
            settings = f"host_calls={mode} finalize=on"
            with gpufetto.record(f"{mode}.pftrace", settings):
                launch(); record(5, stream=7); cupti().sim_graph_node(u64(1), u64(0)); sync()
        sys.exit(7)"""
    result = lab.gpufetto(
        "run", "--", *lab.program(source), env={"SIM_FAIL": f"cupti{function}"}, status=7
    )
    assert result.stdout == "" and "panicked" not in result.stderr
    for mode in ["default", "records"]:
        trace = lab.load(lab.folder / f"{mode}.pftrace", tolerating=LOSSES)
        totals = trace.totals()
        is_owned_up_to = (
            "is not traced" in trace.notices()
            or totals["lost_malformed"]
            or totals["vendor_loss_unknown"]
        )
        assert trace.count() == 1 or is_owned_up_to


def test_truncated_and_unknown_records_are_skipped_and_counted(lab):
    source = """
        init(); launch("before")
        raw(bytes([61]).ljust(16, b"\\0"), 16); launch("after"); sync()
        cupti().cuptiActivityFlushAll(0)
        raw(bytes([KERNEL]).ljust(40, b"\\0"), 40)"""
    trace = lab.record(source, tolerating=LOSSES)
    assert ([item.name for item in trace.work()], trace.totals()["lost_malformed"]) == (
        ["before", "after"],
        2,
    )


def test_a_step_of_the_wall_clock_moves_nothing(lab):
    shim = lab.folder / "step.c"
    shim.write_text("""
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <time.h>
        long step;
        int clock_gettime(clockid_t id, struct timespec *time) {
          int (*real)(clockid_t, struct timespec *) = dlsym(RTLD_NEXT, "clock_gettime");
          int result = real(id, time);
          return time->tv_sec += id == CLOCK_REALTIME ? step : 0, result;
        }""")
    lab.run("cc", "-shared", "-fPIC", shim, "-o", "step.so")
    source = """
        init(); launch(); sync()
        c.c_long.in_dll(c.CDLL(None), "step").value = 3600
        launch(); sync()"""
    command = lab.record_command(["env", f"LD_PRELOAD={lab.folder}/step.so", *lab.program(source)])
    # A time namespace puts a day of suspend between BOOTTIME and MONOTONIC.
    suspended = ["unshare", "--time", "--fork", "--boottime", "86400"]
    if lab.run(*suspended, "true", status=None).returncode != 0:
        pytest.skip("time namespaces are not permitted here")
    lab.run(*suspended, *command)
    assert lab.load().count(f"ts - launch_ts BETWEEN 0 AND {1000 * MS}") == 2


@pytest.mark.parametrize("place", ["the current folder", "a folder that others can write to"])
def test_no_library_is_loaded_from_an_unsafe_place(lab, builds, place):
    folder = lab.folder if place == "the current folder" else lab.folder / "shared"
    folder.mkdir(exist_ok=True)
    shutil.copy(builds.cuda / "cuda-13/libcupti.so.13", folder)
    if folder != lab.folder:
        folder.chmod(0o1777)
    source = "init(load_cupti=False); print('libcupti' in open('/proc/self/maps').read())"
    path = ":." if folder == lab.folder else str(folder)
    result = lab.run(*lab.record_command(source), env={"LD_LIBRARY_PATH": path})
    assert result.stdout == "False\n" and "CUDA is not traced" in result.stderr
    assert ("others can write to" in result.stderr) == (folder != lab.folder)


@pytest.mark.parametrize(
    ("version", "graph", "does_end"),
    [
        ("130001", "instantiate()", True),
        ("130001", "None", False),
        ("130500", "instantiate()", False),
    ],
)
def test_a_recording_ends_when_cupti_has_leaked_its_limit(lab, version, graph, does_end):
    lab.output = "/dev/null"
    source = f"""
        init(); {graph}
        for _ in range(40):
            flushes = state().flushes; storm(10_000)
            wait_for(lambda: state().flushes > flushes or not state().kinds)
        print(state().kinds == 0)"""
    command = lab.record_command(source, "--set", "max_leak=4M", "--no-compress")
    result = lab.run(*command, env={"SIM_VERSION": version})
    assert result.stdout == f"{does_end}\n"
    assert ("may have leaked 4 MiB" in result.stderr) == does_end
    kernels = int(re.search(r"(\d+) kernels", result.stderr)[1])
    assert kernels >= (4 << 20) // 32 and (kernels < 400_000) == does_end


def test_the_leak_s_limit_holds_over_all_sessions_and_for_graphs_made_between_them(lab):
    lab.start_traced()
    program = lab.dormant("init()", under=[GPUFETTO, "run", "--set", "max_leak=1M", "--"])
    lab.session().stop()
    program.do("wait_for(lambda: not state().kinds), instantiate()")
    session = lab.session()
    program.do("launch_graph([work(graph=1, node=1)]), time.sleep(0.3)")
    program.do("wait_for(lambda: storm(2000) or not state().kinds)")
    session.stop()
    refused = lab.session().stop().load()
    assert "may have leaked 1 MiB" in refused.notices() and refused.totals()["refusals"] == 1
