//! What the process does for those who call on its control socket.

use std::sync::mpsc;

use super::environment;
use super::inbox::InboxSender;
use super::settings::{Author, Settings};
use super::worker::WorkerCommand;
use crate::trace::activity::Process;
use crate::trace::encode::Style;
use crate::trace::proto::collector::{Greeting, Order, SnapshotOrder};
use crate::trace::sink::control::{ControlHandler, PidRequest, SnapshotTaker};
use crate::tracer::intake;
use crate::tracer::snapshot::{self, WatchOptions};

/// Passes requests for recordings on to the worker. It takes snapshots without the worker, which
/// may be stuck in a vendor's library along with the job.
pub struct ControlRequests {
    pub commands: &'static InboxSender<WorkerCommand>,
    /// The settings from the environment.
    pub settings: &'static Settings,
    pub process: Process,
}

impl ControlHandler for ControlRequests {
    fn greeting(&self) -> Greeting {
        Greeting {
            refusal: None,
            is_recording: intake::recording().is_some(),
            rank: self.process.rank,
            was_attached: environment::was_attached(),
            knows_snapshots: true,
        }
    }

    fn start_recording(&self, request: PidRequest) {
        self.commands.send(WorkerCommand::RecordForPidRequest(Box::new(request)));
    }

    fn start_snapshot(&self, order: &Order) -> Box<dyn SnapshotTaker> {
        let mut settings = self.settings.clone();
        settings.apply(&order.settings, Author::Session);
        let commands = self.commands;
        let ask_for_launches = move || {
            let (reply, launches) = mpsc::channel();
            if intake::recording().is_some() {
                commands.send(WorkerCommand::ListUnfinishedLaunches(reply));
            }
            launches
        };
        let SnapshotOrder { pid, is_launcher } = order.snapshot.unwrap_or_default();
        snapshot::begin(WatchOptions {
            duration: order.duration_nanos(),
            process: Process { pid, ..self.process.clone() },
            is_launcher,
            style: Style { layout: settings.layout.unwrap_or_default(), rows: settings.rows },
            wants_stacks: settings.annotations.stacks,
            ask_for_launches: Some(Box::new(ask_for_launches)),
        })
    }
}
