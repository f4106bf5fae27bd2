//! Finds the running processes that `--pid` and `--all` ask for.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gpufetto::command_line::reading::SnapshotPackets;
use gpufetto::command_line::recorder::ControlConnection;

use crate::cli::TargetArgs;
use crate::process::{
    ControlSockets, OsProcess, ProcessTable, Reachability, SnapshotRequest, take_snapshots,
};
use crate::{attach, say};

/// How long the targets watch themselves for a snapshot.
const WATCH: Duration = Duration::from_secs(1);

/// The running processes to record. The set can grow during the recording, as processes start.
#[derive(Clone, Default)]
pub struct Targets {
    /// The processes that `--pid` names. Their descendants are recorded too.
    roots: Vec<OsProcess>,
    /// Whether `--all` was given.
    takes_all: bool,
    /// Whether the processes of our own command are among the targets.
    takes_own_command: bool,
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
        let roots = table.get_all(&args.pid)?;
        let mut targets = Self { roots, takes_all: args.all, ..Self::default() };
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

    /// Returns `targets` together with the processes of our own command.
    pub fn with_own_command(targets: Option<Self>) -> Self {
        Self { takes_own_command: true, ..targets.unwrap_or_default() }
    }

    /// Returns the processes in `table` that belong to the targets.
    pub fn members<'a>(&'a self, table: &'a ProcessTable) -> impl Iterator<Item = &'a OsProcess> {
        let us = table.get(std::process::id());
        table.iter().filter(move |process| match us {
            // Unless they are dormant, those of our own command record without being asked.
            Some(us) if table.is_under(process, us) => self.takes_own_command && !process.is(us),
            _ => {
                self.roots.iter().any(|root| table.is_under(process, root))
                    || self.takes_all && process.is_ours()
            }
        })
    }

    /// Asks each target where it is. Returns nothing if the processes cannot be listed or asked.
    pub fn snapshots(&self, settings: &str) -> Vec<SnapshotPackets> {
        let request = SnapshotRequest { watch: WATCH, settings: settings.to_owned() };
        let taken = ProcessTable::read().and_then(|table| {
            let mut sockets = ControlSockets::default();
            let has_socket = |process: &&OsProcess| !sockets.of(process).is_empty();
            take_snapshots(&table, self.members(&table).filter(has_socket), &request)
        });
        taken
            .inspect_err(|error| say!("cannot ask for the job's stacks: {error}"))
            .unwrap_or_default()
    }

    /// Has the next [`Self::connect_to_new`] connect to all targets again.
    pub fn forget_connections(&mut self) {
        self.tried_sockets.clear();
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
    /// or with no roots, that is never so.
    pub fn have_ended(&self) -> bool {
        !self.takes_all && !self.roots.is_empty() && !self.roots.iter().any(OsProcess::is_running)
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
