//! What the program's threads write down, and how it becomes activity.

use std::sync::Arc;

use crate::os::memory::Class;
use crate::trace::activity::{
    Activity, Arg, Args, AutogradNode, Call, Collective, CorrelationId, Dependency, Fact,
    HostEvent, Interval, Name, NameCache, Nanos, Place, RangeId, Role, SharedArgs, Stack, ThreadId,
    demangle, name_from_bytes,
};

/// One function of a vendor's API.
#[derive(Debug)]
pub struct CallType {
    pub name: Name,
    pub role: Role,
}

#[derive(Debug)]
pub struct Operator {
    pub name: Name,
    pub args: Option<SharedArgs>,
}

/// A domain of ranges, which lives as long as the process.
pub type Domain = Option<&'static Name>;

/// What a thread stores. Only a payload's fields and collectives cost it an allocation.
#[derive(Debug)]
pub enum Entry {
    /// The first entry of every block.
    Thread {
        id: ThreadId,
        name: [u8; 16],
    },
    /// A piece of the name of the entry that follows.
    Text {
        len: u8,
        bytes: [u8; Entry::TEXT_BYTES],
    },
    Call {
        function: &'static CallType,
        time: Interval,
        correlation: CorrelationId,
        status: u32,
        is_captured: Option<bool>,
        dependency: Option<Dependency>,
        stack: Option<Stack>,
    },
    /// `number` is none for a range that nests on its thread.
    RangeBegin {
        time: Nanos,
        domain: Domain,
        number: Option<u64>,
        payload: Payload,
    },
    RangeEnd {
        time: Nanos,
        domain: Domain,
        number: Option<u64>,
        payload: Payload,
    },
    RangeGap(Gap),
    /// See [`RangeId::Scoped`].
    ScopeBegin {
        time: Nanos,
        number: u64,
    },
    /// The same, in one entry however long its name is.
    OperatorBegin {
        time: Nanos,
        number: u64,
        operator: Arc<Operator>,
    },
    ScopeEnd {
        time: Nanos,
        number: u64,
    },
    Mark {
        time: Nanos,
        domain: Domain,
        payload: Payload,
    },
    Counter {
        time: Nanos,
        value: f64,
    },
    GraphNode {
        time: Nanos,
        node: u64,
        original: Option<u64>,
        stack: Option<Stack>,
    },
    Forward {
        time: Nanos,
        node: AutogradNode,
        stack: Stack,
    },
    Backward {
        time: Nanos,
        node: Option<AutogradNode>,
        class: Class,
    },
    Collectives {
        time: Nanos,
        batch: Box<[Collective]>,
    },
}

/// What the program attached to a range or a mark.
#[derive(Debug)]
pub enum Payload {
    None,
    Number(f64),
    Fields(Box<[Arg]>),
}

/// See [`HostEvent::RangeGap`].
#[derive(Clone, Copy, Debug)]
pub struct Gap {
    pub time: Nanos,
    pub domain: Domain,
    pub ended: u32,
    pub begun: u32,
}

impl Gap {
    pub fn of_beginning(time: Nanos, domain: Domain) -> Self {
        Self { time, domain, ended: 0, begun: 1 }
    }
}

impl Entry {
    pub const TEXT_BYTES: usize = 64;

    pub fn text(piece: &[u8]) -> Self {
        let mut bytes = [0; Self::TEXT_BYTES];
        bytes[..piece.len()].copy_from_slice(piece);
        Self::Text { len: piece.len() as u8, bytes }
    }
}

#[derive(Default)]
pub struct Translator {
    text: Vec<u8>,
    names: NameCache,
    classes: NameCache,
}

impl Translator {
    pub fn translate(&mut self, thread: ThreadId, entry: &Entry) -> Option<Activity> {
        let event = match *entry {
            Entry::Thread { id, name } => {
                let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
                return Some(Activity::Fact(Fact::ThreadName(id, self.names.get(name))));
            }
            Entry::Text { len, bytes } => {
                self.text.extend_from_slice(&bytes[..len.into()]);
                return None;
            }
            Entry::Call {
                function,
                time,
                correlation,
                status,
                is_captured,
                dependency,
                ref stack,
            } => HostEvent::Call(Call {
                correlation: Some(correlation),
                status,
                dependency,
                is_captured,
                stack: stack.clone(),
                ..Call::new(function.name.clone(), function.role, thread, time)
            }),
            Entry::RangeBegin { time, domain, number, ref payload } => {
                let id = range_id(domain, number);
                let name = self.take_name();
                HostEvent::RangeBegin { thread, time, id, name, args: payload.args() }
            }
            Entry::RangeEnd { time, domain, number, ref payload } => {
                let (id, args) = (range_id(domain, number), payload.args());
                HostEvent::RangeEnd { thread, time, id, args }
            }
            Entry::RangeGap(Gap { time, domain, ended, begun }) => {
                HostEvent::RangeGap { thread, time, domain: domain.cloned(), ended, begun }
            }
            Entry::ScopeBegin { time, number } => {
                let (id, name) = (RangeId::Scoped { number }, self.take_name());
                HostEvent::RangeBegin { thread, time, id, name, args: Args::default() }
            }
            Entry::OperatorBegin { time, number, ref operator } => {
                let (id, name) = (RangeId::Scoped { number }, operator.name.clone());
                let args = operator.args.clone().map(Args::from).unwrap_or_default();
                HostEvent::RangeBegin { thread, time, id, name, args }
            }
            Entry::ScopeEnd { time, number } => {
                let (id, args) = (RangeId::Scoped { number }, Args::default());
                HostEvent::RangeEnd { thread, time, id, args }
            }
            Entry::Mark { time, domain, ref payload } => HostEvent::Mark {
                place: Place::Thread(thread),
                time,
                name: self.take_name(),
                category: domain.cloned(),
                args: payload.args(),
            },
            Entry::Counter { time, value } => {
                HostEvent::Counter { time, name: self.take_name(), value }
            }
            Entry::GraphNode { time, node, original, ref stack } => {
                HostEvent::GraphNode { thread, time, node, original, stack: stack.clone() }
            }
            Entry::Forward { time, node, ref stack } => {
                HostEvent::Forward { thread, time, node, stack: stack.clone() }
            }
            Entry::Backward { time, node, class } => {
                let name = self.classes.get_or_make(class.mangled_name(), node_name);
                HostEvent::Backward { thread, time, name, node }
            }
            Entry::Collectives { time, ref batch } => {
                HostEvent::Collectives { thread, time, batch: batch.clone() }
            }
        };
        Some(Activity::Host(event))
    }

    fn take_name(&mut self) -> Name {
        let name = self.names.get(&self.text);
        self.text.clear();
        name
    }
}

/// As PyTorch names it: `MmBackward0`, from `N5torch8autograd9generated11MmBackward0E`.
fn node_name(class: &[u8]) -> Name {
    let class = name_from_bytes(class);
    let name = demangle(&format!("_Z{class}")).unwrap_or(class);
    name.trim_start_matches("torch::autograd::").trim_start_matches("generated::").into()
}

fn range_id(domain: Domain, number: Option<u64>) -> RangeId {
    let domain = domain.cloned();
    match number {
        Some(number) => RangeId::Numbered { domain, number },
        None => RangeId::Nested { domain },
    }
}

impl Payload {
    fn args(&self) -> Args {
        match *self {
            Self::None => Args::default(),
            Self::Number(number) => vec![Arg::new("payload", number)].into(),
            Self::Fields(ref fields) => fields.to_vec().into(),
        }
    }
}
