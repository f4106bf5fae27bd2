//! The fixed-size entries that the program's threads write to the journal, and their conversion to
//! [`Activity`] records on the worker.

use std::sync::Arc;

use crate::os::memory::CppClass;
use crate::trace::activity::memory::{self, CacheTotals, MemoryChange, MemoryEvent};
use crate::trace::activity::{
    Activity, Api, Arg, Args, AutogradNode, Call, CollectiveBatch, CorrelationId, Dependency,
    DeviceId, Fact, HostEvent, Interval, Name, NameCache, Nanos, Place, RangeId, Role, SharedArgs,
    Slice, Stack, ThreadId, category, demangle, name_from_bytes,
};

/// One function of a vendor's API.
#[derive(Debug)]
pub struct CalledFunction {
    pub name: Name,
    pub role: Role,
}

/// A PyTorch operator's name and inputs. Calls with the same name and inputs share one of these.
#[derive(Debug)]
pub struct Operator {
    pub name: Name,
    pub args: Option<SharedArgs>,
}

/// The name of an NVTX domain, or `None` for the default domain. Ranges nest within their domain.
pub type Domain = Option<&'static Name>;

/// One slot of the journal. Most variants become the [`HostEvent`] of the same name.
///
/// Only a payload's fields, a batch of collectives and a `Memory` cost the writing thread an
/// allocation.
#[derive(Debug)]
pub enum JournalEntry {
    /// This is the first entry of every block, and says which thread writes the block.
    Thread {
        id: ThreadId,
        name: [u8; 16],
        /// When the thread began the block.
        since: Nanos,
    },
    /// A piece of the name of the entry that follows.
    Text {
        len: u8,
        bytes: [u8; JournalEntry::TEXT_BYTES],
    },
    Call {
        function: &'static CalledFunction,
        time: Interval,
        correlation: CorrelationId,
        status: u32,
        is_captured: Option<bool>,
        dependency: Option<Dependency>,
        stack: Option<Stack>,
    },
    /// A range begins. `number` is `None` for a range that nests on its thread.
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
    RangeGap(LostRangeEvents),
    /// A range with a `RangeId::Scoped` begins.
    ScopeBegin {
        time: Nanos,
        number: u64,
    },
    /// An operator begins. This is a `ScopeBegin` that needs no `Text` entries before it.
    OperatorBegin {
        time: Nanos,
        number: u64,
        operator: Arc<Operator>,
    },
    /// The range that a `ScopeBegin` or an `OperatorBegin` with this number began has ended.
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
        node: RunningNode,
    },
    Collectives {
        time: Nanos,
        batch: CollectiveBatch,
    },
    /// PyTorch's allocator handed out a block, or took one back. This is the one frequent kind of
    /// `Memory`, so it needs no box, and carries the `Backward` that would come before it.
    CachedBlock {
        time: Nanos,
        /// A `DeviceId` would make every entry larger, with its padding.
        api: Api,
        ordinal: u32,
        address: u64,
        bytes: i64,
        totals: CacheTotals,
        stack: Option<Stack>,
        node: Option<RunningNode>,
    },
    Memory {
        time: Nanos,
        stack: Option<Stack>,
        change: Box<MemoryChange>,
    },
    /// An allocator gave its cache back, and then found room for this many bytes.
    Retry {
        time: Interval,
        bytes: u64,
    },
}

const _: () = assert!(size_of::<JournalEntry>() <= 80);

/// The node of autograd's that a thread is running.
#[derive(Clone, Copy, Debug)]
pub struct RunningNode {
    /// A node with no forward operation, such as `AccumulateGrad`, has the highest sequence number.
    pub numbers: AutogradNode,
    pub class: CppClass,
}

/// What the program attached to a range or a mark.
#[derive(Debug)]
pub enum Payload {
    None,
    Number(f64),
    Fields(Box<[Arg]>),
}

/// Stands in for lost entries of a thread's nested ranges: `ended` of the open ranges had ended by
/// `time`, and `begun` others are open now. It becomes a [`HostEvent::RangeGap`].
#[derive(Clone, Copy, Debug)]
pub struct LostRangeEvents {
    pub time: Nanos,
    pub domain: Domain,
    pub ended: u32,
    pub begun: u32,
}

impl LostRangeEvents {
    /// Returns the gap that one lost beginning leaves.
    pub fn of_beginning(time: Nanos, domain: Domain) -> Self {
        Self { time, domain, ended: 0, begun: 1 }
    }
}

impl JournalEntry {
    pub const TEXT_BYTES: usize = 64;

    /// Returns when a block was begun, if this is its first entry.
    pub fn block_start(&self) -> Option<Nanos> {
        if let Self::Thread { since, .. } = *self { Some(since) } else { None }
    }

    pub fn text(piece: &[u8]) -> Self {
        let mut bytes = [0; Self::TEXT_BYTES];
        bytes[..piece.len()].copy_from_slice(piece);
        Self::Text { len: piece.len() as u8, bytes }
    }
}

/// Turns journal entries into records.
#[derive(Default)]
pub struct EntryDecoder {
    /// The name of the next entry, gathered from the `Text` entries before it.
    text: Vec<u8>,
    names: NameCache,
    classes: NameCache,
}

impl EntryDecoder {
    /// Calls `receive` with the records of an entry that `thread` wrote.
    pub fn decode(
        &mut self,
        thread: ThreadId,
        entry: &JournalEntry,
        mut receive: impl FnMut(Activity),
    ) {
        if let JournalEntry::CachedBlock { time, node: Some(node), .. } = *entry {
            receive(Activity::Host(self.backward(thread, time, node)));
        }
        if let Some(record) = self.record(thread, entry) {
            receive(record);
        }
    }

    fn backward(&mut self, thread: ThreadId, time: Nanos, running: RunningNode) -> HostEvent {
        let name = self.classes.get_or_make(running.class.mangled_name(), node_name);
        let node = Some(running.numbers).filter(|node| node.sequence != u64::MAX);
        HostEvent::Backward { thread, time, name, node }
    }

    /// Returns `None` for a piece of a name.
    fn record(&mut self, thread: ThreadId, entry: &JournalEntry) -> Option<Activity> {
        let event = match *entry {
            JournalEntry::Thread { id, name, .. } => {
                let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
                return Some(Activity::Fact(Fact::ThreadName(id, self.names.get(name))));
            }
            JournalEntry::Text { len, bytes } => {
                self.text.extend_from_slice(&bytes[..len.into()]);
                return None;
            }
            JournalEntry::Call {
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
            JournalEntry::RangeBegin { time, domain, number, ref payload } => {
                let id = range_id(domain, number);
                let name = self.take_name();
                HostEvent::RangeBegin { thread, time, id, name, args: payload.args() }
            }
            JournalEntry::RangeEnd { time, domain, number, ref payload } => {
                let (id, args) = (range_id(domain, number), payload.args());
                HostEvent::RangeEnd { thread, time, id, args }
            }
            JournalEntry::RangeGap(LostRangeEvents { time, domain, ended, begun }) => {
                HostEvent::RangeGap { thread, time, domain: domain.cloned(), ended, begun }
            }
            JournalEntry::ScopeBegin { time, number } => {
                let (id, name) = (RangeId::Scoped { number }, self.take_name());
                HostEvent::RangeBegin { thread, time, id, name, args: Args::default() }
            }
            JournalEntry::OperatorBegin { time, number, ref operator } => {
                let (id, name) = (RangeId::Scoped { number }, operator.name.clone());
                let args = operator.args.clone().map(Args::from).unwrap_or_default();
                HostEvent::RangeBegin { thread, time, id, name, args }
            }
            JournalEntry::ScopeEnd { time, number } => {
                let (id, args) = (RangeId::Scoped { number }, Args::default());
                HostEvent::RangeEnd { thread, time, id, args }
            }
            JournalEntry::Mark { time, domain, ref payload } => HostEvent::Mark {
                place: Place::Thread(thread),
                time,
                name: self.take_name(),
                category: domain.cloned(),
                args: payload.args(),
            },
            JournalEntry::Counter { time, value } => {
                HostEvent::Counter { time, name: self.take_name(), value }
            }
            JournalEntry::GraphNode { time, node, original, ref stack } => {
                HostEvent::GraphNode { thread, time, node, original, stack: stack.clone() }
            }
            JournalEntry::Forward { time, node, ref stack } => {
                HostEvent::Forward { thread, time, node, stack: stack.clone() }
            }
            JournalEntry::Backward { time, node } => self.backward(thread, time, node),
            JournalEntry::Collectives { time, ref batch } => {
                HostEvent::Collectives { thread, time, batch: batch.clone() }
            }
            JournalEntry::CachedBlock {
                time,
                api,
                ordinal,
                address,
                bytes,
                totals,
                ref stack,
                ..
            } => {
                let device = DeviceId { api, ordinal };
                let change = MemoryChange::Cached { device, address, bytes, totals };
                let (thread, stack) = (Some(thread), stack.clone());
                HostEvent::Memory(MemoryEvent { time, thread, stack, change })
            }
            JournalEntry::Memory { time, ref stack, ref change } => {
                let (thread, stack, change) = (Some(thread), stack.clone(), (**change).clone());
                HostEvent::Memory(MemoryEvent { time, thread, stack, change })
            }
            JournalEntry::Retry { time, bytes } => {
                let args = vec![Arg::new(memory::REQUESTED_BYTES, bytes)].into();
                let slice = Slice::new(Place::Thread(thread), time, memory::RETRY.into(), args);
                HostEvent::Slice(Slice {
                    category: Some(category::ALLOCATOR_RETRY.into()),
                    ..slice
                })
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

/// Returns PyTorch's name for an autograd node of this mangled class. For example, it returns
/// `MmBackward0` for `N5torch8autograd9generated11MmBackward0E`.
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
