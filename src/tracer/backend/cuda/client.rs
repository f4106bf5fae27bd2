//! The two ways of being CUPTI's client: alone, or as one of several subscribers.

use super::cupti::{Cupti, Error, Subscriber};
use super::sharing::{self, Subscription};
use super::{buffers, callbacks, clock, traffic};
use crate::os;
use crate::trace::activity::Nanos;
use crate::tracer::backend::{Collection, HostCalls};

const SYSTEM_THREAD_IDS: u32 = 1;

pub struct Client {
    cupti: &'static Cupti,
    role: Role,
    /// What CUPTI is set back to for the next tool, if we have changed it.
    earlier_thread_id_type: Option<u32>,
}

enum Role {
    /// Only callbacks need the subscriber. Another tool can take the records over at any time.
    Sole(Option<Subscriber>),
    Shared(Subscription),
}

impl Client {
    pub fn sole(cupti: &'static Cupti) -> Self {
        Self { cupti, role: Role::Sole(None), earlier_thread_id_type: None }
    }

    /// None if CUPTI is too old, or some tool has used it in the other way.
    pub fn shared(cupti: &'static Cupti) -> Option<Self> {
        let api = cupti.shared_api.as_ref()?;
        let subscription = Subscription::new(cupti, api, callbacks::on_callback).ok()?;
        traffic::begin_watch();
        Some(Self { cupti, role: Role::Shared(subscription), earlier_thread_id_type: None })
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.role, Role::Shared(_))
    }

    pub fn subscriber(&self) -> Option<Subscriber> {
        match &self.role {
            Role::Sole(subscriber) => *subscriber,
            Role::Shared(subscription) => Some(subscription.subscriber),
        }
    }

    /// Subscribes, if the session needs that, and gives CUPTI our clock.
    pub fn prepare(&mut self, collection: &Collection) -> Result<(), Error> {
        let cupti = self.cupti;
        let Role::Sole(subscriber) = &mut self.role else { return Ok(()) };
        if collection.host_calls == HostCalls::Records {
            self.stop_callbacks()?;
            let earlier = cupti.replace_thread_id_type(SYSTEM_THREAD_IDS)?;
            self.earlier_thread_id_type.get_or_insert(earlier);
        } else if subscriber.is_none() {
            traffic::begin_watch();
            *subscriber = Some(cupti.subscribe(callbacks::on_callback)?);
        }
        clock::register(cupti)
    }

    /// Takes the buffers back from any other tool. A subscription has its own throughout.
    pub fn register_buffers(&self) -> Result<(), Error> {
        match &self.role {
            Role::Sole(_) => self.cupti.register_buffers(buffers::on_request, buffers::on_complete),
            Role::Shared(_) => Ok(()),
        }
    }

    /// Returns whether graphs are traced whole, which another tool may have decided.
    pub fn settle_whole_graphs(&self, wanted: bool) -> bool {
        match &self.role {
            Role::Sole(_) => wanted,
            Role::Shared(subscription) => subscription.settle_whole_graphs(wanted),
        }
    }

    pub fn switch_kind(&self, kind: u32, on: bool) -> Result<(), Error> {
        match &self.role {
            Role::Sole(_) => self.cupti.switch_kind(kind, on),
            Role::Shared(subscription) => subscription.switch_kind(kind, on),
        }
    }

    pub fn switch_event_timestamps(&self, on: bool) -> Result<(), String> {
        match &self.role {
            Role::Sole(_) => self.cupti.switch_event_timestamps(on),
            Role::Shared(it) => it.switch_event_timestamps(on).map_err(|error| error.to_string()),
        }
    }

    pub fn dropped_records(&self) -> Result<u64, Error> {
        match &self.role {
            Role::Sole(_) => self.cupti.dropped_records(),
            Role::Shared(subscription) => subscription.dropped_records(),
        }
    }

    /// How far the records' clock is ahead of ours.
    pub fn clock_lead(&self) -> Nanos {
        match &self.role {
            Role::Sole(_) => clock::lead(),
            Role::Shared(subscription) if subscription.has_our_clock => 0,
            Role::Shared(_) => os::clock::wall_lead(),
        }
    }

    /// Whether another tool has brought its own clock, or has finalized CUPTI.
    pub fn is_ousted(&self) -> bool {
        match &self.role {
            Role::Sole(_) => self.cupti.timestamp().is_ok() && !clock::is_in_use(self.cupti),
            Role::Shared(subscription) => subscription.is_void(),
        }
    }

    /// Leaves records on.
    pub fn stop_callbacks(&mut self) -> Result<(), Error> {
        match &mut self.role {
            Role::Sole(subscriber) => {
                subscriber.take().map_or(Ok(()), |it| self.cupti.unsubscribe(it))
            }
            Role::Shared(subscription) if subscription.is_void() => Ok(()),
            Role::Shared(subscription) => subscription.stop_callbacks(),
        }
    }

    /// For a client whose callbacks and records are off.
    pub fn leave(self) -> Result<(), Error> {
        if let Some(earlier) = self.earlier_thread_id_type.filter(|_| !self.is_ousted()) {
            self.cupti.replace_thread_id_type(earlier)?;
        }
        match self.role {
            Role::Sole(_) => Ok(()),
            Role::Shared(subscription) => subscription.end(),
        }
    }

    /// Leaves, and finalizes CUPTI unless that would end another tool's recording.
    pub fn finalize(self) -> Result<(), String> {
        let (cupti, was_shared) = (self.cupti, self.is_shared());
        self.leave().map_err(|error| error.to_string())?;
        if was_shared && !sharing::has_no_subscriber(cupti) {
            return Err("another tool is recording with it".to_owned());
        }
        cupti.finalize().map_err(|error| error.to_string())
    }
}
