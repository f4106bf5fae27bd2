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

    /// Changes the rank, also where the name ends in it.
    pub fn set_rank(&mut self, rank: Option<u32>) {
        if rank == self.rank {
            return;
        }
        let program = match self.rank {
            Some(old) if self.name == format!("rank {old}") => "",
            Some(old) => self.name.strip_suffix(&format!(" (rank {old})")).unwrap_or(&self.name),
            None => &self.name,
        };
        self.name = match rank {
            Some(rank) if program.is_empty() => format!("rank {rank}"),
            Some(rank) => format!("{program} (rank {rank})"),
            None => program.to_owned(),
        };
        self.rank = rank;
    }

    /// Returns whether this is no real process, but holds the notes that belong to a whole file.
    pub fn is_placeholder(&self) -> bool {
        self.pid == 0
    }
}
