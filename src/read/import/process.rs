//! Names and numbers an imported process so that it differs from those of other inputs.

use crate::trace::activity::{Numbers, Process};

/// What a file says about one of its processes.
#[derive(Default)]
pub struct ProcessDescription<'a> {
    /// This is spelled as in the file, and is empty if the file has no pid.
    pub pid: String,
    pub name: Option<&'a str>,
    pub rank: Option<u32>,
    pub host: Option<&'a str>,
    pub labels: Vec<String>,
}

impl ProcessDescription<'_> {
    /// Adds the rank to the name, or `input_label` if there is no rank. If another input has taken
    /// the pid, the process gets a new one and keeps the file's as a label.
    pub fn into_process(self, input_label: Option<&str>, numbers: &mut Numbers) -> Process {
        let Self { pid: file_pid, name, rank, host, mut labels } = self;
        let name = match (name, input_label, rank) {
            (Some(name), Some(label), None) => format!("{name} ({label})"),
            (None, Some(label), None) => label.to_owned(),
            (name, ..) => name.unwrap_or_default().to_owned(),
        };
        let pid = numbers.task(&file_pid);
        if !file_pid.is_empty() && pid.to_string() != file_pid {
            labels.push(format!("pid {file_pid}"));
        }
        let mut process = Process { pid, name, host: host.map(str::to_owned), rank: None, labels };
        process.set_rank(rank);
        process
    }
}
