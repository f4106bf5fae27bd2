//! The formats that users often have and that we do not read, each with what to do about it.

use std::path::Path;

use super::import::ReadWarning;
use crate::text;

/// A format that is recognised only so that the error can name it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UnsupportedFormat {
    NsightSystemsReport,
    NsightSystemsStream,
    NsightComputeReport,
    RocprofCsv,
    ProtonTree,
    Archive,
    Utf16,
}

impl UnsupportedFormat {
    /// Takes the first few hundred bytes of a file.
    pub fn of(magic: &[u8]) -> Option<Self> {
        let has = |word: &str| memchr::memmem::find(magic, word.as_bytes()).is_some();
        if magic.starts_with(b"NVIDIA Tegra Profiler Report") {
            Some(Self::NsightSystemsReport)
        } else if has("Nsight Systems Stream") {
            Some(Self::NsightSystemsStream)
        } else if magic.starts_with(b"NVR\0") {
            Some(Self::NsightComputeReport)
        } else if has("Correlation_Id") && has("Start_Timestamp") {
            Some(Self::RocprofCsv)
        } else if is_proton_tree(magic) {
            Some(Self::ProtonTree)
        } else if magic.starts_with(b"PK\x03\x04") || magic.get(257..262) == Some(b"ustar") {
            Some(Self::Archive)
        } else if magic.starts_with(b"\xff\xfe") || magic.starts_with(b"\xfe\xff") {
            Some(Self::Utf16)
        } else {
            None
        }
    }

    /// Says what the file of this name is, and what to do.
    pub fn advice(self, name: &str) -> String {
        match self {
            Self::NsightSystemsReport => return export_advice(name),
            Self::NsightSystemsStream => {
                "it is Nsight Systems' raw .qdstrm; run its `QdstrmImporter` on it, and then \
                 `nsys export --type sqlite`"
            }
            Self::NsightComputeReport => {
                "it is Nsight Compute's report, which has no timeline; record one with \
                 `nsys profile` or `gpufetto record`"
            }
            Self::RocprofCsv => {
                "it is rocprofv3's CSV; ask rocprofv3 for `--output-format json` or `rocpd`"
            }
            Self::ProtonTree => {
                "it is Proton's .hatchet tree, which has totals and no times of events; record a \
                 .chrome_trace with `proton.start(name, data=\"trace\")`"
            }
            Self::Archive => "it is an archive; unpack it first, and name the folder",
            Self::Utf16 => "it is UTF-16; save it as UTF-8, as with `iconv -f UTF-16 -t UTF-8`",
        }
        .to_owned()
    }

    /// Returns the warning for such a file in a folder. A profile that is skipped may have GPU work
    /// that no other input has, while an archive is more often a checkpoint.
    pub fn skip_reason(self, path: &Path) -> ReadWarning {
        let endings = ["sqlite", "sqlite.gz", "sqlite.zst"];
        let has_export = || endings.iter().any(|ending| path.with_extension(ending).exists());
        let advice = self.advice(&path.to_string_lossy());
        match self {
            Self::NsightSystemsReport if has_export() => {
                ReadWarning::Note("its export to SQLite is beside it".to_owned())
            }
            Self::Archive => ReadWarning::Note(advice),
            _ => ReadWarning::MayBeIncomplete(advice),
        }
    }
}

/// The tree is a JSON list of nodes, each with `children` and a `frame`. The children come first,
/// so the head of a deep tree has nothing but the openings of nodes.
fn is_proton_tree(magic: &[u8]) -> bool {
    const OPENING: &[u8] = br#"{"children":["#;
    const LEVELS_THAT_SUFFICE: usize = 4;
    let text = Vec::from_iter(magic.iter().copied().filter(|byte| !byte.is_ascii_whitespace()));
    let Some(nodes) = text.strip_prefix(b"[") else { return false };
    let levels = nodes.chunks(OPENING.len()).take_while(|&chunk| chunk == OPENING).count();
    let rest = &nodes[levels * OPENING.len()..];
    levels >= LEVELS_THAT_SUFFICE
        || rest.starts_with(br#"],"frame":{"#)
        || rest.starts_with(br#"{"frame":{"name":"#)
}

fn export_advice(name: &str) -> String {
    // The command must be one that the user can paste, so it never has a name that was shortened.
    let is_usable = text::file(name) == name && name.ends_with("rep");
    let report = if is_usable { name } else { "REPORT.nsys-rep" };
    let export = Path::new(report).with_extension("sqlite");
    let [export, report] = [&export.to_string_lossy(), report].map(text::shell_word);
    format!(
        "it is Nsight Systems' own report; read what this makes of it: \
         nsys export --type sqlite --output {export} {report}"
    )
}
