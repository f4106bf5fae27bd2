"""The AMD backend, loaded by a stand-in for rocprofiler-sdk. Nothing here runs on AMD hardware."""

import collections
import gzip
import json
import shutil
import textwrap

import pytest
from harness import REAL_TRACES

START = "import hip; hip.sdk.sim_start()\n"


@pytest.fixture(params=[6, 7])
def sdk(request, builds):
    return {"SIM_SDK": str(builds.rocm(request.param))}


def record(lab, sdk, source, **options):
    return lab.record(START + textwrap.dedent(source), env=sdk, **options)


def test_dispatches_copies_waits_and_ranges(each, sdk):
    trace = record(
        each,
        sdk,
        """
        hip.load("_Z4gemmv", "reduce")
        print(c.c_char_p.in_dll(hip.sdk, "sim_client_name").value)
        hip.call("hipGetDevice")
        hip.roctx("push", "layer"); hip.roctx("start", "request", 5)
        hip.launch(0x1000, queue=3, threads=49152)
        hip.roctx("pop"); hip.roctx("stop", 5); hip.roctx("mark", "here")
        hip.call("hipEventRecord", 0xE, 0x1000)
        hip.call("hipStreamWaitEvent", 0x2000, 0xE)
        hip.launch(0x2000, kernel=2)
        hip.copy(0x2000)
        hip.call("hipStreamSynchronize", 0x2000)
        hip.call("hipSetDevice", 1)
        hip.launch(0, kernel=2, gpu=1)
        hip.call("hipDeviceSynchronize")""",
    )
    gemm, _, copy, other = trace.work()
    expected = {
        "kernel_name": "_Z4gemmv",
        "launch.grid_size.x": 192,
        "launch.workgroup_size.x": 256,
        "registers_per_thread": 24,
        "shared_mem_static": 512,
        "queue": 3,
        "arch": "gfx950",
        "device": 0,
    }
    assert trace.args(gemm).items() >= expected.items()
    assert (copy.direction, copy.bytes, copy.gpu) == ("DtoH", 4096, gemm.gpu)
    assert (trace.args(other)["device"], other.stream) == (1, 0)
    assert trace.arrows() == [
        ("Memcpy DtoH", "hipStreamSynchronize"),
        ("gemm()", "reduce"),
        ("hipLaunchKernel", "gemm()"),
        *[("hipLaunchKernel", "reduce")] * 2,
        ("hipMemcpyAsync", "Memcpy DtoH"),
        ("reduce", "hipDeviceSynchronize"),
    ]
    shadows = trace.tuples("SELECT name, ts FROM slice WHERE category = 'gpu_range' ORDER BY 1")
    assert shadows == [("layer", gemm.ts), ("request", gemm.ts)]
    assert len(trace.slices("here")) == 1 and "hipGetDevice" not in trace.calls()
    assert trace.stdout == "b'gpufetto'\n"


def test_eight_streams_on_four_queues_stay_apart(lab, sdk):
    trace = record(
        lab,
        sdk,
        """
        hip.load("k")
        for index in range(8):
            hip.launch(index << 32 | 0x1000, queue=index % 4)
            hip.copy(index << 32 | 0x1000)""",
    )
    streams = (
        "SELECT count() AS n, count(DISTINCT kind) AS kinds FROM gpufetto_work GROUP BY stream"
    )
    assert trace.tuples(streams) == [(2, 2)] * 8
    assert [trace.args(item)["queue"] for item in trace.work("kind = 'kernel'")] == [0, 1, 2, 3] * 2


def test_replays_number_their_nodes_alike(each, sdk):
    trace = record(
        each,
        sdk,
        """
        hip.load(*"abcd")
        for _ in range(2):
            nodes = [hip.work(n, queue=n) for n in range(1, 5)]
            hip.call("hipGraphLaunch", 0x6000, 0x1000, works=nodes)""",
    )
    nodes = [(item.name, trace.args(item)["graph_node_id"]) for item in trace.work()]
    assert nodes[:4] == nodes[4:] and len({node for _, node in nodes}) == 4
    assert trace.arrows() == sorted([("hipGraphLaunch", name) for name in "abcd"] * 2)
    assert "rocprofiler-sdk " in trace.notices()


def test_the_sdk_that_calls_is_used_and_children_are_traced(lab, sdk, builds):
    decoy = shutil.copy(sdk["SIM_SDK"], lab.folder / "librocprofiler-sdk.so.9")
    source = f"""
        import subprocess
        c.CDLL({str(decoy)!r}, c.RTLD_GLOBAL)
        import hip; hip.sdk.sim_start(); hip.load("k"); hip.launch(0)
        if len(sys.argv) == 1:
            subprocess.run([sys.executable, __file__, "child"], check=True)"""
    trace = lab.record(source, env=sdk)
    assert len({item.upid for item in trace.work()}) == 2
    assert sdk["SIM_SDK"] in trace.notices() and str(decoy) not in trace.notices()


def test_what_the_sdk_drops_is_counted(lab, sdk):
    source = """
        hip.load("k")
        hip.call("hipGraphLaunch", 1, 0x1000, works=[hip.work() for _ in range(60_000)])"""
    trace = record(lab, sdk, source, clean=False)
    totals = trace.totals()
    assert totals["lost_vendor"] > 0
    assert trace.count() + totals["lost_vendor"] + totals["lost_queue"] == 60_000


def test_tracing_starts_and_stops_with_sessions_and_earlier_names_are_known(lab, sdk):
    lab.start_traced()
    program = lab.dormant(START + "hip.load('early'); hip.launch(0)", env=sdk)
    assert program.do("hip.sdk.sim_contexts_on()") == "1"
    session = lab.session()
    program.do("hip.launch(0), hip.call('hipDeviceSynchronize')")
    assert [item.name for item in session.stop().load().work()] == ["early"]
    assert program.do("hip.sdk.sim_contexts_on()") == "1"


@pytest.mark.parametrize(
    "function",
    [
        "create_context",
        "create_buffer",
        "query_available_agents",
        "start_context",
        "configure_callback_tracing_service",
        "configure_buffer_tracing_service",
        "configure_external_correlation_id_request_service",
    ],
)
def test_a_failing_sdk_makes_the_backend_inert(lab, builds, function):
    env = {"SIM_SDK": str(builds.rocm(7)), "SIM_FAIL": function}
    result = lab.run(*lab.record_command(START + "hip.launch(0); sys.exit(7)"), env=env, status=7)
    assert result.stderr.count("HIP is not traced: rocprofiler-sdk gave status 1") == 1


def test_two_vendors_in_one_process(each, builds):
    source = "init(); hip.load('amd'); launch('nvidia'); hip.launch(0x700); time.sleep(0.01)"
    trace = record(each, {"SIM_SDK": str(builds.rocm(7))}, source)
    assert trace.arrows() == [("cudaLaunchKernel", "nvidia"), ("hipLaunchKernel", "amd")]
    assert len({item.gpu for item in trace.work()}) == 2


def test_real_dispatch_records_come_out_with_name_time_and_queue(lab, sdk):
    path = REAL_TRACES / "amd-mi350x-rocprofv3.json.gz"
    if not path.exists():
        pytest.skip(f"{path.name} is not here")
    trace = record(
        lab,
        sdk,
        f"""
        import gzip, json
        (data,) = json.load(gzip.open({str(path)!r}))["rocprofiler-sdk-tool"]
        for symbol in data["kernel_symbols"]:
            hip.sdk.sim_load_kernel(u64(symbol["kernel_id"]), symbol["kernel_name"].encode())
        records = data["buffer_records"]["kernel_dispatch"]
        # Ahead of the clock, so that no kernel comes before its launch.
        shift = now() + 20_000 * MS - min(record["start_timestamp"] for record in records)
        for record in records:
            info, stream = record["dispatch_info"], record["stream_id"]["handle"] << 8
            at = [record["start_timestamp"] + shift, record["end_timestamp"] + shift]
            hip.launch(stream, kernel=info["kernel_id"], queue=info["queue_id"]["handle"], at=at)
            wait_for(lambda: hip.sdk.sim_buffered() < 8000)
        print(shift)""",
    )
    (data,) = json.loads(gzip.decompress(path.read_bytes()))["rocprofiler-sdk-tool"]
    names = {
        symbol["kernel_id"]: symbol["kernel_name"].removesuffix(".kd")
        for symbol in data["kernel_symbols"]
    }
    expected = collections.Counter(
        (
            names[r["dispatch_info"]["kernel_id"]],
            r["start_timestamp"],
            r["end_timestamp"],
            r["dispatch_info"]["queue_id"]["handle"],
        )
        for r in data["buffer_records"]["kernel_dispatch"]
    )
    prefix, shift = "debug." * (lab.layout != "gpu"), int(trace.stdout)
    found = trace.tuples(f"""
        SELECT extract_arg(arg_set_id, '{prefix}kernel_name') AS name, w.ts - {shift} AS start,
               w.ts + w.dur - {shift} AS end, extract_arg(arg_set_id, '{prefix}queue') AS queue
        FROM gpufetto_work w JOIN slice USING (id) WHERE launch_id IS NOT NULL""")
    assert collections.Counter(found) == expected and len(found) == 43_915
    assert trace.value("SELECT count(DISTINCT stream) AS n FROM gpufetto_work") == 567
    assert trace.count("name GLOB '_Z*'") == 0
