//! A request for a session: who wants it, with which settings, and where its trace goes.

use std::sync::Arc;

use super::settings::Settings;
use crate::trace::activity::Notice;
use crate::trace::sink::Sink;
use crate::trace::sink::collector::DirectConnection;

/// The sink of a session. It is `Send` because sessions are not only started on the worker.
pub type LiveSink = Box<dyn Sink + Send>;

/// Who asked for a session. No two active sessions have the same owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SessionOwner {
    /// The `gpufetto record` that started the process.
    Collector,
    /// A `gpufetto record --pid` that called on the control socket.
    PidRequest { trace: u64 },
    /// A session of `traced`, which names it by the id of its data source instance.
    Traced { instance: u64 },
    /// The program itself, which called `record` and got this handle.
    Program { handle: u64 },
}

/// Everything that is needed to start a session.
pub struct SessionRequest {
    pub owner: SessionOwner,
    /// The id of the trace, which is the same for all processes that record into it.
    pub trace: u64,
    pub sink: LiveSink,
    /// This is `None` unless the trace goes to a `gpufetto record`.
    pub direct_connection: Option<Arc<DirectConnection>>,
    pub settings: Settings,
    /// Notices for the start of the trace, such as what was wrong with the settings.
    pub notices: Vec<Notice>,
    /// Whether the process that receives the trace numbers processes as this one does.
    pub shares_pid_namespace: bool,
}
