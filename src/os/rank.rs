//! Works out a process's rank from its environment.
//!
//! A launcher such as Slurm gives a rank to the process that it starts. If that process starts
//! workers, as `mp.spawn`, Lightning and vLLM do, each of them inherits the variable. So a variable
//! counts only if no other process of the same program has it too. A worker that is left without a
//! rank goes by its pid, until the analysis finds its rank in its communicator.

use std::fs;
use std::path::PathBuf;

use super::process::files_mapped_in;
use crate::trace::activity::Process;

/// This bounds the walk up a process's ancestors, in which a reused pid could form a cycle.
const MAX_ANCESTORS: usize = 16;
/// A process maps one of these once it has started CUDA, HIP or Level Zero.
const GPU_DEVICES: [&str; 3] = ["/dev/nvidia", "/dev/kfd", "/dev/dri/"];

/// An environment variable that holds a number.
#[derive(Clone, Copy)]
struct Variable {
    name: &'static str,
    value: u32,
}

/// The folder of a process in `/proc`.
#[derive(Clone, Copy, PartialEq, Eq)]
struct ProcFolder(u32);

pub fn of_this_process() -> Option<u32> {
    // `/proc` may be that of an outer pid namespace, which has another pid for us.
    let pid = fs::read_link("/proc/self").ok().and_then(|pid| pid.to_str()?.parse().ok());
    of_process(pid.unwrap_or(0), own_variable)
}

/// Returns the rank that this process's launcher gave out, even if it was to one of its ancestors.
pub fn from_launcher() -> Option<u32> {
    Some(launchers_variable(&own_variable)?.value)
}

/// Returns the rank of the process `pid`, whose variables `environment` looks up.
pub fn of_process(pid: u32, environment: impl Fn(&str) -> Option<String>) -> Option<u32> {
    let (process, rank) = (ProcFolder(pid), launchers_variable(&environment));
    let local_rank = Variable::read("LOCAL_RANK", &environment);
    if let Some(rank) = rank
        && !is_shared(process, rank, local_rank)
    {
        return Some(rank.value);
    }
    // An inherited rank numbers the nodes. On the first node, the local rank is the rank.
    let (node, local_rank) = (Variable::read("NODE_RANK", &environment).or(rank)?, local_rank?);
    if node.value != 0 || is_shared(process, local_rank, None) {
        return None;
    }
    Some(local_rank.value)
}

fn own_variable(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

fn launchers_variable(environment: &impl Fn(&str) -> Option<String>) -> Option<Variable> {
    Process::RANK_VARIABLES.into_iter().find_map(|name| Variable::read(name, environment))
}

/// Returns whether another worker has `variable` too. This goes up the ancestors that passed it on.
/// One that only wraps the program, such as a shell, is no worker.
fn is_shared(process: ProcFolder, variable: Variable, local_rank: Option<Variable>) -> bool {
    let Some(program) = process.executable() else { return false };
    let runs_program = |other: ProcFolder| other.executable().as_ref() == Some(&program);
    let mut child = process;
    for _ in 0..MAX_ANCESTORS {
        let Some(parent) = child.parent() else { break };
        let has_twin = || {
            let mut siblings = parent.children().into_iter().filter(|&sibling| sibling != child);
            siblings.any(|sibling| runs_program(sibling) && sibling.may_have(variable))
        };
        if !parent.may_have(variable) {
            // A program may have set the variable after its start, and then started workers.
            return runs_program(parent) && has_twin();
        }
        // Lightning's first worker starts the others, before it starts its GPU.
        let has_numbered_us = local_rank.is_some_and(|it| it.value > 0 && !parent.may_have(it));
        if has_twin() || runs_program(parent) && (has_numbered_us || parent.uses_gpu()) {
            return true;
        }
        child = parent;
    }
    false
}

impl Variable {
    fn read(name: &'static str, environment: &impl Fn(&str) -> Option<String>) -> Option<Self> {
        Some(Self { name, value: environment(name)?.parse().ok()? })
    }
}

impl ProcFolder {
    fn path(self, name: &str) -> String {
        format!("/proc/{}/{name}", self.0)
    }

    fn executable(self) -> Option<PathBuf> {
        fs::read_link(self.path("exe")).ok()
    }

    fn parent(self) -> Option<Self> {
        let stat = fs::read(self.path("stat")).ok()?;
        // The fields follow the program's name, which may itself contain spaces and parentheses.
        let stat = String::from_utf8_lossy(&stat);
        Some(Self(stat.rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()?))
    }

    fn children(self) -> Vec<Self> {
        let mut children = Vec::new();
        for thread in fs::read_dir(self.path("task")).into_iter().flatten().flatten() {
            let pids = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            children.extend(pids.split_whitespace().filter_map(|pid| pid.parse().ok()).map(Self));
        }
        children
    }

    /// Returns whether the process started with `variable`, or has wiped the variables that it
    /// started with. vLLM's workers do that, by setting their titles.
    fn may_have(self, variable: Variable) -> bool {
        let Ok(variables) = fs::read(self.path("environ")) else { return false };
        let entry = format!("{}={}", variable.name, variable.value);
        let is_wiped = !variables.is_empty() && !variables.contains(&b'=');
        is_wiped || variables.split(|&byte| byte == 0).any(|other| other == entry.as_bytes())
    }

    fn uses_gpu(self) -> bool {
        let is_device = |file: &PathBuf| {
            GPU_DEVICES.iter().any(|device| file.to_string_lossy().contains(device))
        };
        files_mapped_in(self.0).iter().any(is_device)
    }
}
