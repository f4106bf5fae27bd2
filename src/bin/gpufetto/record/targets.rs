//! The running processes that `--pid` and `--all` stand for.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use gpufetto::internal::sink::control::Call;

use crate::cli::TargetArgs;
use crate::process::{Process, Sockets, Standing, Table};
use crate::{attach, say};

pub struct Targets {
    /// With their descendants.
    roots: Vec<Process>,
    takes_all: bool,
    /// Whether some process under the roots uses a GPU, and cannot be recorded.
    pub has_left_out: bool,
    /// The sockets that have been called. A process that runs a new program has a new one.
    called: BTreeSet<String>,
}

impl Targets {
    /// Fails unless there is something to record under each pid, after attaching if that is wanted.
    /// `settings` are for the processes that are attached to.
    pub fn find(args: &TargetArgs, settings: &str) -> Result<Option<Self>> {
        if !args.names_any() {
            return Ok(None);
        }
        let table = Table::read().context("cannot list processes")?;
        let root =
            |&pid| table.get(pid).cloned().with_context(|| format!("there is no process {pid}"));
        let roots = args.pid.iter().map(root).collect::<Result<_>>()?;
        let mut targets =
            Self { roots, takes_all: args.all, has_left_out: false, called: BTreeSet::new() };
        for root in &targets.roots {
            let family = table.iter().filter(|process| table.is_under(process, root));
            targets.has_left_out |= prepare_family(root, family, args.attach.then_some(settings))?;
        }
        let mut sockets = Sockets::default();
        let answers = |it: &Process| matches!(it.standing(&sockets.of(it)), Standing::Answered(_));
        ensure!(
            !targets.roots.is_empty() || targets.members(&table).any(answers),
            "no process of yours is dormant; start jobs with `gpufetto run -- CMD`, or see \
             `gpufetto ps` for one to record with `--pid N --attach`"
        );
        Ok(Some(targets))
    }

    /// The processes that belong to the targets now.
    pub fn members<'a>(&'a self, table: &'a Table) -> impl Iterator<Item = &'a Process> {
        let us = table.get(std::process::id());
        let is_wanted = |process: &&Process| {
            self.roots.iter().any(|root| table.is_under(process, root))
                || self.takes_all && process.is_ours()
        };
        // Our own command's processes are recorded as such.
        table.iter().filter(is_wanted).filter(move |it| us.is_none_or(|us| !table.is_under(it, us)))
    }

    /// Calls those that have not been called, and hands each one that answers to `take`.
    pub fn call_new(&mut self, mut take: impl FnMut(u32, Call)) -> Result<()> {
        let (table, mut sockets) = (Table::read()?, Sockets::default());
        // One that is stopped gets its call once it has been resumed.
        let running = self.members(&table).filter(|process| !process.is_stopped());
        for process in Vec::from_iter(running.cloned()) {
            let mut names = sockets.of(&process);
            names.retain(|name| self.called.insert(format!("{} {name}", process.pid)));
            if !names.is_empty()
                && let Standing::Answered(call) = process.standing(&names)
            {
                take(process.pid, call);
            }
        }
        Ok(())
    }

    /// Whether no new process can turn up.
    pub fn have_ended(&self) -> bool {
        !self.takes_all && !self.roots.iter().any(Process::is_running)
    }
}

/// Attaches with `settings` if they are given, and says which processes will be left out. Returns
/// whether there are any.
fn prepare_family<'a>(
    root: &Process,
    family: impl Iterator<Item = &'a Process>,
    settings: Option<&str>,
) -> Result<bool> {
    let (mut sockets, mut problems) = (Sockets::default(), Vec::new());
    let (mut has_dormant, mut has_prepared) = (false, false);
    for process in family.filter(|process| process.pid != std::process::id()) {
        let problem = match (process.standing(&sockets.of(process)), settings) {
            (Standing::Answered(_), _) => None,
            (Standing::Untraced, Some(settings)) => {
                attach::attach(process, settings).err().map(|error| format!("{error:#}"))
            }
            (Standing::Untraced, None) => Some(NOT_DORMANT.to_owned()),
            (Standing::Unreachable(why), _) => Some(why),
            (standing @ (Standing::Prepared | Standing::Unrelated), _) => {
                has_prepared |= matches!(standing, Standing::Prepared);
                continue;
            }
        };
        has_dormant |= problem.is_none();
        problems.extend(problem.map(|why| format!("{} cannot be recorded: {why}", process.pid)));
    }
    if has_dormant {
        problems.iter().for_each(|problem| say!("{problem}"));
    } else if !problems.is_empty() {
        bail!("{}", problems.join("\n"));
    } else if has_prepared {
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
