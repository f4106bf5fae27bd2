//! The process that a recording is of.

#[derive(Clone, Debug, Default)]
pub struct Process {
    pub pid: u32,
    /// With the rank in it. Empty if nothing is known.
    pub name: String,
    /// The name of the machine that it ran on, if the trace has several machines or inputs.
    pub host: Option<String>,
    pub rank: Option<u32>,
    pub labels: Vec<String>,
}

impl Process {
    /// What launchers put a rank in, the most telling first.
    pub const RANK_VARIABLES: [&str; 4] =
        ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"];
}
