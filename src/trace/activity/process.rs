//! The process that a recording is of.

/// What identifies a traced process to the reader of a trace.
#[derive(Clone, Debug, Default)]
pub struct Process {
    pub pid: u32,
    /// The name that is shown, which includes the rank. It is empty if nothing is known.
    pub name: String,
    /// The name of the machine that it ran on, if the trace has several machines or inputs.
    pub host: Option<String>,
    pub rank: Option<u32>,
    pub labels: Vec<String>,
}

impl Process {
    /// The environment variables in which launchers put a rank, with the most specific first.
    pub const RANK_VARIABLES: [&str; 4] =
        ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"];

    /// Returns whether this is no real process, but holds the notes that belong to a whole file.
    pub fn is_placeholder(&self) -> bool {
        self.pid == 0
    }
}
