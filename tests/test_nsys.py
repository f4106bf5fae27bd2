"""What Perfetto sees of Nsight Systems' SQLite exports of tests/data/nsys/scene.cu."""

import collections
import json

import pytest
from harness import MS
from harness.convert import convert, database
from harness.report import assert_perfetto_agrees, causes, report

pytestmark = pytest.mark.no_standins


def scene(lab, *changes, **options):
    return database(lab, "nsys/nodes.sql", *changes, **options)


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


def test_cpu_samples_become_slices_under_their_thread(each):
    launcher = 281487794504444
    samples = f"""
        CREATE TABLE COMPOSITE_EVENTS (id, start, threadState, globalTid);
        CREATE TABLE SAMPLING_CALLCHAINS (id, symbol, module, stackDepth);
        INSERT INTO StringIds VALUES (900, 'main'), (901, 'parse(int)'), (902, '/work/scene');
        INSERT INTO COMPOSITE_EVENTS VALUES (1, 4e8, 1, {launcher}), (2, 402e6, 1, {launcher});
        INSERT INTO SAMPLING_CALLCHAINS VALUES
            (1, 901, 902, 0), (1, 900, 902, 1), (2, 901, 902, 0), (2, 900, 902, 1)"""
    trace = convert(each, scene(each, samples))
    rows = trace.tuples("SELECT name, dur FROM slice WHERE category = 'host_sample'")
    assert rows == [("parse", 2 * MS)] * 2
