"""Other tools' real traces, which are in a folder `shared` beside the checkout."""

import collections
import gzip
import json
import sqlite3
from decimal import Decimal

import pytest
from harness import US, exhaustive, shared
from harness.convert import assert_jaxs_files_agree, convert, events_in
from harness.report import assert_perfetto_agrees, report
from harness.trace import FULLY_NAMED_SLICES

pytestmark = pytest.mark.no_standins
# These files are large, so only `--all` loads them in the other layout too.
both_layouts = pytest.mark.parametrize(
    "each", ["default", *exhaustive("track-event:v52", "track-event:current")], indirect=True
)

KINETO_FILES = [
    "nvidia-h100-bert",
    "nvidia-a100-event-sync",
    "amd-mi300x-hipgraph",
    *exhaustive("nvidia-h100-train", "amd-mi250-minitoy"),
    *exhaustive("nvidia-multirank-rank0", "nvidia-multirank-rank1"),
]
WORK = {"kernel", "gpu_memcpy", "gpu_memset"}


def real(name):
    path = shared(f"traces/{name}.json.gz")
    return path, json.loads(gzip.decompress(path.read_bytes()), parse_float=Decimal)


@pytest.mark.parametrize("name", KINETO_FILES)
@both_layouts
def test_a_real_kineto_file_keeps_every_event_to_the_nanosecond(each, name):
    path, data = real(name)
    trace = convert(each, path)
    events, base = (
        [e for e in data["traceEvents"] if e["ph"] in "Xi"],
        data.get("baseTimeNanoseconds", 0),
    )

    def timed(event):
        return event["name"], base + int(event["ts"] * 1000), int(event.get("dur", 0) * 1000)

    work = [event for event in events if event.get("cat") in WORK]
    expected = collections.Counter((*timed(event), event["args"]["stream"]) for event in work)
    assert (
        collections.Counter(trace.tuples("SELECT name, ts, dur, stream FROM gpufetto_work"))
        == expected
    )
    ours = "'Trace metadata', 'Recording ended', 'resumed'"
    everything = trace.tuples(
        f"SELECT name, ts, dur FROM {FULLY_NAMED_SLICES} WHERE name NOT IN ({ours})"
    )
    assert collections.Counter(everything) == collections.Counter(map(timed, events))

    calls = {
        e["args"]["correlation"] for e in events if e.get("cat") in ("cuda_runtime", "cuda_driver")
    }
    numbered = "slice JOIN args USING (arg_set_id) WHERE key GLOB '*correlation'"
    number = dict(trace.tuples(f"SELECT slice.id, int_value FROM {numbered}"))
    arrows = trace.tuples("SELECT slice_out, slice_in FROM flow")
    ends = {end for a, b in arrows if a in number and number[a] == number.get(b) for end in (a, b)}
    linked = len(ends.intersection(trace.column("SELECT id FROM gpufetto_work")))
    assert linked == sum(event["args"]["correlation"] in calls for event in work)
    keys = {key.replace(".", "_") for event in events for key in event.get("args", {})} - {"kind"}
    assert keys <= {
        key.removeprefix("debug.").replace(".", "_")
        for key in trace.column("SELECT DISTINCT key FROM args")
    }
    if name == "nvidia-h100-train" and each.layout != "track-event":
        assert each.output.stat().st_size < path.stat().st_size / 2
    assert assert_perfetto_agrees(each, each.output)[0] == report(each, path, "--top", "100000")


@both_layouts
def test_a_real_rocprofv3_file(each):
    path, data = real("amd-mi350x-rocprofv3")
    (process,) = data["rocprofiler-sdk-tool"]
    names = {
        symbol["kernel_id"]: symbol["formatted_kernel_name"] for symbol in process["kernel_symbols"]
    }
    expected = collections.Counter(
        (
            names[r["dispatch_info"]["kernel_id"]].removesuffix(".kd"),
            r["start_timestamp"],
            r["end_timestamp"],
            r["stream_id"]["handle"],
        )
        for r in process["buffer_records"]["kernel_dispatch"]
    )
    found = convert(each, path).tuples(
        "SELECT name, ts, ts + dur AS end, stream FROM gpufetto_work"
    )
    assert collections.Counter(found) == expected


@both_layouts
def test_a_real_nsys_export_keeps_all_its_work_and_links(each):
    packed, plain = shared("traces/nsys-h100-2gpu.sqlite.gz"), each.folder / "plain"
    plain.write_bytes(gzip.decompress(packed.read_bytes()))
    source = sqlite3.connect(plain)
    base = "(SELECT utcEpochNs FROM TARGET_INFO_SESSION_START_TIME)"
    expected = collections.Counter(
        row
        for table, kind in [("KERNEL", "kernel"), ("MEMCPY", "copy"), ("MEMSET", "fill")]
        for row in source.execute(f"""
            SELECT '{kind}', w.start + {base}, w.end - w.start, deviceId, streamId,
                globalPid >> 24 & 0xffffff, call.start + {base}
            FROM CUPTI_ACTIVITY_KIND_{table} w LEFT JOIN CUPTI_ACTIVITY_KIND_RUNTIME call
            ON call.correlationId = w.correlationId AND globalTid >> 24 = globalPid >> 24""")
    )
    trace = convert(each, packed)
    found = trace.tuples("""
        SELECT kind, ts, dur, gpu, stream, pid, launch_ts
        FROM gpufetto_work JOIN process USING (upid)""")
    assert collections.Counter(found) == expected and len(found) == 3442 + 904 + 22
    assert trace.value("SELECT count() AS n FROM slice WHERE category = 'range'") == 16_782
    # It was cut out of a longer profile, so its last launches have lost their kernels.
    assert "1714 of 3346 launches have no work" in trace.stderr
    assert "nothing lost" not in trace.stderr
    assert not list(each.folder.glob(".tmp*"))


@both_layouts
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


@both_layouts
def test_both_of_jaxs_files_from_an_mi300(each):
    files = [shared(f"traces/jax-mi300.{ending}") for ending in ["trace.json.gz", "xplane.pb"]]
    assert_jaxs_files_agree(each, *files, work_count=235)


def test_a_real_server_has_its_lines_and_communication_that_is_not_nccls(lab):
    result = report(lab, shared("traces/nvidia-b200-multimem.json.gz"), "--top", "1000")
    work = sum(row["count"] for row in result["kernels"] + result["copies"])
    assert sum(line["launches"] for line in result["stacks"]) >= work > 900
    assert result["stacks"][0]["function"] == "trtllm_fp4_block_scale_moe_op"

    multimem, gather = result["collectives"]
    assert (multimem["operation"], multimem["count"]) == ("all_reduce", 73)
    assert round(multimem["total_ns"] / US) == 2120
    assert (gather["bytes"], gather["group_size"], gather["data_type"]) == (402_176, 8, "bfloat16")
    assert result["communication"][0]["total_ns"] == multimem["total_ns"] + gather["total_ns"]


def test_overlap_is_as_holistic_trace_analysis_gives(lab):
    files = [shared(f"traces/nvidia-multirank-rank{rank}.json.gz") for rank in (0, 1)]
    rows = report(lab, *files)["communication"]
    overlap = [round(100 * row["overlapped_ns"] / row["total_ns"], 2) for row in rows]
    assert overlap == [14.95, 19.93]
