//! Tests of broken JSON, of cut and corrupt traces, and of formats that we do not read.

use std::fs::File;

use gpufetto::test_support::records::Value as ArgValue;
use serde_json::json;

use crate::support::kineto::{launch, plain_file};
use crate::support::*;

const OPERATOR: &str =
    r#"{"ph": "X", "cat": "cpu_op", "name": "op", "pid": 100, "tid": 100, "ts": 1, "dur": 1}"#;

/// Returns a file of two kernels. Its second line is `middle`, between them or after both.
fn around(middle: &str, is_last: bool) -> String {
    let [first, second] = [("a", 1), ("b", 2)].map(|(name, id)| {
        let [call, kernel] = launch(name, id, 100 * id);
        format!("{call}, {kernel}")
    });
    let events = if is_last {
        format!("{first}, {second},\n{middle}")
    } else {
        format!("{first},\n{middle},\n{second}")
    };
    let base_time = r#""baseTimeNanoseconds": 1700000000000000000"#;
    format!(r#"{{{base_time}, "traceEvents": [{events}], "host_name": "h"}}"#)
}

#[test]
fn a_key_with_no_value_loses_nothing_else() {
    let (records, said) = Lab::new().convert("data/faults/empty-value.json");
    assert_has(&said, "line 3, byte 411");
    assert_has(&said, "2 kernels");
    assert_eq!(records.work[0].slice.args["Process Group Ranks"], "[0, 1]".into());
}

#[test]
fn a_windows_path_stays_as_written() {
    let (records, _) = Lab::new().convert("data/faults/backslashes.json");
    assert_eq!(records.count_slices(r"pkg\nn\train\utils\run.py(3): go"), 1);
}

#[test]
fn names_that_were_not_escaped_stay_as_written() {
    let names = [
        r"pkg\nn\train.py(3): go",
        r"C:\temp\",
        r#"forward("x", "y")"#,
        r#"say "hello""#,
        r#"{"step": 1, "phase": "decode"}"#,
        r#"""#,
    ];
    let events = names.map(|name| OPERATOR.replace(r#""op""#, &format!(r#""{name}""#)));
    let (records, said) = Lab::new().convert_bytes(around(&events.join(", "), false));
    assert_eq!(names.map(|name| records.count_slices(name)), [1; 6]);
    for part in ["line 2, byte ", "mended here (and in 4 more places", "2 kernels"] {
        assert_has(&said, part);
    }
}

#[test]
fn broken_args_and_metadata_lose_nothing() {
    let args = OPERATOR.replace('}', r#", "args": {"Inputs": ["a"b", "c"], "last": }}"#);
    let file = around(&format!("{args},,{OPERATOR}{OPERATOR}"), false);
    let header = r#"{"traceName": "C:\logs\", "distributedInfo": {"pg": , "rank": 3}, "#;
    let lab = Lab::new();
    let (records, _) = lab.convert_bytes(file.replacen('{', header, 1));
    assert_eq!(records.count_slices("op"), 3);
    assert_eq!(records.work[0].slice.start, 1_700_000_000_000_110_000);
    assert_eq!(lab.report("out.pftrace")["processes"][0]["rank"], 3);
}

#[test]
fn bad_bytes_in_names_and_nan_in_args_are_kept_as_text() {
    let sample = String::from_utf8(data("kineto.json")).unwrap();
    let sample = sample.replace(r#""Group size": 2"#, r#""Group size": NaN"#);
    let (before, after) = sample.split_once(r#""gemm""#).unwrap();
    let file = [before.as_bytes(), b"\"ge\xffm\tm\"", after.as_bytes()].concat();
    let (records, _) = Lab::new().convert_bytes(file);
    assert_eq!(records.work[0].slice.name, "ge\u{fffd}m\tm");
    assert_eq!(records.work[1].slice.args["Group size"], "NaN".into());
}

#[test]
fn an_event_beyond_mending_is_the_only_loss_and_is_counted() {
    let lab = Lab::new();
    for damaged in [
        OPERATOR.replace(r#""ts": 1"#, r#""ts": oops"#),
        OPERATOR.replace(r#""ts": 1"#, r#""ts": "soon""#),
        OPERATOR.replace(r#""ts": 1"#, r#""ts": "#),
        OPERATOR.replace(r#", "pid""#, r#" "pid" 7 "#),
        format!("{}}}", &OPERATOR[..40]),
        OPERATOR.replace('}', r#", "args": {"sizes": [, 2]}}"#),
        OPERATOR.replace('}', r#", "args": {"sizes": [}}"#),
    ] {
        for is_last in [false, true] {
            let (records, said) = lab.convert_bytes(around(&damaged, is_last));
            assert_has(&said, "2 kernels, 0 copies, 0 fills, 2 host calls; 1 records LOST");
            assert_has(&said, "line 2, byte");
            assert_lacks(&said, "cut short");
            let ending = records.slices.iter().find(|slice| slice.name == "Recording ended");
            assert_eq!(ending.unwrap().args["lost_malformed"], ArgValue::Uint(1));
            let warnings = lab.report("out.pftrace")["warnings"].column("kind");
            assert!(warnings.contains(&json!("losses")), "{damaged}");
        }
    }
}

#[test]
fn json_that_is_cut_short_gives_every_whole_event() {
    let sample = String::from_utf8(data("kineto.json")).unwrap();
    let head = sample.split_once("ncclDevKernel").unwrap().0.as_bytes();
    let packed = gzip(head);
    for file in [head, &packed[..packed.len() - 8], &[head, &[0; 4096]].concat()] {
        let (records, said) = Lab::new().convert_bytes(file);
        assert_eq!(records.work_names(), ["gemm"]);
        assert_has(&said, "cut short");
    }
}

#[test]
fn zstd_is_read_as_gzip_is() {
    let file = plain_file((1..4000).flat_map(|id| launch("k", id, 100 * id)));
    let (first, second) = file.as_bytes().split_at(300_000);
    let frames = [first, second].map(|part| zstd::encode_all(part, 0).unwrap()).concat();
    let lab = Lab::new();
    assert_eq!(lab.convert_bytes(&frames).0.work.len(), 3999);
    let (records, said) = lab.convert_bytes(&frames[..frames.len() - 100]);
    assert!((1..3999).contains(&records.work.len()));
    assert_has(&said, "cut short");
}

#[test]
fn anything_else_names_the_file_and_the_cause_and_leaves_no_output() {
    let sample = String::from_utf8(data("kineto.json")).unwrap();
    let utf_16 = format!("\u{feff}{sample}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let mut bad_checksum = gzip(sample.as_bytes());
    bad_checksum.iter_mut().rev().take(8).for_each(|byte| *byte = 0);
    let lab = Lab::new();
    lab.write("out.pftrace", "older");
    for (content, cause) in [
        (Vec::new(), "it is empty"),
        ("name,dur\n".into(), "line 1, byte 0: expected an object"),
        (r#"{"a": 1}"#.into(), "neither Kineto's"),
        (format!("{sample}]").into(), "expected the end of the file"),
        (utf_16, "UTF-16"),
        (
            format!(r#"[{{"args": {{"a": {}"#, "[".repeat(100_000)).into(),
            "nested more than 256 deep",
        ),
        (gzip(format!(r#"[{{"name": "{}"#, "x".repeat(80 << 20)).as_bytes()), "over 64 MiB"),
        (bad_checksum, "checksum"),
        (data("jax/vm.xplane.pb")[..9000].to_vec(), "an .xplane.pb, but damaged or cut short"),
    ] {
        lab.write("bad.json", content);
        let error = lab.fail("convert data/kineto.json bad.json -o out.pftrace");
        assert_has(&error, "bad.json");
        assert_has(&error, cause);
        assert_eq!(lab.read_text("out.pftrace"), "older");
        assert_eq!(lab.list(""), ["bad.json", "data", "out.pftrace"]);
    }
}

#[test]
fn a_known_format_gets_its_name_and_a_way_forward() {
    let mut tar = [0; 1024];
    tar[..9].copy_from_slice(b"mtia.json");
    tar[257..262].copy_from_slice(b"ustar");
    let lab = Lab::new();
    let cases: [(&[u8], _, _); 5] = [
        (&data("faults/kernel_trace.csv"), "rocprofv3's CSV", "--output-format json"),
        (
            b"NVIDIA Tegra Profiler Report 36398880.\n",
            "Nsight Systems",
            "nsys export --type sqlite",
        ),
        (b"U3w[END]NVIDIA Nsight Systems Stream 2025.3.1.0!\n", ".qdstrm", "QdstrmImporter"),
        (b"NVR\0\0\0\0\0\0\0\0\0", "Nsight Compute", "nsys profile"),
        (&gzip(&tar), "archive", "unpack"),
    ];
    for (content, name, advice) in cases {
        lab.write("input", content);
        let error = lab.fail("convert input -o out.pftrace");
        assert_has(&error, name);
        assert_has(&error, advice);
    }
    lab.database("input", "nsys/nodes.sql", "ALTER TABLE StringIds RENAME TO StringTable");
    assert_has(&lab.fail("convert input -o out.pftrace"), "nvprof");

    lab.write("theirs", "\n\x04@\x01P\x01");
    let mut piped = lab.command(["convert", "-", "-o", "out.pftrace"]);
    let error = Output::of(piped.stdin(File::open(lab.path("theirs")).unwrap())).with_status(1);
    assert_has(&error.stderr, "another program's Perfetto trace");
    assert_lacks(&error.stderr, "--system");
}

#[test]
fn a_later_schema_of_rocpd_is_named() {
    let lab = Lab::new();
    let change = "ALTER TABLE rocpd_kernel_dispatch_run RENAME COLUMN start TO start_id";
    lab.database("later.db", "rocpd.sql", change);
    let error = lab.fail("convert later.db -o out.pftrace");
    assert_has(&error, "has no column `start`");
    assert_has(&error, "--output-format json");
}

#[test]
fn damage_to_our_own_trace_is_an_error_with_its_place() {
    let lab = Lab::new();
    // These 30,000 kernels take several compressed packets.
    lab.convert_bytes(Job::with_steps(5000, |job, _| compute(job)).to_json());
    let whole = lab.read("out.pftrace");
    let (middle, end) = (whole.len() / 2, whole.len());
    for (content, cause, places) in [
        ([&whole[..middle], &[0xff; 8], &whole[middle + 8..]].concat(), "is corrupt", 1..=middle),
        ([&whole[..], b"junk"].concat(), "does not start as a packet", end..=end),
        ([&whole[..], b"\x0a\xff\xff\xff\x7f!"].concat(), "over 64 MiB", end..=end),
    ] {
        lab.write("bad.pftrace", content);
        let error = lab.fail("report bad.pftrace");
        assert_has(&error, "bad.pftrace");
        assert_has(&error, cause);
        let place = error.split_once("at byte ").unwrap().1.split(' ').next().unwrap();
        assert!(places.contains(&place.parse().unwrap()), "{error}");
    }
}

#[test]
fn json_with_a_blank_first_line_and_a_control_character_is_no_packet() {
    let file = format!("\n{{\"traceName\": \"\x1b[1m\", {}", &around(OPERATOR, false)[1..]);
    assert_eq!(Lab::new().convert_bytes(file).0.work.len(), 2);
}
