"""Nsight Systems' SQLite: a real one of two GPUs, and those of tests/data/nsys/scene.cu."""

import collections
import gzip
import json
import sqlite3

import pytest
from harness import MS, shared
from harness.convert import convert, database
from harness.report import assert_perfetto_agrees, causes, named, report

KERNELS, CALLS = "CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_RUNTIME"
WORK = "SELECT name, ts, dur, stream, launch_ts FROM gpufetto_work ORDER BY ts"


def scene(lab, *changes, **options):
    return database(lab, "nsys/nodes.sql", *changes, **options)


def test_a_real_export_keeps_all_its_work_and_links(each):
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
            FROM CUPTI_ACTIVITY_KIND_{table} w LEFT JOIN {CALLS} call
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


def test_calls_waits_graphs_ranges_and_names(each):
    source = scene(each)
    trace = convert(each, source)
    assert "12 kernels, 3 copies, 3 fills, 47 host calls; nothing lost" in trace.stderr
    arrows = collections.Counter(trace.arrows())
    assert arrows["spin(long)", "scale(float *)"] == 3
    assert arrows["spin(long)", "cudaEventSynchronize"] == 1
    assert arrows["shift(float *)", "cudaStreamSynchronize"] == 1
    assert arrows["cudaGraphLaunch", "shift(float *)"] == 3
    assert [(it.name, it.range_name) for it in trace.work()[:6]] == [
        ("Memcpy HtoD (Pageable -> Device)", "load"),
        ("spin(long)", "slow"),
        ("scale(float *)", "step"),
        ("Memset (Unknown)", "captured"),
        ("scale(float *)", "captured"),
        ("shift(float *)", "captured"),
    ]
    spin, shift = (trace.args(trace.work(f"name GLOB '{it}*'")[0]) for it in ["spin", "shift"])
    assert (spin["stream_name"], spin["kernel_name"]) == ("side", "_Z4spinl")
    assert (shift["launch.grid_size.x"], shift["graph_id"]) == (2, 2)
    payloads = "slice JOIN args USING (arg_set_id) WHERE name = 'slow' AND key = 'debug.payload'"
    assert trace.column(f"SELECT int_value FROM {payloads} ORDER BY ts") == [0, 1, 2]
    assert len(trace.slices("loaded")) == 3
    assert trace.value("SELECT count() AS n FROM slice WHERE category = 'os'") == 3
    names = "SELECT p.name, t.name AS thread FROM thread t JOIN process p USING (upid)"
    assert trace.tuples(f"{names} WHERE tid = pid AND pid > 0") == [("scene", "launcher")]

    ours, _ = assert_perfetto_agrees(each, each.output)
    assert ours == report(each, source, "--top", "100000")
    (lane,) = [lane for lane in ours["streams"] if lane["stream"] == 13]
    assert causes(lane)["waiting for another stream"] // MS == 2
    assert (ours["steps"][0]["range"], ours["steps"][0]["count"]) == ("step", 3)


def test_a_graph_that_was_recorded_whole_is_one_slice(lab):
    whole = database(lab, "nsys/whole-graphs.sql", name="whole.sqlite")
    trace = convert(lab, whole)
    assert trace.arrows().count(("cudaGraphLaunch", "CUDA graph 1")) == 3
    assert "--cuda-graph-trace=node" in trace.stderr
    changes = json.loads(lab.gpufetto("diff", "--json", scene(lab), whole).stdout)
    assert "CUDA graph 1" in json.dumps(changes)


def drop(table, columns):
    return ";".join(f"ALTER TABLE {table} DROP COLUMN {it}" for it in columns.split())


def rebuilt(table, columns="*", order="rowid"):
    return f"""CREATE TABLE new AS SELECT {columns} FROM {table} ORDER BY {order};
        DROP TABLE {table}; ALTER TABLE new RENAME TO {table}"""


START = "(SELECT utcEpochNs FROM TARGET_INFO_SESSION_START_TIME)"
TIMED = f"""{KERNELS} {CALLS} CUPTI_ACTIVITY_KIND_MEMCPY CUPTI_ACTIVITY_KIND_MEMSET NVTX_EVENTS
    CUDA_GRAPH_NODE_EVENTS OSRT_API"""
FORMS = {
    "an older schema": [
        drop(KERNELS, "greenContextId mangledName sharedMemoryLimitConfig"),
        drop("CUPTI_ACTIVITY_KIND_SYNCHRONIZATION", "eventSyncId"),
        drop("CUPTI_ACTIVITY_KIND_CUDA_EVENT", "eventSyncId"),
        drop("NVTX_EVENTS", "jsonText"),
        "DROP TABLE TARGET_INFO_CUDA_DEVICE",
    ],
    "a newer schema": [f"ALTER TABLE {KERNELS} ADD COLUMN graphId"],
    "no names": ["DROP TABLE PROCESSES; DROP TABLE ThreadNames; DROP TABLE TARGET_INFO_GPU"],
    "rows in any order": [
        rebuilt(it, order="start DESC") for it in [KERNELS, CALLS, "NVTX_EVENTS"]
    ],
    "floats": [
        rebuilt(
            CALLS,
            "start * 1.0 AS start, end, globalTid * 1.0 AS globalTid, correlationId * 1.0"
            " AS correlationId, nameId",
        )
    ],
    "--ts-normalize": [
        f"UPDATE {it} SET start = start + {START}, end = end + {START}" for it in TIMED.split()
    ],
    "a write-ahead log": ["PRAGMA journal_mode = WAL"],
}


def test_every_form_gives_the_same_trace(lab):
    def story(path):
        trace = convert(lab, path)
        return trace.tuples(WORK), trace.arrows()

    clean = story(scene(lab))
    for name, changes in FORMS.items():
        assert story(scene(lab, *changes)) == clean, name
    packed = lab.folder / "a ?strange #name%20"
    packed.write_bytes(gzip.compress(scene(lab, *FORMS["a write-ahead log"]).read_bytes()))
    assert story(packed) == clean
    assert story(scene(lab, name="b ?strange #name%20")) == clean


def test_each_rank_with_its_own_nsys_shares_a_gpu_by_its_uuid(lab):
    environment = "INSERT INTO TARGET_INFO_SYSTEM_ENV (name, value) VALUES ('DeviceEnvironment',"
    files = [
        scene(lab, f"{environment} 'LOCAL_RANK=9;KEY=secret;RANK={rank}')", name=f"{rank}.sqlite")
        for rank in (0, 1)
    ]
    trace = convert(lab, *files, flags=["--no-compress"])
    assert trace.tuples("""
        SELECT p.name, gpu, count(launch_id) AS n FROM gpufetto_work JOIN process p USING (upid)
        GROUP BY 1, 2""") == [("scene (rank 0)", 0, 18), ("scene (rank 1)", 0, 18)]
    assert b"secret" not in lab.output.read_bytes()


def test_kernels_alone_and_a_stretch_of_time(lab):
    assert convert(lab, scene(lab, f"DROP TABLE {CALLS}")).count("launch_id IS NULL") == 18
    first_spin = convert(lab, scene(lab)).work("name GLOB 'spin*'")[0]
    origin = lab.load().value("SELECT min(ts) AS ts FROM slice")
    trace = convert(lab, scene(lab), flags=["--to", f"{first_spin.ts - origin + 1000}ns"])
    assert [it.kind for it in trace.work()] == ["copy", "kernel"]


@pytest.mark.parametrize(
    ("change", "said", "kernels"),
    [
        (f"UPDATE {KERNELS} SET end = 'soon' WHERE rowid = 1", "1 records LOST (1 malformed)", 11),
        (f"UPDATE {KERNELS} SET start = 0, end = 0 WHERE rowid = 1", "LOST (1 untimed)", 11),
        (
            "INSERT INTO DIAGNOSTIC_EVENT (severity, text) VALUES (2, 'Not all CUDA events\x1b')",
            "Nsight Systems says: Not all CUDA events\ufffd",
            12,
        ),
        (
            f"DELETE FROM {KERNELS} WHERE graphNodeId; DROP TABLE CUPTI_ACTIVITY_KIND_MEMSET",
            "3 launches of graphs have no work",
            6,
        ),
    ],
)
def test_what_is_missing_is_said(lab, change, said, kernels):
    trace = convert(lab, scene(lab, change))
    assert said in trace.stderr and "nothing lost" not in trace.stderr
    assert trace.count("kind = 'kernel'") == kernels


def test_a_file_that_cannot_be_read_says_why(lab):
    def error(path):
        return convert(lab, path, status=1).stderr

    assert "has no column `end`" in error(scene(lab, drop(KERNELS, "end")))
    cut = lab.folder / "cut.sqlite"
    cut.write_bytes(scene(lab).read_bytes()[:20_000])
    assert "cut.sqlite: SQLite cannot read it" in error(cut)
    assert not lab.output.exists()


def test_a_view_is_never_run(lab):
    endless = "WITH RECURSIVE n(start) AS (SELECT 1 UNION ALL SELECT start + 1 FROM n)"
    view = f"DROP TABLE NVTX_EVENTS; CREATE VIEW NVTX_EVENTS AS {endless} SELECT *, 1 AS end FROM n"
    assert named(report(lab, scene(lab, view))["kernels"], "spin(long)")["count"] == 3
