//! The formats that people may take for traces and that we do not read, each with a way forward.

use std::path::Path;

use crate::text;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Foreign {
    NsightReport,
    /// What it is, and what to do.
    Profile(&'static str),
    /// The same for a file that may or may not hold a trace.
    Container(&'static str),
}

use Foreign::{Container, Profile};

const ARCHIVE: Foreign = Container("it is an archive; unpack it first, and name the folder");
const UTF_16: Foreign =
    Profile("it is UTF-16; save it as UTF-8, as with `iconv -f UTF-16 -t UTF-8`");
const OTHER_PACKING: Foreign =
    Container("it is compressed with something other than gzip or zstd; unpack it first");
const TABLES: Foreign = Container(
    "it is HDF5, Arrow or Parquet; if Nsight Systems made it, use `nsys export --type sqlite`",
);
const PICKLE: &str = "it is a Python pickle; from torch.profiler, use `export_chrome_trace`";
const NSIGHT_TEXT: Foreign =
    Profile("it is Nsight Systems' CSV or JSON; use `nsys export --type sqlite` instead");

const BY_START: [(&[u8], Foreign); 14] = [
    (b"NVIDIA Tegra Profiler Report", Foreign::NsightReport),
    (
        b"NVR\0",
        Profile(
            "it is Nsight Compute's report, which has no timeline; record one with `nsys profile` or `gpufetto record`",
        ),
    ),
    (
        b"\x03BOTF2",
        Profile("it is OTF2; if rocprofv3 made it, ask that for `--output-format rocpd` or `json`"),
    ),
    (
        b"\"Index\",\"KernelName\"",
        Profile("it is the CSV of the first rocprof; record with `rocprofv3 --output-format json`"),
    ),
    (b"\x89HDF", TABLES),
    (b"ARROW1", TABLES),
    (b"PAR1", TABLES),
    (b"PK\x03\x04", ARCHIVE),
    (b"7z\xbc\xaf", ARCHIVE),
    (b"\xfd7zXZ", OTHER_PACKING),
    (b"BZh", OTHER_PACKING),
    (b"\x04\x22\x4d\x18", OTHER_PACKING),
    (b"\xff\xfe", UTF_16),
    (b"\xfe\xff", UTF_16),
];

/// By words that are all near the start.
const BY_WORDS: [(&[&str], Foreign); 8] = [
    (&[r#"{"type":"String""#, r#""value":"#], NSIGHT_TEXT),
    (
        &[r#""schema""#, "-chakra."],
        Container(
            "it is PyTorch's execution trace, which has no times; name the profiler's own file",
        ),
    ),
    (
        &["Nsight Systems Stream"],
        Profile(
            "it is Nsight Systems' raw .qdstrm; run its `QdstrmImporter` on it, and then `nsys export --type sqlite`",
        ),
    ),
    (&["Correlation_Id", "Start_Timestamp"], ROCPROF_CSV),
    (&["TotalDurationNs", "Percentage"], ROCPROF_CSV),
    (&["Start (ns)", "Duration (ns)"], NSIGHT_TEXT),
    (&["Time (%)", "Total Time (ns)"], NSIGHT_TEXT),
    (
        &["brain.Event"],
        Container(
            "it is TensorBoard's log; its profiles are the .xplane.pb files under plugins/profile",
        ),
    ),
];
const ROCPROF_CSV: Foreign =
    Profile("it is rocprofv3's CSV; ask rocprofv3 for `--output-format json` or `rocpd`");

impl Foreign {
    pub fn of(head: &[u8]) -> Option<Self> {
        match head {
            [1..=255, 0, 1..=255, 0, 1..=255, 0, ..] | [0, 1..=255, 0, 1..=255, 0, 1..=255, ..] => {
                return Some(UTF_16);
            }
            [0x80, 2..=5, ..] => return Some(Container(PICKLE)),
            _ if head.get(257..262) == Some(b"ustar") => return Some(ARCHIVE),
            _ => {}
        }
        let has = |word: &&str| memchr::memmem::find(head, word.as_bytes()).is_some();
        let by_start = BY_START.iter().find(|(start, _)| head.starts_with(start)).map(|it| it.1);
        by_start.or_else(|| Some(BY_WORDS.iter().find(|it| it.0.iter().all(has))?.1))
    }

    /// `name` is the file's.
    pub fn advice(self, name: &str) -> String {
        match self {
            Profile(advice) | Container(advice) => advice.to_owned(),
            Self::NsightReport => {
                let is_shown_whole = text::file(name) == name && name.ends_with("rep");
                let report = if is_shown_whole { name } else { "REPORT.nsys-rep" };
                let export = Path::new(report).with_extension("sqlite");
                let [export, report] = [&export.to_string_lossy(), report].map(text::shell_word);
                format!(
                    "it is Nsight Systems' own report; read what this makes of it: \
                     nsys export --type sqlite --output {export} {report}"
                )
            }
        }
    }
}
