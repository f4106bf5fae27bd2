"""The files of JAX, rocprofv3's database, Kineto on other accelerators, and unitrace."""

import json

import pytest
from harness import DATA, LIBRARY, US
from harness.convert import (
    arrow,
    assert_jaxs_files_agree,
    convert,
    database,
    event,
    kineto,
    launch,
    launches,
)
from harness.report import report

pytestmark = pytest.mark.no_standins

FAULTS = DATA / "faults"


def test_both_of_jaxs_files_have_all_its_work_and_links(each):
    files = [DATA / "jax" / name for name in ["vm.trace.json.gz", "vm.xplane.pb"]]
    assert_jaxs_files_agree(each, *files, work_count=24)


@pytest.mark.parametrize("name", ["vm.xplane.pb", "vm.trace.json.gz"])
def test_jaxs_details_become_args(lab, name):
    trace = convert(lab, DATA / "jax" / name)
    upload, kernel = trace.work()[:2]
    assert (upload.direction, upload.bytes) == ("HtoD", 512 * 512 * 4)
    assert trace.args(kernel).keys() >= {"launch.grid_size.x", "registers_per_thread", "hlo_op"}
    assert (upload.ts > 1.7e18) == name.endswith(".pb")


def test_a_small_jax_file(each):
    trace = convert(each, FAULTS / "jax.trace.json")
    assert "1 kernel, 1 copy, 0 fills, 1 host call" in trace.stderr
    assert trace.arrows() == [("cuLaunchKernel", "loop_add_fusion")]


def test_rocpd(each):
    trace = convert(each, database(each, "rocpd.sql"))
    assert [(it.name, it.dur, it.gpu, it.stream, it.range_name) for it in trace.work()] == [
        ("gemm()", 30 * US, 0, 0, "step"),
        ("add", 5 * US, 1, 3, "step"),
        ("MEMORY_COPY_DEVICE_TO_HOST", 2 * US, 0, 0, "step"),
    ]
    assert trace.count("launch_id IS NOT NULL") == 3
    gemm, _, copy = trace.work()
    assert (trace.args(gemm)["launch.grid_size.x"], copy.direction, copy.bytes) == (4, "DtoH", 64)
    assert [len(trace.slices(name)) for name in ["load", "loaded", "ncclAllReduce"]] == [1, 1, 1]
    assert launches(trace)[0][:2] == ("MEMORY_COPY_DEVICE_TO_HOST", 100)
    assert report(each, each.output) == report(each, each.folder / "input.sqlite")


def test_rocpd_names_the_graph_nodes_from_schema_3_0_2(lab):
    """A `graph_exec_id` of 0 means no graph, and nodes count from 0 (AMD's fwd.h)."""
    columns = "".join(
        f"ALTER TABLE rocpd_{table}_run ADD graph_{column}_id INTEGER NOT NULL DEFAULT 0;"
        for table in ["kernel_dispatch", "memory_copy"]
        for column in ["exec", "node"]
    )
    nodes = """
        UPDATE rocpd_kernel_dispatch_run SET graph_exec_id = 7 WHERE id = 1;
        UPDATE rocpd_memory_copy_run SET graph_exec_id = 7, graph_node_id = 1;"""
    trace = convert(lab, database(lab, "rocpd.sql", columns + nodes))
    found = [(it.get("graph_id"), it.get("graph_node_id")) for it in map(trace.args, trace.work())]
    assert found == [(7, 7 << 32), (None, None), (7, 7 << 32 | 1)]


def test_a_merged_rocpd_has_a_set_of_tables_for_each_run(lab):
    other = (DATA / "rocpd.sql").read_text().replace("_run", "_other").replace("node-a", "node-b")
    trace = convert(lab, database(lab, "rocpd.sql", other.split("CREATE VIEW")[0]))
    totals = "count(DISTINCT upid) AS p, count(DISTINCT gpu) AS g, count(launch_id) AS n"
    assert trace.tuples(f"SELECT {totals} FROM gpufetto_work") == [(2, 4, 6)]


def without(key):
    return lambda events: [e | {"args": {}} if key in e.get("args", {}) else e for e in events]


def renamed(call, work):
    names = {"mtia_runtime": call, "mtia_ccp_events": work}
    return lambda events: [e | {"cat": names.get(e["cat"], e["cat"])} for e in events]


def no_arrows(events):
    return [e for e in events if e["ph"] == "X"]


ACCELERATORS = {
    "as it is": list,
    "by ids alone": no_arrows,
    "by arrows alone": without("correlation"),
    "PrivateUse1": renamed("privateuse1_runtime", "kernel"),
    "unknown categories": renamed("npu_api", "npu_task"),
    "unknown categories and no arrows": lambda events: no_arrows(renamed("a", "b")(events)),
    "no categories or ids": lambda events: without("correlation")(renamed("", "")(events)),
}


def test_work_is_what_a_launch_is_linked_to(each):
    events = json.loads((FAULTS / "mtia.json").read_text())["traceEvents"]
    for name, change in ACCELERATORS.items():
        trace = convert(each, kineto(change(events)))
        assert "1 kernel, 0 copies, 0 fills, 1 host call; nothing lost" in trace.stderr, name
        assert trace.arrows() == [("runFunction", "add_op")], name
        assert report(each, each.output)["launch_delay"][0]["max_ns"] > 0, name


def test_what_a_recorded_event_leads_to_is_no_work(lab):
    record = event("cuda_runtime", "cudaEventRecord", 100, 100, 10, correlation=1)
    mark = event("cuda_event", "Event Record", 0, 7, 20, stream=7, correlation=1)
    trace = convert(lab, kineto([record, mark, *launch("k", 2, 30)]))
    assert [it.name for it in trace.work()] == ["k"] and trace.slices("Event Record")


def test_a_files_own_arrows_stay_where_we_draw_none(each):
    send, take = event("cpu_op", "send", 100, 100, 10), event("cpu_op", "take", 200, 200, 20)
    hand = event("cpu_op", "hand", 100, 101, 30)
    call = event("cuda_runtime", "cudaLaunchKernel", 100, 100, 40, correlation=1)
    first = event("kernel", "first", 0, 7, 50, correlation=1)
    second = event("kernel", "second", 0, 8, 60)
    out = event("cpu_op", "out", 100, 100, 70) | {"bind_id": "0x1", "flow_out": True}
    into = event("cpu_op", "into", 100, 101, 80) | {"bind_id": "0x1", "flow_in": True}
    arrows = [
        *arrow("rpc", 1, send, take),
        *arrow("ac2g", 9, send, hand),
        *arrow("ac2g", 1, call, first),
        *arrow("depends", 1, first, second),
    ]
    trace = convert(each, kineto([send, hand, call, first, second, out, into, *arrows[2:]]))
    assert trace.arrows() == [
        ("cudaLaunchKernel", "first"),
        ("first", "second"),
        ("out", "into"),
        ("send", "hand"),
    ]
    assert trace.count() == 2
    # Another process is no device.
    trace = convert(each, kineto([send, take, *arrows[:2]]))
    assert trace.count() == 0 and "nothing in it was recognised as GPU work" in trace.stderr
    assert "nothing lost" not in trace.stderr


def test_a_small_unitrace_file(each):
    (kernel,) = convert(each, FAULTS / "unitrace.json").work()
    assert (kernel.name, kernel.dur, kernel.gpu) == ("gemm_kernel", 100 * US, 0)


def unitrace(rank):
    """As its chromelogger.h writes them: one call submits two commands."""
    host, gpu = 100 + rank, 2**32 - 1 - rank * 8192
    names = {host: f"RANK {rank} HOST<a>", gpu: f"RANK {rank} DEVICE<a>[Max 1550] 0:3a:0:0 #0"}
    call = event("cpu_op", "zeCommandQueueExecuteCommandLists", host, host, 1000 + rank)
    work = [
        event("gpu_op", "zeCommandListAppendMemoryCopy(M2D)[4096]", gpu, gpu, 1010, id="1"),
        event("gpu_op", f"gemm{rank}[SIMD16 {{4; 1; 1}}]", gpu, gpu - 1, 1020, id="2"),
        event("gpu_op", "zeCommandListAppendBarrier", gpu, gpu - 1, 1030, id="3"),
    ]
    return [
        *(dict(ph="M", name="process_name", pid=pid, args={"name": names[pid]}) for pid in names),
        call,
        *work,
        *(end for id in (1, 2) for end in arrow(f"Flow_H2D_{id}_{rank}", id, call, work[id - 1])),
        *(arrow(f"Flow_D2H_{id}_{rank}", id, work[id - 1], call)[0] for id in (1, 2)),
    ]


def test_unitraces_ranks_copies_and_arrows(each):
    trace = convert(each, json.dumps({"traceEvents": unitrace(0) + unitrace(1)}).encode())
    assert [it for it in launches(trace) if it[0].startswith("gemm")] == [
        ("gemm0[SIMD16 {4; 1; 1}]", 100, 1000),
        ("gemm1[SIMD16 {4; 1; 1}]", 101, 1001),
    ]
    assert [(it.kind, it.direction, it.bytes) for it in trace.work("gpu = 1")] == [
        ("copy", "HtoD", 4096),
        ("kernel", None, None),
        ("barrier", None, None),
    ]
    assert len(trace.arrows()) == 4 and len(trace.slices("zeCommandListAppendBarrier")) == 2
    assert len(trace.slices("gemm0[SIMD16 {4; 1; 1}]")) == 1
    assert [it["rank"] for it in report(each, each.output)["processes"]] == [0, 1]


def test_the_injected_library_has_no_readers():
    library = LIBRARY.read_bytes()
    assert b"cuptiActivityEnable" in library
    for mark in [
        b"SQLite format 3",
        b"CUPTI_ACTIVITY_KIND_GRAPH_TRACE",
        b"Unknown frame descriptor",
    ]:
        assert mark not in library
