//! The two ways of being CUPTI's client: alone, or as one of several subscribers.

use super::cupti::{Cupti, CuptiError, Subscriber};
use super::sharing::{self, SharedKindSwitch, SharedSubscription};
use super::{buffers, call_state, callbacks, clock};
use crate::os;
use crate::trace::activity::Nanos;
use crate::tracer::backend::{CollectionSettings, HostCalls};

/// This `CUpti_ActivityThreadIdType` makes records carry the kernel's thread ids.
const SYSTEM_THREAD_IDS: u32 = 1;

/// Our connection to CUPTI. It hides whether CUPTI's older, global functions are used, or those
/// that take a subscriber.
pub struct Client {
    cupti: &'static Cupti,
    mode: ClientMode,
    /// The type of thread id that CUPTI used before we changed it. It is restored for the next
    /// tool.
    earlier_thread_id_type: Option<u32>,
}

/// Whether we have CUPTI to ourselves, or share it.
enum ClientMode {
    /// We use CUPTI's global functions, and subscribe only if we need callbacks. Another tool can
    /// take the records over at any time.
    Sole(Option<Subscriber>),
    /// We are one of several subscribers, each with its own records.
    Shared(SharedSubscription),
}

/// Switches a client's kinds of records. The program's threads can use it without the [`Client`].
#[derive(Clone, Copy)]
pub enum KindSwitch {
    Sole(&'static Cupti),
    Shared(SharedKindSwitch),
}

impl KindSwitch {
    pub fn set(self, kind: u32, on: bool) -> Result<(), CuptiError> {
        match self {
            Self::Sole(cupti) => cupti.switch_kind(kind, on),
            Self::Shared(switch) => switch.set(kind, on),
        }
    }
}

impl Client {
    pub fn sole(cupti: &'static Cupti) -> Self {
        Self { cupti, mode: ClientMode::Sole(None), earlier_thread_id_type: None }
    }

    /// Subscribes as one of several clients. Returns `None` if CUPTI is too old for that, or if
    /// some tool has used it as a sole client.
    pub fn shared(cupti: &'static Cupti) -> Option<Self> {
        let api = cupti.shared_api.as_ref()?;
        let subscription = SharedSubscription::new(cupti, api, callbacks::on_callback).ok()?;
        call_state::begin_subscription();
        Some(Self { cupti, mode: ClientMode::Shared(subscription), earlier_thread_id_type: None })
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.mode, ClientMode::Shared(_))
    }

    pub fn subscriber(&self) -> Option<Subscriber> {
        match &self.mode {
            ClientMode::Sole(subscriber) => *subscriber,
            ClientMode::Shared(subscription) => Some(subscription.subscriber),
        }
    }

    /// Subscribes, if the session needs that, and gives CUPTI our clock.
    pub fn prepare(&mut self, collection: &CollectionSettings) -> Result<(), CuptiError> {
        let cupti = self.cupti;
        let ClientMode::Sole(subscriber) = &mut self.mode else { return Ok(()) };
        if collection.host_calls == HostCalls::Records {
            self.stop_callbacks()?;
            let earlier = cupti.replace_thread_id_type(SYSTEM_THREAD_IDS)?;
            self.earlier_thread_id_type.get_or_insert(earlier);
        } else if subscriber.is_none() {
            call_state::begin_subscription();
            *subscriber = Some(cupti.subscribe(callbacks::on_callback)?);
        }
        clock::register(cupti)
    }

    /// Registers a sole client's buffer callbacks, which replace those of any other tool. A shared
    /// subscription keeps its own for as long as it lasts.
    pub fn register_buffers(&self) -> Result<(), CuptiError> {
        match &self.mode {
            ClientMode::Sole(_) => {
                self.cupti.register_buffers(buffers::on_request, buffers::on_complete)
            }
            ClientMode::Shared(_) => Ok(()),
        }
    }

    /// Asks for whole graphs if `wanted`, and returns whether graphs are traced whole. If CUPTI is
    /// shared, another tool may already have decided that.
    pub fn negotiate_whole_graphs(&self, wanted: bool) -> bool {
        match &self.mode {
            ClientMode::Sole(_) => wanted,
            ClientMode::Shared(subscription) => subscription.negotiate_whole_graphs(wanted),
        }
    }

    pub fn kind_switch(&self) -> KindSwitch {
        match &self.mode {
            ClientMode::Sole(_) => KindSwitch::Sole(self.cupti),
            ClientMode::Shared(subscription) => KindSwitch::Shared(subscription.kind_switch()),
        }
    }

    pub fn switch_event_timestamps(&self, on: bool) -> Result<(), String> {
        match &self.mode {
            ClientMode::Sole(_) => self.cupti.switch_event_timestamps(on),
            ClientMode::Shared(subscription) => {
                subscription.switch_event_timestamps(on).map_err(|error| error.to_string())
            }
        }
    }

    pub fn dropped_records(&self) -> Result<u64, CuptiError> {
        match &self.mode {
            ClientMode::Sole(_) => self.cupti.dropped_records(),
            ClientMode::Shared(subscription) => subscription.dropped_records(),
        }
    }

    /// Returns how far the records' clock is ahead of the trace's.
    pub fn clock_lead(&self) -> Nanos {
        match &self.mode {
            ClientMode::Sole(_) => clock::lead(),
            ClientMode::Shared(subscription) if subscription.has_our_clock => 0,
            ClientMode::Shared(_) => os::clock::wall_lead(),
        }
    }

    /// Returns whether another tool has displaced us, by registering its own clock or by finalizing
    /// CUPTI.
    pub fn is_displaced(&self) -> bool {
        match &self.mode {
            ClientMode::Sole(_) => self.cupti.timestamp().is_ok() && !clock::is_in_use(self.cupti),
            ClientMode::Shared(subscription) => subscription.is_invalidated(),
        }
    }

    /// Switches our callbacks off, and leaves the records on.
    pub fn stop_callbacks(&mut self) -> Result<(), CuptiError> {
        match &mut self.mode {
            ClientMode::Sole(subscriber) => {
                subscriber.take().map_or(Ok(()), |subscriber| self.cupti.unsubscribe(subscriber))
            }
            ClientMode::Shared(subscription) if subscription.is_invalidated() => Ok(()),
            ClientMode::Shared(subscription) => subscription.stop_callbacks(),
        }
    }

    /// Restores the setting that we changed, and ends a shared subscription. The callbacks and the
    /// records must already be off.
    pub fn leave(self) -> Result<(), CuptiError> {
        if let Some(earlier) = self.earlier_thread_id_type
            && !self.is_displaced()
        {
            self.cupti.replace_thread_id_type(earlier)?;
        }
        match self.mode {
            ClientMode::Sole(_) => Ok(()),
            ClientMode::Shared(subscription) => subscription.end(),
        }
    }

    /// Calls [`Self::leave`], and then finalizes CUPTI unless that would end another tool's
    /// recording.
    pub fn finalize(self) -> Result<(), String> {
        let (cupti, was_shared) = (self.cupti, self.is_shared());
        self.leave().map_err(|error| error.to_string())?;
        if was_shared && !sharing::has_no_subscriber(cupti) {
            return Err("another tool is recording with it".to_owned());
        }
        cupti.finalize().map_err(|error| error.to_string())
    }
}
