//! Builds the traces of made-up ranks, whose collectives end together.

use std::collections::HashMap;

use serde_json::json;

use super::{Job, Lab};

pub struct Cluster {
    pub jobs: Vec<Job>,
    /// Older versions of PyTorch do not number their collectives.
    pub has_sequence_numbers: bool,
    counts: HashMap<Vec<u32>, u32>,
}

pub struct Collective {
    pub name: &'static str,
    pub floats: u64,
    /// How many microseconds it takes after the last rank has arrived.
    pub transfer: i64,
    /// None stands for all ranks.
    pub group: Option<Vec<u32>>,
    /// A rank of the group that never makes the call.
    pub absent: Option<u32>,
}

impl Collective {
    pub const ALL_REDUCE: Self =
        Self { name: "allreduce", floats: 250_000, transfer: 100, group: None, absent: None };
}

impl Cluster {
    pub fn new(size: u32) -> Self {
        let jobs = (0..size).map(Job::new).collect();
        Self { jobs, has_sequence_numbers: true, counts: HashMap::new() }
    }

    /// In each step, every rank runs `body`, and then they all-reduce.
    pub fn steps(self, count: u32, body: impl Fn(&mut Job, u32)) -> Self {
        self.steps_with(count, body, |cluster| cluster.collective(Collective::ALL_REDUCE))
    }

    pub fn steps_with(
        mut self,
        count: u32,
        body: impl Fn(&mut Job, u32),
        communicate: impl Fn(&mut Self),
    ) -> Self {
        for step in 0..count {
            let starts = Vec::from_iter(self.jobs.iter_mut().map(Job::enter));
            self.jobs.iter_mut().for_each(|job| body(job, step));
            communicate(&mut self);
            for (job, start) in self.jobs.iter_mut().zip(starts) {
                job.synchronize();
                job.leave("user_annotation", &format!("ProfilerStep#{step}"), start, json!({}));
            }
        }
        self
    }

    pub fn collective(&mut self, collective: Collective) {
        let Collective { name, floats, transfer, group, absent } = collective;
        let group = group.unwrap_or_else(|| self.jobs.iter().map(|job| job.rank).collect());
        let mut args = json!({
            "Collective name": name, "dtype": "Float", "Group size": group.len(),
            "In msg nelems": floats, "Out msg nelems": floats,
            "Process Group Name": group.len().to_string(),
            "Process Group Ranks": format!("{group:?}"),
        });
        let count = self.counts.entry(group.clone()).or_default();
        if self.has_sequence_numbers {
            args["Seq"] = json!(count);
        }
        *count += 1;

        let takes_part = |job: &&mut Job| group.contains(&job.rank) && Some(job.rank) != absent;
        let jobs = Vec::from_iter(self.jobs.iter_mut().filter(takes_part));
        let end = jobs.iter().map(|job| job.next_start()).max().unwrap() + transfer;
        for job in jobs {
            job.launch_with("ncclDevKernel_Generic", end - job.next_start(), args.clone());
        }
    }

    /// Writes a file for each rank into the folder `job`.
    pub fn save(&self, lab: &Lab) {
        let has_samples = self.jobs.iter().any(Job::has_samples);
        for job in &self.jobs {
            job.save(lab, &format!("job/rank{}", job.rank), has_samples);
        }
    }
}
