"""NVTX's payloads and NCCL's calls: from the real library as far as it runs, else a stand-in."""

import os
import textwrap

import pytest
from harness import GPUFETTO, MS
from harness.build import SOURCES, compile_c
from harness.collectives import seen
from harness.downloads import fetched
from harness.report import assert_perfetto_agrees, report

START = "import nccl; init(); world = nccl.init_rank(0xABC, 1, 4)\n"
KEYS = "collective bytes communicator sequence"


@pytest.fixture(autouse=True)
def driver(builds, monkeypatch):
    """The plugin is offered only where the driver can be found."""
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{builds.cuda}/driver")
    return f"{builds.cuda}/driver"


def record(lab, source, *flags, **options):
    return lab.record(START + textwrap.dedent(source), *flags, **options)


def test_payloads_become_args(each):
    recorded = each.record("c.CDLL(str(BUILD / 'libpayloads.so')).show_all()")
    each.gpufetto("convert", each.output, "-o", "again.pftrace")
    for trace in [recorded, each.load(each.folder / "again.pftrace")]:
        (request,), (reply, mark) = trace.slices("request"), trace.slices("reply")
        fields = {
            "bias": -3,
            "tokens": 1 << 40,
            "rate": 0.5,
            "phase": "decode",
            "shape": "[4, -5, 6]",
        }
        fields |= {"loss mean": 1.25, "loss n": 9, "user": "ada", "model": "llama", "field 11": 42}
        assert trace.args(request) == fields | {"code": 200, "length": 70000} and request.dur > 0
        assert [trace.args(it)["code"] for it in (reply, mark)] == [200, 44] and reply.dur > 0
        assert trace.args(*trace.slices("cut short")) == {"bias": -3}
        assert trace.args(*trace.slices("unregistered")) == {}


@pytest.mark.parametrize("release", ["2.25", "2.32"])
def test_the_real_librarys_payloads(lab, release):
    """NCCL opens its range before it checks the communicator, so any memory will do for one."""
    library = fetched(f"nccl-{release}") / "nvidia/nccl/lib/libnccl.so.2"
    trace = lab.record(f"""
        import nccl; init()
        real, size = c.CDLL("{library}"), c.c_size_t
        world = (u64 * 1_000_000)(*[0x1234] * 1_000_000)
        def through_a_kernel(function, *arguments):
            with nccl.api("GroupStart"): pass
            assert function(*arguments, world, None) != 0
            with nccl.api("GroupEnd"): launch("ncclDevKernel")
        assert real.ncclCommInitRank(c.byref(c.c_void_p()), 0, (c.c_char * 128)(), 0) != 0
        through_a_kernel(real.ncclAllReduce, None, None, size(1000), 9, 2)
        through_a_kernel(real.ncclBroadcast, None, None, size(10), 7, 3)
        through_a_kernel(real.ncclAllGather, None, None, size(7), 4)
        through_a_kernel(real.ncclSend, None, size(5), 0, 2)
        sync()""")
    assert seen(trace, f"{KEYS} bytes_per_rank reduction root peer") == [
        ("all_reduce", 2000, "0x1234", 0, None, "max", None, None),
        ("broadcast", 40, "0x1234", 1, None, None, 3, None),
        ("all_gather", None, "0x1234", 2, 56, None, None, None),
        ("send", 5, "0x1234", 0, None, None, None, 2),
    ]
    on_host = "SELECT id, dur, depth FROM slice WHERE category = 'range' AND name = '{}'"
    (start,), (send,) = [trace.rows(on_host.format(it)) for it in ["ncclCommInitRank", "ncclSend"]]
    assert start.dur > 0 and send.depth == 0
    assert (
        sorted(trace.args(send).values()) == [2, 5, 0x1234] and trace.args(send)["Peer rank"] == 2
    )


@pytest.mark.parametrize("release", ["2.27", "2.30"])
def test_each_kernel_says_what_it_is(each, release):
    source = """
        world.call("AllReduce", 100, 4); launch("gemm")
        world.call("AllReduce", 0, 0); launch("gemm")
        world.split(0xDEF, 0, 2).call("AllGather", 50)
        world.call("Broadcast", 10, 3)
        for peer in [0, 2, 0]: world.call("Send", 5, peer)
        world.call("Recv", 6, 0)
        sync()"""
    trace = record(each, source, env={"SIM_NCCL": release})
    assert seen(trace, f"{KEYS} group_rank group_size peer root") == [
        ("all_reduce", 400, "0xabc", 0, 1, 4, None, None),
        ("all_gather", 400, "0xdef", 0, 0, 2, None, None),
        ("broadcast", 40, "0xabc", 2, 1, 4, None, 3),
        ("send", 20, "0xabc", 0, 1, 4, 0, None),
        ("send", 20, "0xabc", 0, 1, 4, 2, None),
        ("send", 20, "0xabc", 1, 1, 4, 0, None),
        ("recv", 24, "0xabc", 0, 1, 4, 0, None),
    ]
    details = seen(trace, "data_type algorithm protocol reduction")
    assert details[0] == ("float32", "ring", "ll128", "avg") and details[-1][:2] == (
        "float32",
        None,
    )
    assert trace.slices("ncclCommInitRankConfig")[0].dur > 0
    assert_perfetto_agrees(each, each.output)


def test_what_is_told_long_after_the_launch_still_reaches_its_kernel(lab):
    source = """
        def slowly(*event, tell=nccl.tell):
            flushes = state().flushes; wait_for(lambda: state().flushes > flushes + 2); tell(*event)
        nccl.tell = slowly; world.call("AllReduce", 1, 0); sync()"""
    assert seen(record(lab, source), "algorithm") == [("ring",)]


def test_a_group_has_one_kernel_for_each_communicator(lab):
    trace = record(
        lab,
        """
        lower = nccl.init_rank(0x111, 0, 2)
        with nccl.grouped():
            world.call("AllReduce", 1, 0); lower.call("ReduceScatter", 8, 0)
            world.call("AllReduce", 2, 0)
        with nccl.grouped():
            for peer in range(4): world.call("Send", peer, peer); world.call("Recv", 9, peer)
        with nccl.grouped(): world.call("Send", 3, 0); world.call("Recv", 7, 0)
        with nccl.grouped(): world.call("AllReduce", 1, 0); world.call("AllGather", 1)
        sync()""",
    )
    assert seen(trace, f"{KEYS} grouped_calls peer") == [
        ("reduce_scatter", 64, "0x111", 0, None, None),
        ("all_reduce", 12, "0xabc", 0, 2, None),
        ("all_to_allv", 24, "0xabc", 0, 8, None),
        ("send_recv", 28, "0xabc", 1, 2, 0),
        ("mixed", 20, "0xabc", 2, 2, None),
    ]


def test_a_graphs_collectives_are_numbered_by_capture_and_replay(lab):
    trace = record(
        lab,
        """
        world.call("AllReduce", 1, 0)
        begin_capture(20); launch("gemm", stream=20); world.call("AllReduce", 25, 0); end_capture()
        for node in [0, 1]: cupti().sim_graph_node(u64(node + 1), u64((1 << 20) + node))
        for _ in range(2): launch_graph([work("gemm", graph=1, node=1), work("k", graph=1, node=2)])
        world.call("AllReduce", 1, 0); sync()""",
    )
    assert seen(trace, "bytes sequence replay") == [
        (4, 0, None),
        (100, 1, 0),
        (100, 1, 1),
        (4, 2, None),
    ]


def test_a_communicator_that_does_not_block_launches_on_another_thread(lab):
    trace = record(lab, "nccl.init_rank(7, 0, 2, blocking=False).call('AllReduce', 3, 0); sync()")
    assert seen(trace, KEYS) == [("all_reduce", 12, "0x7", 0)]
    assert (
        trace.value("SELECT is_main_thread FROM gpufetto_work JOIN thread ON utid = launch_utid")
        == 0
    )


def test_a_late_session_has_the_numbers_of_the_whole_job(lab):
    job = lab.dormant(START + "ranks = nccl.init_all(0x5, 2); nccl.events_sent.clear()")
    job.do("[world.call('AllReduce', 1, 0) for _ in range(30)] and world.call('Send', 1, 2)")
    job.do(
        "[ranks[0].call('AllReduce', 1, 0) for _ in range(3)] and ranks[1].call('AllReduce', 1, 0)"
    )
    assert "2" not in job.do("set(nccl.events_sent)").strip("{}").split(", ")
    recorder = lab.spawn(GPUFETTO, "record", "-o", lab.output, "--pid", job.pid)
    job.do("wait_for(lambda: state().subscribed and state().flushes > 2)")
    job.do("world.call('AllReduce', 1, 0), world.call('Send', 1, 2)")
    job.do("[it.call('AllReduce', 1, 0) for it in ranks], sync()")
    job.finish(), recorder.communicate()
    assert seen(lab.load(), "group_rank sequence") == [(1, 30), (1, 1), (0, 3), (1, 1)]


def test_while_dormant_the_plugin_asks_for_no_events(lab):
    job = lab.dormant(START)
    assert (
        job.do("bool(nccl.plugin()), world.call('AllReduce', 1, 0), nccl.events_sent")
        == "(True, None, [])"
    )


@pytest.mark.parametrize("way", ["variable", "set later", "library path", "network plugin"])
def test_a_sites_own_plugin_is_never_displaced(lab, driver, way):
    name = {"network plugin": "libnccl-net.so"}.get(way, "libnccl-profiler.so")
    site = compile_c(SOURCES / "nccl_plugin.c", lab.folder / "site" / name)
    env = {"variable": {"NCCL_PROFILER_PLUGIN": str(site)}, "set later": {}}
    env = env.get(way, {"LD_LIBRARY_PATH": f"{driver}:{site.parent}"})
    later = f"os.environ.setdefault('NCCL_PROFILER_PLUGIN', '{site}')\n" * (way == "set later")
    source = f"""
        world.call("AllGather", 5); world.split(0xD, 0, 2).call("AllGather", 5); sync()
        print(bool(nccl.plugin()), c.c_int.in_dll(c.CDLL("{site}"), "communicators").value)"""
    trace = lab.record(later + START + textwrap.dedent(source), env=env)
    # Where it finds no other, the real NCCL goes on to its network plugin.
    assert trace.stdout == ("False 0\n" if way == "network plugin" else "True 2\n")
    assert seen(trace, "bytes bytes_per_rank group_rank sequence algorithm") == [
        (80, None, 1, 0, None),
        (None, 20, None, 0, None),
    ]


def test_the_programs_library_path_is_kept_whole(lab, driver):
    """An empty entry stands for the current folder."""
    path = {"LD_LIBRARY_PATH": f"{driver}:"}
    *first, ours = lab.gpufetto("run", "--", "printenv", *path, env=path).stdout.strip().split(":")
    assert first == [driver, ""] and os.listdir(ours) == ["libnccl-profiler.so"]


def test_a_setting_or_a_flag_names_more_kernels(each):
    source = "launch('moe::fast_dispatch', duration=MS); sync(); launch('gemm'); sync()"
    record(each, source)
    assert report(each, each.output)["communication"] == []
    flagged = report(each, each.output, "--communication", "x,moe*dispatch")["communication"]
    trace = record(each, source, "--set", "communication=x,moe*dispatch")
    ours, _ = assert_perfetto_agrees(each, each.output)
    assert ours["communication"] == flagged and flagged[0]["total_ns"] == MS
    assert seen(trace, "collective") == [("other",)]
    assert (
        "parts of kernels' names"
        in each.gpufetto("report", "-", "--communication", "a,", status=1).stderr
    )


@pytest.mark.parametrize("ending", ["exits", "is killed"])
def test_a_rank_that_never_reaches_a_collective(lab, ending):
    """A kernel that never ends has no record. Its launch is written without it."""
    program = lab.program(f"""
        import nccl; rank = int(os.environ["RANK"]); init(); world = nccl.init_rank(0xABC, rank, 2)
        for _ in range(3): world.call("AllReduce", 8, 0)
        sync(); flushes = state().flushes; wait_for(lambda: state().flushes > flushes + 2)
        if rank == 1: launch("astray"); sync(); sys.exit()
        world.call("AllReduce", 256, 0, duration=3600_000 * MS)
        time.sleep(0.3)
        if {ending == "is killed"}:
            flushes = state().flushes
            wait_for(lambda: state().flushes > flushes + 20); os.kill(os.getpid(), 9)""")
    both = 'RANK=1 "$@" & RANK=0 "$@"; wait'
    lab.run(*lab.record_command(["sh", "-c", both, "sh", *program]))
    result = report(lab, lab.output)
    (absence,), finding = result["absences"], result["findings"][0]
    assert (absence["sequence"], absence["bytes"], absence["rank"]) == (3, 1024, 0)
    assert (absence["duration_ns"] == 0) == (ending == "is killed")
    assert (
        finding["summary"]
        == "Rank 1 never reached all-reduce number 3, which 1 other rank entered."
    )
    assert "The last call of rank 1 is cudaDeviceSynchronize" in finding["evidence"]
