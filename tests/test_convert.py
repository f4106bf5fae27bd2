"""`gpufetto convert`, on real files and on a small one in all the forms that people have."""

import collections
import gzip
import json
from decimal import Decimal

import pytest
from harness import ROOT, shared
from harness.convert import convert

SAMPLE = (ROOT / "tests/data/kineto.json").read_bytes()
WORK = {"kernel", "gpu_memcpy", "gpu_memset"}
BASE = 1_790_000_000_000_000_000
KINETO_FILES = """nvidia-h100-train nvidia-h100-bert nvidia-a100-event-sync nvidia-multirank-rank0
    nvidia-multirank-rank1 amd-mi250-minitoy amd-mi300x-hipgraph"""


def real(name):
    path = shared(f"traces/{name}.json.gz")
    return path, json.loads(gzip.decompress(path.read_bytes()), parse_float=Decimal)


def story(trace):
    """Every slice with its args, and every arrow. Not the file's header, which forms may lack."""
    slices = trace.rows("""
        SELECT id, name, ts, dur, depth FROM slice
        WHERE name != 'Trace metadata' ORDER BY ts, depth, name""")
    first = slices[0].ts
    varying = ("upid", "arch", "gpu_correlation")
    plain = [{k: v for k, v in trace.args(s).items() if not k.startswith(varying)} for s in slices]
    return [
        (s.name, s.ts - first, s.dur, args) for s, args in zip(slices, plain, strict=True)
    ], trace.arrows()


@pytest.mark.parametrize("name", KINETO_FILES.split())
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
    everything = trace.tuples(f"SELECT name, ts, dur FROM slice WHERE name NOT IN ({ours})")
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
    if (name, each.layout) == ("nvidia-h100-train", "gpu"):
        assert each.output.stat().st_size < path.stat().st_size / 2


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


def test_rocprofv3_calls_copies_and_markers(lab):
    trace = convert(lab, ROOT / "tests/data/rocprofv3.json")
    assert trace.arrows() == [
        ("hipLaunchKernel", "gemm()"),
        ("hipMemcpyAsync", "MEMORY_COPY_DEVICE_TO_HOST"),
    ]
    kernel, copy = trace.work()
    assert (trace.args(kernel)["launch.grid_size.x"], copy.direction, copy.bytes, copy.stream) == (
        4,
        "DtoH",
        64,
        2,
    )
    assert trace.slices("step")[0].dur == 9000


def test_all_that_kineto_writes_is_kept(each):
    trace = convert(each, SAMPLE)
    assert trace.arrows() == [
        ("aten::mm", "MmBackward0"),
        ("cudaLaunchKernel", "gemm"),
        ("cudaLaunchKernel", "ncclDevKernel_AllReduce"),
        ("cudaMemcpyAsync", "Memcpy DtoH (Device -> Pinned)"),
        ("gemm", "ncclDevKernel_AllReduce"),
        ("ncclDevKernel_AllReduce", "cudaDeviceSynchronize"),
    ]
    gemm, collective = trace.work("kind = 'kernel'")
    assert (gemm.ts, gemm.dur) == (BASE + 7_310_765_000_030_001, 50_003)
    assert (
        trace.args(collective).items()
        >= {"Collective name": "allreduce", "Group size": 2, "launch.grid_size.x": 8}.items()
    )
    assert trace.args(trace.slices("aten::mm")[0])["Input Dims"] == "[[2,3],[3,4]]"
    assert (
        trace.args(trace.slices("cudaStreamWaitEvent")[0])["wait_on_cuda_event_record_corr_id"] == 2
    )
    assert [
        len(trace.slices(name)) for name in ["forward", "train.py(3): step", "[memory]", "paired"]
    ] == [2, 1, 1, 1]
    assert trace.tuples(
        "SELECT name, value FROM counter JOIN counter_track t ON t.id = track_id"
    ) == [("power watts", 310.5)]
    assert trace.tuples(
        "SELECT p.name, t.name AS thread FROM thread t JOIN process p USING (upid) WHERE tid = 100"
    ) == [("python (rank 0)", "main")]


def rewritten(change, **options):
    """Times stay text, since a float would round them."""
    data = change(json.loads(SAMPLE, parse_float=lambda text: f"@{text}@"))
    return json.dumps(data, **options).replace('"@', "").replace('@"', "").encode()


def each_event(change):
    return rewritten(
        lambda data: data | {"traceEvents": [change(event) for event in data["traceEvents"]]}
    )


OLD = {"kernel": "Kernel", "gpu_memcpy": "Memcpy"}
FORMS = {
    "gzip under a plain name": lambda: gzip.compress(SAMPLE),
    "byte-order mark": lambda: b"\xef\xbb\xbf" + SAMPLE,
    "CRLF": lambda: SAMPLE.replace(b"\n", b"\r\n"),
    "blank first line": lambda: b"\n" + SAMPLE,
    "minified": lambda: rewritten(dict, separators=(",", ":")),
    "sorted keys": lambda: rewritten(dict, sort_keys=True, indent=2),
    "base time last": lambda: rewritten(lambda data: dict(reversed(data.items()))),
    "events reversed": lambda: rewritten(
        lambda d: d | {"traceEvents": d["traceEvents"][-3::-1] + d["traceEvents"][-2:]}
    ),
    "pids as strings": lambda: each_event(
        lambda e: e | {"pid": str(e["pid"]), "tid": str(e["tid"])}
    ),
    "pids as floats": lambda: each_event(
        lambda e: e | {key: float(e[key]) for key in ("pid", "tid") if isinstance(e[key], int)}
    ),
    "old categories": lambda: each_event(
        lambda e: e | {"cat": OLD[e["cat"]]} if e.get("cat") in OLD else e
    ),
    "flows stripped": lambda: rewritten(
        lambda d: d | {"traceEvents": [e for e in d["traceEvents"] if e.get("cat") != "ac2g"]}
    ),
}


def test_every_form_gives_the_same_trace(lab):
    clean = story(convert(lab, SAMPLE))
    for name, form in FORMS.items():
        assert story(convert(lab, form())) == clean, name
    assert story(convert(lab, "-", input=SAMPLE.decode())) == clean
    arrows = clean[1]
    assert convert(lab, rewritten(lambda data: data["traceEvents"])).arrows() == arrows
    assert convert(lab, SAMPLE.replace(b'"cuda_runtime"', b'"Runtime"')).arrows() == arrows
    assert convert(lab, SAMPLE.replace(b'"cuda_runtime"', b'"xpu_runtime"')).arrows() == arrows


def test_bad_bytes_in_names_and_nan_in_args(lab):
    trace = convert(
        lab,
        SAMPLE.replace(b'"gemm"', b'"ge\xffm\tm"').replace(
            b'"Group size": 2', b'"Group size": NaN'
        ),
    )
    gemm, collective = trace.work("kind = 'kernel'")
    assert (gemm.name, trace.args(collective)["Group size"]) == ("ge\ufffdm\tm", "NaN")


@pytest.mark.parametrize(
    "pack",
    [
        bytes,
        lambda data: gzip.compress(data, compresslevel=0)[:-8],
        lambda data: data + bytes(4096),
    ],
)
def test_a_file_cut_short_gives_every_whole_event(lab, pack):
    trace = convert(lab, pack(SAMPLE[: SAMPLE.index(b"ncclDevKernel")]))
    assert [item.name for item in trace.work()] == ["gemm"]
    assert "cut short" in trace.stderr


@pytest.mark.parametrize(
    ("data", "said"),
    [
        pytest.param(b"", "it is empty", id="empty"),
        pytest.param(b"name,dur\n", "line 1, byte 0: expected an object", id="csv"),
        pytest.param(b'{"a": 1}', "neither Kineto's", id="other json"),
        pytest.param(SAMPLE + b"]", "expected the end of the file", id="trailing"),
        pytest.param(SAMPLE.decode().encode("utf-16"), "UTF-16", id="utf-16"),
        pytest.param(b'[{"args": {"a": ' + b"[" * 100_000, "nested more than 256 deep", id="deep"),
        pytest.param(
            gzip.compress(b'[{"name": "' + b"x" * (80 << 20), 1), "over 64 MiB", id="huge"
        ),
        pytest.param(gzip.compress(SAMPLE)[:-8] + bytes(8), "checksum", id="bad gzip"),
    ],
)
def test_anything_else_names_the_file_and_the_cause_and_leaves_no_output(lab, data, said):
    lab.output.write_text("older")
    stderr = convert(lab, SAMPLE, data, status=1).stderr
    assert "input1.json" in stderr and said in stderr
    assert lab.output.read_text() == "older" and not list(lab.folder.glob(".gpufetto*"))


def test_from_and_to_count_from_the_first_event(lab):
    assert [
        item.name for item in convert(lab, SAMPLE, flags=["--from", "85us", "--to", "95us"]).work()
    ] == ["ncclDevKernel_AllReduce"]
    assert "no event lies between" in convert(lab, SAMPLE, flags=["--from", "1h"], status=1).stderr


def own_arrows(trace):
    return trace.rows("""
        SELECT p.name, count() AS n, min(gpu) AS gpu, min(w.ts) AS ts
        FROM gpufetto_work w JOIN thread ON utid = launch_utid AND thread.upid = w.upid
        JOIN process p ON p.upid = w.upid
        GROUP BY w.upid ORDER BY 4""")


def test_a_folder_of_ranks_with_equal_ids_makes_one_timeline(each):
    (each.folder / "logs").mkdir()
    for rank in range(3):
        moved = SAMPLE.replace(b'"rank": 0', b'"rank": %d' % rank).replace(
            b"%d" % BASE, b"%d" % (BASE + rank * 7)
        )
        (each.folder / f"logs/rank{rank}.json.gz").write_bytes(gzip.compress(moved))
    trace = convert(each, each.folder / "logs")
    ranks = own_arrows(trace)
    assert [(r.name, r.n, r.gpu, r.ts - ranks[0].ts) for r in ranks] == [
        (f"python (rank {n})", 3, n, 7 * n) for n in range(3)
    ]
    assert len(trace.arrows()) == 3 * 6


def test_our_own_files_from_several_hosts_merge_by_wall_clock(each):
    source = """
        init(); print(time.time_ns())
        launch(stream=1); record(5, stream=1); wait(2, 5); launch(stream=2); sync()"""
    began = int(each.run(*each.record_command(source, "--no-compress")).stdout)
    here = each.output.rename(each.folder / "here.pftrace")
    # The same pids and ids, on other GPUs.
    there = each.folder / "there.pftrace"
    there.write_bytes(here.read_bytes().replace(b"\xa0" * 16, b"\xb0" * 16))
    assert "4 kernels" in each.gpufetto("convert", here, there, "-o", each.output).stderr
    trace = each.load()
    first, second = own_arrows(trace)
    assert (first.n, second.n, first.ts) == (2, 2, second.ts) and first.gpu != second.gpu
    assert 0 <= first.ts - began < 5e9 and len(trace.arrows()) == 2 * 4
