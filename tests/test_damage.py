"""Broken JSON, formats that we do not read, and hostile text in either."""

import io
import pickle
import re
import tarfile

import pytest
from harness.convert import convert, database, event, kineto, launch
from harness.report import DATA, report

FAULTS = DATA / "faults"
OPERATOR = b'{"ph": "X", "cat": "cpu_op", "name": "op", "pid": 100, "tid": 100, "ts": 1, "dur": 1}'


def around(middle, is_last=False):
    """Two kernels, with `middle` on the second line."""
    first, second = (kineto(launch(name, id, 100 * id)) for id, name in [(1, "a"), (2, "b")])
    rest = second[second.index(b"[") + 1 : -2]
    events = [first[:-2] + b", " + rest, middle] if is_last else [first[:-2], middle, rest]
    return b",\n".join(events) + b'], "host_name": "h"}'


def test_a_key_with_no_value(lab):
    trace = convert(lab, FAULTS / "empty-value.json")
    assert "line 3, byte 411" in trace.stderr and "2 kernels" in trace.stderr
    assert trace.args(trace.work()[0])["Process Group Ranks"] == "[0, 1]"


def test_a_windows_path_stays_as_written(lab):
    trace = convert(lab, FAULTS / "backslashes.json")
    assert len(trace.slices(r"pkg\nn\train\utils\run.py(3): go")) == 1


NAMES = [
    r"pkg\nn\train.py(3): go",
    "C:\\temp\\",
    'forward("x", "y")',
    'say "hello"',
    '{"step": 1, "phase": "decode"}',
    '"',
]


def test_names_that_were_not_escaped_stay_as_written(lab):
    events = b", ".join(OPERATOR.replace(b'"op"', b'"%s"' % name.encode()) for name in NAMES)
    trace = convert(lab, around(events))
    assert sorted(trace.column("SELECT name FROM slice WHERE category = 'cpu_op'")) == sorted(NAMES)
    assert re.search(r"line 2, byte \d+: .* mended here \(and in 4 more places", trace.stderr)
    assert "2 kernels" in trace.stderr


def test_broken_args_and_metadata_lose_nothing(lab):
    args = OPERATOR[:-1] + b', "args": {"Inputs": ["a"b", "c"], "last": }}'
    data = around(b",".join([args, b"", OPERATOR + OPERATOR]))
    data = b'{"traceName": "C:\\logs\\", "distributedInfo": {"pg": , "rank": 3}, ' + data[1:]
    trace = convert(lab, data)
    assert len(trace.slices("op")) == 3 and trace.work()[0].ts > 1e18
    assert report(lab, lab.output)["processes"][0]["rank"] == 3


BEYOND_MENDING = [
    OPERATOR.replace(b'"ts": 1', b'"ts": oops'),
    OPERATOR.replace(b'"ts": 1', b'"ts": "soon"'),
    OPERATOR.replace(b'"ts": 1', b'"ts": '),
    OPERATOR.replace(b', "pid"', b' "pid" 7 '),
    OPERATOR[:40] + b"}",
    OPERATOR[:-1] + b', "args": {"sizes": [, 2]}}',
    OPERATOR[:-1] + b', "args": {"sizes": [}}',
]


@pytest.mark.parametrize("is_last", [False, True])
def test_an_event_beyond_mending_is_the_only_loss_and_is_counted(lab, is_last):
    for damaged in BEYOND_MENDING:
        trace = convert(lab, around(damaged, is_last))
        assert "2 kernels, 0 copies, 0 fills, 2 host calls; 1 records LOST" in trace.stderr, damaged
        assert "line 2, byte" in trace.stderr and "cut short" not in trace.stderr, damaged
        assert trace.totals()["lost_malformed"] == 1
    assert "losses" in [it["kind"] for it in report(lab, lab.output)["warnings"]]


def test_launches_with_no_work_are_not_nothing_lost(lab):
    stderr = convert(lab, FAULTS / "gpu-rows-stop.json").stderr
    assert "8 of 10 launches have no work" in stderr and "nothing lost" not in stderr
    stderr = convert(lab, lab.output.rename(lab.folder / "once")).stderr
    assert "8 launches have no work" in stderr and "nothing lost" not in stderr


def test_launches_during_a_capture_rightly_have_none(lab):
    names = ["cudaStreamBeginCapture", "cudaLaunchKernel", "cudaStreamEndCapture"]
    calls = [
        event("cuda_runtime", it, 100, 100, 10 * n, correlation=n) for n, it in enumerate(names, 1)
    ]
    stderr = convert(lab, kineto(calls + launch("k", 9, 100))).stderr
    assert "nothing lost" in stderr and "warning" not in stderr


def tar():
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        archive.add(FAULTS / "mtia.json", "mtia.json")
    return data.getvalue()


FOREIGN = [
    ((FAULTS / "kernel_trace.csv").read_bytes(), "rocprofv3's CSV", "--output-format json"),
    (b"NVIDIA Tegra Profiler Report 36398880.\n", "Nsight Systems", "nsys export --type sqlite"),
    (b"U3w[END]NVIDIA Nsight Systems Stream 2025.3.1.0!\n", ".qdstrm", "QdstrmImporter"),
    (b"Start (ns),Duration (ns),CorrId\n", "Nsight Systems' CSV", "nsys export"),
    (b"NVR\0" + bytes(20), "Nsight Compute", "nsys profile"),
    (pickle.dumps({"segments": []}), "pickle", "export_chrome_trace"),
    (tar(), "archive", "unpack"),
]


def test_a_known_format_gets_its_name_and_a_way_forward(lab):
    for data, name, advice in FOREIGN:
        stderr = convert(lab, data, status=1).stderr
        assert name in stderr and advice in stderr
    nvprof = database(lab, "nsys/nodes.sql", "ALTER TABLE StringIds RENAME TO StringTable")
    assert "nvprof" in convert(lab, nvprof, status=1).stderr
    theirs = lab.gpufetto("convert", "-", "-o", lab.output, input="\n\x04@\x01P\x01", status=1)
    assert "another program's Perfetto trace" in theirs.stderr and "--system" not in theirs.stderr


def test_no_text_from_a_file_or_its_name_reaches_the_terminal_raw_or_whole(lab):
    hostile = "\x1b[2J\nforged" + "x" * 230
    (logs := lab.folder / "logs" / hostile).mkdir(parents=True)
    files = {
        "good": kineto(launch("k", 1, 0))[:-1],
        "sidecar": b"{}",
        "report.nsys-rep": b"NVIDIA Tegra Profiler Report",
        "../../base": kineto(launch("k", 1, 0), baseTimeNanoseconds=hostile * 100),
    }
    for name, data in files.items():
        (logs / name).write_bytes(data)
    for path in [logs, logs / "missing", *(logs / name for name in files)]:
        for command in [("convert", "-o", logs.parent / f"{hostile}.out"), ("report",)]:
            result = lab.gpufetto(*command, path, status=None)
            said = result.stdout + result.stderr
            assert said and "\x1b" not in said and "x" * 200 not in said, said
            assert not re.search("^(gpufetto: )?forged", said, re.MULTILINE), said
