"""The files of JAX, rocprofv3's database, Kineto on other accelerators, and unitrace."""

import collections
import gzip
import json
from decimal import Decimal

import pytest
from harness import LIBRARY, US, shared
from harness.convert import arrow, convert, database, event, kineto, launch, launches
from harness.report import DATA, assert_perfetto_agrees, named, report

FAULTS = DATA / "faults"


def events_in(path):
    return json.loads(gzip.decompress(path.read_bytes()), parse_float=Decimal)["traceEvents"]


def relative_work(trace):
    return trace.tuples("""
        SELECT name, kind, ts - min(ts) OVER () AS at, dur, gpu, stream, range_name, bytes,
            ts - launch_ts AS delay
        FROM gpufetto_work ORDER BY ts, gpu""")


@pytest.mark.parametrize("stem", ["traces/jax-mi300", "jax/vm"])
def test_both_of_jaxs_files_have_all_its_work_and_links(each, stem):
    find = shared if stem.startswith("traces") else DATA.joinpath
    exported, plane = find(f"{stem}.trace.json.gz"), find(f"{stem}.xplane.pb")
    linked = [e for e in events_in(exported) if "correlation_id" in e.get("args", {})]
    calls = {e["args"]["correlation_id"]: e["ts"] for e in linked if e["pid"] == 701}
    expected = collections.Counter(
        (
            e["name"],
            round(e["dur"] * US),
            e["pid"] - 1,
            round((e["ts"] - calls[id]) * US)
            if (id := e["args"]["correlation_id"]) in calls
            else None,
        )
        for e in linked
        if e["pid"] != 701
    )
    work = relative_work(convert(each, exported))
    assert collections.Counter((it[0], it[3], it[4], it[8]) for it in work) == expected
    assert len(work) == (235 if "mi300" in stem else 24)
    assert relative_work(convert(each, plane)) == work
    assert assert_perfetto_agrees(each, each.output)[0] == report(each, plane, "--top", "100000")


@pytest.mark.parametrize("name", ["vm.xplane.pb", "vm.trace.json.gz"])
def test_jaxs_steps_scopes_and_details(lab, name):
    result = report(lab, DATA / "jax" / name)
    (steps,) = result["steps"]
    assert (steps["range"], len(steps["durations_ns"])) == ("train", 4)
    assert named(result["operators"], "jit(f)/layer1/dot_general")["count"] == 8
    assert result["syncs"] == [] and result["warnings"] == []
    trace = convert(lab, DATA / "jax" / name)
    upload, kernel = trace.work()[:2]
    assert (upload.direction, upload.bytes) == ("HtoD", 512 * 512 * 4)
    assert trace.args(kernel).keys() >= {"launch.grid_size.x", "registers_per_thread", "hlo_op"}
    assert (upload.ts > 1.7e18) == name.endswith(".pb")


def test_a_small_jax_file(each):
    trace = convert(each, FAULTS / "jax.trace.json")
    assert "1 kernel, 1 copy, 0 fills, 1 host call" in trace.stderr
    assert trace.arrows() == [("cuLaunchKernel", "loop_add_fusion")]


def test_tensorflows_operations_and_python_calls(lab):
    data = json.loads((FAULTS / "jax.trace.json").read_text())
    data["traceEvents"][5]["args"] = {"correlation_id": "1", "tf_op": "model/dense/MatMul:MatMul"}
    data["traceEvents"].append(event("", "$train.py:12 step", 701, 4242, 90, 30))
    data["traceEvents"][1]["args"]["name"] = "a row with another name"
    (source := lab.folder / "tf.json").write_text(json.dumps(data))
    result = report(lab, source)
    assert result["operators"][0]["name"] == "model/dense/MatMul"
    assert "train.py" in json.dumps(result["stacks"])


def test_an_xplane_that_is_cut_short_is_named(lab):
    head = (DATA / "jax/vm.xplane.pb").read_bytes()[:9000]
    assert "an .xplane.pb, but damaged or cut short" in convert(lab, head, status=1).stderr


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


def test_a_merged_rocpd_has_a_set_of_tables_for_each_run(lab):
    other = (DATA / "rocpd.sql").read_text().replace("_run", "_other").replace("node-a", "node-b")
    trace = convert(lab, database(lab, "rocpd.sql", other.split("CREATE VIEW")[0]))
    totals = "count(DISTINCT upid) AS p, count(DISTINCT gpu) AS g, count(launch_id) AS n"
    assert trace.tuples(f"SELECT {totals} FROM gpufetto_work") == [(2, 4, 6)]


def test_a_later_schema_of_rocpd_is_named(lab):
    later = "ALTER TABLE rocpd_kernel_dispatch_run RENAME COLUMN start TO start_id"
    stderr = convert(lab, database(lab, "rocpd.sql", later), status=1).stderr
    assert "has no column `start`" in stderr and "--output-format json" in stderr


def test_a_real_mtia_file(each):
    path = shared("traces/mtia-inference.json.gz")
    events = events_in(path)
    work = [e for e in events if e.get("cat") == "mtia_ccp_events"]
    trace = convert(each, path)
    found = trace.tuples("SELECT name, dur, stream, launch_id IS NOT NULL AS y FROM gpufetto_work")
    assert collections.Counter(found) == collections.Counter(
        (e["name"], e["dur"] * US, e["args"]["stream"], "correlation" in e["args"]) for e in work
    )
    assert (len(found), sum(it[3] for it in found)) == (1313, 991)
    # Also those between threads, and to the device's side of a synchronize.
    assert len(trace.arrows()) == sum(e["ph"] == "f" for e in events)
    assert trace.count("direction = 'HtoD' AND bytes > 0") > 300
    assert_perfetto_agrees(each, each.output)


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
