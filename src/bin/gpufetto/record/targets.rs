//! Finds the running processes that `--pid` and `--all` ask for.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use gpufetto::command_line::recorder::ControlConnection;

use crate::cli::TargetArgs;
use crate::process::{ControlSockets, OsProcess, ProcessTable, Reachability};
use crate::{attach, say};

/// The running processes to record. The set can grow during the recording, as processes start.
pub struct Targets {
    /// The processes that `--pid` names. Their descendants are recorded too.
    roots: Vec<OsProcess>,
    /// Whether `--all` was given.
    takes_all: bool,
    /// Whether some process under the roots uses a GPU and cannot be recorded.
    pub has_unrecorded_target: bool,
    /// The pids and names of the control sockets that we have tried. A process that runs a new
    /// program gets a socket with a new name, so it is tried again.
    tried_sockets: BTreeSet<String>,
}

impl Targets {
    /// Finds the targets, or returns `None` if `args` names none. With `--attach` it also attaches,
    /// and gives `settings` to the library. Fails unless there is something to record under each
    /// pid.
    pub fn find(args: &TargetArgs, settings: &str) -> Result<Option<Self>> {
        if !args.names_any() {
            return Ok(None);
        }
        let table = ProcessTable::read().context("cannot list processes")?;
        let root =
            |&pid| table.get(pid).cloned().with_context(|| format!("there is no process {pid}"));
        let roots = args.pid.iter().map(root).collect::<Result<_>>()?;
        let mut targets = Self {
            roots,
            takes_all: args.all,
            has_unrecorded_target: false,
            tried_sockets: BTreeSet::new(),
        };
        for root in &targets.roots {
            let family = table.iter().filter(|process| table.is_under(process, root));
            let attach_settings = if args.attach { Some(settings) } else { None };
            targets.has_unrecorded_target |= prepare_family(root, family, attach_settings)?;
        }
        let mut sockets = ControlSockets::default();
        let answers = |process: &OsProcess| {
            matches!(process.reachability(&sockets.of(process)), Reachability::Reachable(_))
        };
        ensure!(
            !targets.roots.is_empty() || targets.members(&table).any(answers),
            "no process of yours is dormant; start jobs with `gpufetto run -- CMD`, or see \
             `gpufetto ps` for one to record with `--pid N --attach`"
        );
        Ok(Some(targets))
    }

    /// Returns the processes in `table` that belong to the targets.
    pub fn members<'a>(&'a self, table: &'a ProcessTable) -> impl Iterator<Item = &'a OsProcess> {
        let us = table.get(std::process::id());
        let is_wanted = |process: &&OsProcess| {
            self.roots.iter().any(|root| table.is_under(process, root))
                || self.takes_all && process.is_ours()
        };
        // The processes of our own command reach the collector without being asked.
        let is_under_us = move |process| us.is_some_and(|us| table.is_under(process, us));
        table.iter().filter(is_wanted).filter(move |process| !is_under_us(process))
    }

    /// Connects to the targets that we have not tried yet, and passes the pid and the connection of
    /// each one that answers to `on_answer`.
    pub fn connect_to_new(
        &mut self,
        mut on_answer: impl FnMut(u32, ControlConnection),
    ) -> Result<()> {
        let (table, mut sockets) = (ProcessTable::read()?, ControlSockets::default());
        // A stopped process cannot answer, so it is tried only once it has been resumed.
        let running = self.members(&table).filter(|process| !process.is_stopped());
        for process in Vec::from_iter(running.cloned()) {
            let mut names = sockets.of(&process);
            names.retain(|name| self.tried_sockets.insert(format!("{} {name}", process.pid)));
            if !names.is_empty()
                && let Reachability::Reachable(connection) = process.reachability(&names)
            {
                on_answer(process.pid, connection);
            }
        }
        Ok(())
    }

    /// Returns whether all the roots have ended, so that no new target can appear. With `--all`
    /// that is never so.
    pub fn have_ended(&self) -> bool {
        !self.takes_all && !self.roots.iter().any(OsProcess::is_running)
    }
}

/// Checks that `root` or one of its descendants, which together are `family`, can be recorded. If
/// `attach_settings` are given, it attaches to those that lack gpufetto.
///
/// Prints the processes that cannot be recorded, and returns whether there are any.
fn prepare_family<'a>(
    root: &OsProcess,
    family: impl Iterator<Item = &'a OsProcess>,
    attach_settings: Option<&str>,
) -> Result<bool> {
    let (mut sockets, mut problems) = (ControlSockets::default(), Vec::new());
    let (mut has_dormant, mut awaits_runtime) = (false, false);
    for process in family.filter(|process| process.pid != std::process::id()) {
        let problem = match (process.reachability(&sockets.of(process)), attach_settings) {
            (Reachability::Reachable(_), _) => None,
            (Reachability::WithoutGpufetto, Some(settings)) => {
                attach::attach(process, settings).err().map(|error| format!("{error:#}"))
            }
            (Reachability::WithoutGpufetto, None) => Some(NOT_DORMANT.to_owned()),
            (Reachability::Unreachable(why), _) => Some(why),
            (Reachability::AwaitingRuntime, _) => {
                awaits_runtime = true;
                continue;
            }
            (Reachability::WithoutGpu, _) => continue,
        };
        match problem {
            Some(why) => problems.push(format!("{} cannot be recorded: {why}", process.pid)),
            None => has_dormant = true,
        }
    }
    if has_dormant {
        problems.iter().for_each(|problem| say!("{problem}"));
    } else if !problems.is_empty() {
        bail!("{}", problems.join("\n"));
    } else if awaits_runtime {
        say!("{} has not started a GPU runtime yet, and is recorded once it does", root.pid);
    } else if root.mappings().is_err() {
        bail!("{} cannot be recorded: {}", root.pid, attach::why_forbidden(root));
    } else {
        bail!(
            "neither {} nor a process under it has started CUDA, HIP or Level Zero; `gpufetto ps` \
             lists those that have",
            root.pid
        );
    }
    Ok(!problems.is_empty())
}

const NOT_DORMANT: &str = "it was started without gpufetto. Add --attach to load gpufetto into \
    it, or start it with `gpufetto run -- CMD`";
