//! The version of rocprofiler-sdk, which is not that of ROCm. `docs/amd.md` has a table of both.

use std::fmt;
use std::path::Path;

/// The SDK's major, minor and patch versions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SdkVersion(pub u32, pub u32, pub u32);

impl SdkVersion {
    /// Reads the form that the SDK gives a tool, which is 10000 × major + 100 × minor + patch.
    pub fn from_number(number: u32) -> Self {
        Self(number / 10_000, number / 100 % 100, number % 100)
    }

    /// Reads the version from the name of the file that `path` leads to, such as
    /// `librocprofiler-sdk.so.1.3.5`. The names in wheels do not have all of it.
    pub fn in_file_name(path: &Path) -> Option<Self> {
        let file = path.canonicalize().ok()?;
        let (_, version) = file.file_name()?.to_str()?.split_once(".so.")?;
        let mut parts = version.split('.').map(|part| part.parse().ok());
        Some(Self(parts.next()??, parts.next()??, parts.next()??))
    }

    /// Returns whether the SDK's structs have the layouts of ROCm 7, which ROCm 10 keeps.
    pub fn has_rocm_7_layouts(self) -> bool {
        self >= Self(1, 0, 0)
    }

    pub fn reports_rccl(self) -> bool {
        self >= Self(0, 5, 0)
    }
}

impl fmt::Display for SdkVersion {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}.{}", self.0, self.1, self.2)
    }
}
