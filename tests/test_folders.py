"""Folders as jobs leave them, files that people have merged, and where the output goes."""

import gzip
import json
import os
import shutil
import signal
import subprocess

import pytest
from harness import GPUFETTO
from harness.convert import arrow, convert, database, kineto, launch, launches
from harness.report import DATA, report

FAULTS = DATA / "faults"
SHAPE = """SELECT count(DISTINCT gpu) AS gpus, count(DISTINCT upid) AS processes,
    count(launch_id) AS launched FROM gpufetto_work"""


def rank(number, ts=1000, **metadata):
    events = launch(f"k{number}", 1, ts, pid=100 + number, gpu=number)
    return kineto(events, distributedInfo={"rank": number}, **metadata)


def folder(lab, files):
    for name, data in files.items():
        (lab.folder / "logs" / name).parent.mkdir(parents=True, exist_ok=True)
        (lab.folder / "logs" / name).write_bytes(data)
    return lab.folder / "logs"


def zstd(lab, data):
    lab.need("zstd")
    return subprocess.run(["zstd", "-c"], input=data, capture_output=True, check=True).stdout


def labelled(*files):
    """As SGLang merges them."""
    events = [
        e | {"pid": f"[TP{number:02}] {e['pid']}"}
        for number, data in enumerate(files)
        for e in json.loads(data)["traceEvents"]
    ]
    return kineto(events, distributedInfo={"rank": 0})


def test_a_file_beside_the_trace_is_skipped_and_named(lab):
    trace = convert(lab, FAULTS / "folder-with-sidecar")
    assert "run_details.json: not a trace" in trace.stderr and trace.count() == 2
    (warning,) = report(lab, FAULTS / "folder-with-sidecar")["warnings"]
    assert "run_details.json" in warning["message"]


def test_traces_are_told_by_content_and_nothing_is_skipped_in_silence(lab):
    others = {
        "config.json": b'{"model": "x", // a comment',
        "requests.jsonl": b'{"a": 1}\n{"a": 2}\n',
        "profiler_out_0.txt": b"\n2026-01-01 Name  Self CPU %\n" * 20,
        "empty.log": b"",
        "weights.pt": b"PK\x03\x04" + bytes(600),
        "stats.csv": (FAULTS / "kernel_trace.csv").read_bytes(),
        ".hidden": rank(7),
        "killed.pt.trace.json": b'{"traceEvents": [{"ph": "X", "na',
        "theirs.pftrace": b"\x0a\x04\x40\x01\x50\x05",
    }
    logs = folder(lab, others | {"a/no-ending": rank(0), "b.json.zst": zstd(lab, rank(1))})
    os.mkfifo(logs / "pipe")
    (logs / "gone").symlink_to("nowhere")
    (logs / "a/loop").symlink_to(logs)
    database(lab, "nsys/nodes.sql", "DROP TABLE StringIds", name="logs/cache.db")
    trace = convert(lab, logs)
    assert [it[0] for it in launches(trace)] == ["k0", "k1"]
    warnings = " ".join(it["message"] for it in report(lab, logs)["warnings"])
    for name in [*others, "pipe", "gone", "loop", "cache.db"]:
        assert f"/{name}" in trace.stderr and f"/{name}" in warnings, name
    assert "rocprofv3's CSV" in trace.stderr and "nothing lost" not in trace.stderr


def test_a_folder_with_no_trace_says_what_it_has(lab):
    logs = folder(lab, {"r.nsys-rep": b"NVIDIA Tegra Profiler Report 36398880.\n"})
    stderr = convert(lab, logs, status=1).stderr
    assert "has no trace" in stderr and f"--output '{logs}/r.sqlite' '{logs}/r.nsys-rep'" in stderr


@pytest.mark.parametrize("ranks", [2, 9])
def test_no_trace_is_counted_twice(lab, ranks):
    files = [rank(number) for number in range(ranks)]
    logs = folder(lab, {f"rank{number}.json": data for number, data in enumerate(files)})
    lab.gpufetto("convert", logs, "-o", logs / "earlier.pftrace")
    lab.gpufetto("convert", logs, "-o", logs / "earlier.pftrace")
    copies = {
        "rank0.json.gz": gzip.compress(files[0]),
        "backup/pretty.json": json.dumps(json.loads(files[1]), indent=2).encode(),
        "merged.trace.json": labelled(*files),
    }
    folder(lab, copies)
    trace = convert(lab, logs, logs / "rank0.json")
    assert trace.tuples(SHAPE) == [(ranks, ranks, ranks)]
    assert trace.stderr.count("skipped") == 5 and "earlier output" in trace.stderr
    assert sum(it["count"] for it in report(lab, logs)["kernels"]) == ranks


@pytest.mark.parametrize("cut", ["a.json", "a.json.gz"])
def test_a_copy_that_is_cut_short_gives_way_to_the_whole(lab, cut):
    data = kineto(launch("a", 1, 0) + launch("b", 2, 100))
    logs = folder(lab, {"a.json": data, "a.json.gz": data} | {cut: data[:-30]})
    trace = convert(lab, logs)
    assert trace.tuples(SHAPE) == [(1, 1, 2)] and "nothing lost" in trace.stderr
    assert [it["count"] for it in report(lab, logs)["kernels"]] == [1, 1]


def test_other_content_under_a_like_name_is_no_copy(lab):
    files = {
        "a.json": kineto(launch("a", 1, 0)),
        "a.json.gz": gzip.compress(kineto(launch("b", 1, 0))),
    }
    assert convert(lab, folder(lab, files)).tuples(SHAPE) == [(2, 2, 2)]


def test_a_copy_of_a_recording_is_skipped(lab):
    data = (DATA / "format-1.pftrace").read_bytes()
    once = convert(lab, DATA / "format-1.pftrace").count()
    trace = convert(lab, folder(lab, {"a.pftrace": data, "a.pftrace.gz": gzip.compress(data)}))
    assert trace.count() == once > 0 and "a.pftrace.gz: a copy" in trace.stderr


def test_jaxs_folder_is_read_once(lab):
    logs = shutil.copytree(DATA / "jax", lab.folder / "plugins/profile/now")
    shutil.copy(logs / "vm.trace.json.gz", logs / "perfetto_trace.json.gz")
    trace = convert(lab, lab.folder / "plugins")
    assert trace.count() == 24 and "XLA exported it" in trace.stderr


def test_two_windows_of_one_worker_are_one_process_on_one_gpu(each):
    windows = sorted((FAULTS / "two-windows").iterdir())
    trace = convert(each, FAULTS / "two-windows")
    assert trace.tuples(SHAPE) == [(1, 1, 4)]
    rows = "count(DISTINCT track_id) AS n FROM gpufetto_work JOIN slice USING (id)"
    assert trace.value(f"SELECT {rows}") == 1
    result = report(each, *windows)
    assert (len(result["gpus"]), len(result["processes"])) == (1, 1)
    assert report(each, *reversed(windows)) == result
    assert report(each, each.output)["gpus"] == result["gpus"]


def test_windows_of_many_ranks_and_hosts(lab):
    files = {
        f"{host}{number}.{9 - window}.json": rank(number, 1000 * window, host_name=host)
        for host in "ab"
        for number in range(2)
        for window in range(1, 4)
    }
    logs = folder(lab, files)
    assert convert(lab, logs).tuples(SHAPE) == [(4, 4, 12)]
    result = report(lab, logs)
    assert [it["span_ns"] for it in result["gpus"]] == [2_020_000] * 4


def test_ranks_with_labelled_pids(each):
    trace = convert(each, FAULTS / "merged-labelled-pids.json")
    assert launches(trace) == [("rank0_kernel", 100, 1000), ("rank1_kernel", 101, 1500)]
    assert "2 host calls" in trace.stderr and len(trace.arrows()) == 2
    only = convert(each, FAULTS / "merged-labelled-pids.json", flags=["--ranks", "1"])
    assert [it.name for it in only.work()] == ["rank1_kernel"]


@pytest.mark.parametrize("label", ["rank {rank}", "rank{rank}_{pid}", "node{rank}:{pid}"])
def test_ranks_with_other_labels(lab, label):
    events = [
        e | {"pid": label.format(rank=number, pid=e["pid"])}
        for number in range(2)
        for e in launch(f"k{number}", 1, 1000 + number)
    ]
    trace = convert(lab, kineto(events))
    assert [(name, us) for name, _, us in launches(trace)] == [("k0", 1000), ("k1", 1001)]
    assert trace.tuples(SHAPE) == [(2, 2, 2)]


def by_time(events):
    return sorted(events, key=lambda e: e["ts"])


def by_category(events):
    return sorted(events, key=lambda e: e["cat"] != "kernel")


@pytest.mark.parametrize(
    ("gpus", "order"),
    [((0, 1), list), ((0, 0), list), ((0, 0), by_category), ((1, 0), by_time)],
)
def test_ranks_with_equal_correlation_ids_keep_their_own_arrows(lab, gpus, order):
    events, expected = [], []
    for number, (gpu, delays) in enumerate(zip(gpus, [(1, 60, 1), (10, 10, 10)], strict=True)):
        for id, delay in enumerate(delays, 1):
            ts, name = 1000 * id + 3 * number, f"k{number}{id}"
            pair = launch(name, id, ts, 100 + number, gpu, delay)
            events += pair + arrow("ac2g", id, *pair)
            expected.append((name, 100 + number, ts))
    trace = convert(lab, kineto(order(events)))
    assert launches(trace) == expected and len(trace.arrows()) == 6
    assert trace.tuples(SHAPE) == [(2, 2, 6)]


def test_zstd_is_read_as_gzip_is(lab):
    data = kineto([e for id in range(1, 4000) for e in launch("k", id, 100 * id)])
    frames = zstd(lab, data[:300_000]) + zstd(lab, data[300_000:])
    assert convert(lab, frames).count() == 3999
    trace = convert(lab, frames[:-100])
    assert 0 < trace.count() < 3999 and "cut short" in trace.stderr


def test_a_glob_after_the_output_flag_overwrites_nothing(lab):
    logs = folder(
        lab, {"rank0.json": rank(0), "rank1.json": rank(1), "x.gz": gzip.compress(rank(2))}
    )
    for name in ["rank0.pftrace", "rank1.pftrace"]:
        shutil.copy(DATA / "format-1.pftrace", logs / name)
    os.link(logs / "rank1.json", lab.folder / "linked")
    database(lab, "rocpd.sql", name="logs/a.db")
    before = {path: path.read_bytes() for path in logs.iterdir()}
    for output, source in [
        ("rank0.json", "rank1.json"),
        ("x.gz", "rank1.json"),
        ("a.db", "rank1.json"),
        ("rank0.pftrace", "rank1.pftrace"),
        ("rank0.pftrace", "."),
        ("../linked", "rank1.json"),
    ]:
        for command in [("convert", "-o"), ("report", "--html")]:
            stderr = lab.gpufetto(*command, output, source, cwd=logs, status=1).stderr
            assert "an input" in stderr, output
    assert {path: path.read_bytes() for path in logs.iterdir()} == before


def test_a_dash_is_standard_output(lab):
    source = FAULTS / "annotation-range.json"
    command = [GPUFETTO, "convert", source, "--layout", lab.layout, "-o", "-"]
    piped = lab.spawn(*command, text=False, errors=None).communicate()
    lab.output.write_bytes(piped[0])
    assert lab.load().count() == 2 and b"wrote standard output" in piped[1]
    with lab.output.open("wb") as file:
        lab.run(*command, stdout=file)
    assert lab.load().count() == 2 and not (lab.folder / "-").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing(lab, number):
    head = database(lab, "rocpd.sql").read_bytes()
    before = set(lab.folder.iterdir())
    process = lab.spawn(GPUFETTO, "convert", "-", "-o", lab.output, text=False, errors=None)
    # More than a pipe holds, so it is being read.
    process.stdin.write(head + bytes(1 << 20))
    open_files = [os.readlink(it.path) for it in os.scandir(f"/proc/{process.pid}/fd")]
    assert len({name for name in open_files if name.startswith(str(lab.folder))}) == 2
    process.send_signal(number)
    assert process.wait() == -number and set(lab.folder.iterdir()) == before


def test_merging_a_killed_recording_counts_what_it_kept(lab):
    whole = lab.folder / "whole.pftrace"
    lab.gpufetto("convert", folder(lab, {"a.json": rank(0)}), "-o", whole, "--no-compress")
    data = whole.read_bytes()
    (killed := lab.folder / "killed.pftrace").write_bytes(data[: data.rindex(b"Recording ended")])
    trace = convert(lab, killed, rank(1))
    assert "2 kernels, 0 copies, 0 fills, 2 host calls; records may be missing" in trace.stderr
    assert trace.count() == 2
