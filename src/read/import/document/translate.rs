//! Turns a document's events into activity records.

use rustc_hash::FxHashMap;

use super::feed_order::FeedOrder;
use super::model::{
    Document, EventKind, FileEvent, FileTrack, GpuTrackKind, TrackIndex, WorkDetails,
};
use super::store::{ArgsId, Scalar, SharedArgsId, Store, TextId};
use crate::read::import::cache::BoundedCache;
use crate::read::import::interface::RecordReceiver;
use crate::read::import::time_shift::TimeShift;
use crate::trace::activity::memory::MemoryEvent;
use crate::trace::activity::{
    Activity, Api, Arg, Args, Call, CorrelationId, Dependency, DeviceId, FULL_NAME, Fact,
    HostEvent, Interval, LaunchConfig, Name, Nanos, Numbers, Place, Role, SharedArgs, Slice,
    StreamId, ThreadId, Timing, Work, WorkKind, source_line,
};

/// The encoder writes these args of work from its typed fields, so the file's are left out.
const TYPED_ARGS: [&str; 3] = ["device", "stream", "queue"];
/// These names mean something else on our work, so the file's args get a prefix.
const RESERVED_ARGS: [&str; 9] = [
    "kind",
    "gpu",
    "direction",
    "range",
    "description",
    "upid",
    "context_id",
    "submission_id",
    source_line::ARG,
];
/// A name that is repeated in the titles of many tracks is cut to this many characters there.
const MAX_PREFIX_CHARS: usize = 256;

/// Translates the events of one document, and caches what many of them have in common.
pub struct EventTranslator<'a> {
    document: &'a Document,
    store: &'a Store,
    order: &'a FeedOrder,
    pub api: Api,
    pub shift: TimeShift,
    /// If the trace uses just one GPU, a device-wide synchronize must have waited for that one.
    only_gpu: Option<u32>,
    /// The key is a track, and whether the place is for the waits on it.
    places: FxHashMap<(TrackIndex, bool), Place>,
    host_args: BoundedCache<SharedArgsId, Option<SharedArgs>>,
    work_args: BoundedCache<WorkArgsKey, (Name, SharedArgs)>,
}

/// Everything that the name and the shared args of a piece of work depend on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct WorkArgsKey {
    name: TextId,
    args: SharedArgsId,
    is_kernel: bool,
    symbol: Option<TextId>,
    launch: Option<LaunchConfig>,
}

impl<'a> EventTranslator<'a> {
    pub fn new(
        document: &'a Document,
        store: &'a Store,
        order: &'a FeedOrder,
        shift: TimeShift,
    ) -> Self {
        let gpus = &order.processes[0].gpus;
        Self {
            document,
            store,
            order,
            api: document.header.api.unwrap_or(Api::Cuda),
            shift,
            only_gpu: if gpus.len() == 1 { gpus.first().copied() } else { None },
            places: FxHashMap::default(),
            host_args: BoundedCache::default(),
            work_args: BoundedCache::default(),
        }
    }

    #[inline]
    pub fn interval(&self, event: &FileEvent) -> Interval {
        let start = self.shift.apply(event.start);
        Interval::new(start, start.saturating_add(event.duration).min(i64::MAX as u64))
    }

    /// Pushes the records for the event at `index`.
    #[inline]
    pub fn translate(
        &mut self,
        index: u32,
        numbers: &mut Numbers,
        receiver: &mut dyn RecordReceiver,
    ) {
        let event = self.document.event(index);
        let time = self.interval(event);
        if let EventKind::Work(work) = event.kind {
            return receiver.push(Activity::Work(self.work(event, self.document.work(work), time)));
        }
        let name = self.store.text(event.name).clone();
        let category = match event.category {
            TextId::EMPTY => None,
            category => Some(self.store.text(category).clone()),
        };
        let host_event = match (event.kind, self.place(event, numbers, receiver)) {
            (EventKind::Counter, _) => return self.push_counters(event, time.start, receiver),
            (EventKind::Call(role), Place::Thread(thread)) => HostEvent::Call(Call {
                category,
                correlation: self.correlation(event),
                dependency: self.dependency(event, role),
                // The encoder writes the correlation id of a call that records an event.
                args: self
                    .args(event.args, |name| role != Role::RecordEvent || name != "correlation"),
                ..Call::new(name, role, thread, time)
            }),
            (EventKind::Instant, place) => {
                if let (Some(change), &Place::Thread(thread)) =
                    (self.document.memory_changes.get(&index).cloned(), &place)
                {
                    let event =
                        MemoryEvent { time: time.start, thread: Some(thread), stack: None, change };
                    receiver.push(Activity::Host(HostEvent::Memory(event)));
                }
                let args = self.args(event.args, |_| true);
                HostEvent::Mark { place, time: time.start, name, category, args }
            }
            (_, place) => {
                let flows = self.document.flows.get(&index);
                let flows = flows.map(|flows| flows[..].into()).unwrap_or_default();
                let args = self.args(event.args, |_| true);
                HostEvent::Slice(Slice { place, time, name, category, args, flows })
            }
        };
        receiver.push(Activity::Host(host_event));
    }

    #[inline]
    fn correlation(&self, event: &FileEvent) -> Option<CorrelationId> {
        event.correlation.map(|id| CorrelationId::new(self.api, id.get()))
    }

    #[inline]
    fn dependency(&self, call: &FileEvent, role: Role) -> Option<Dependency> {
        let known = call.correlation.and_then(|id| self.document.dependencies.get(&id.get()));
        if known.is_none() && role == Role::SynchronizeDevice {
            return Some(Dependency::SynchronizeContext { api: self.api, context: self.only_gpu? });
        }
        known.copied()
    }

    /// Returns where an event other than work is drawn. A thread is named when it is first seen.
    #[inline]
    fn place(
        &mut self,
        event: &FileEvent,
        numbers: &mut Numbers,
        receiver: &mut dyn RecordReceiver,
    ) -> Place {
        let is_wait = event.kind == EventKind::Wait;
        if let Some(place) = self.places.get(&(event.track, is_wait)) {
            return place.clone();
        }
        let track = self.document.track(event.track);
        let place = if self.order.is_gpu(track.group) {
            self.place_on_gpu(track, is_wait)
        } else if self.order.process_of(track.group).is_some() {
            let thread = ThreadId(numbers.task(self.store.text(track.tid)));
            if let Some(name) = self.thread_name(track, thread) {
                receiver.push(Activity::Fact(Fact::ThreadName(thread, name)));
            }
            Place::Thread(thread)
        } else {
            let pid = self.document.group(track.group).pid;
            Place::Process(match [pid, track.tid].map(|id| &**self.store.text(id)) {
                ["" | "-1", _] | [_, ""] => "Profiler".into(),
                [group, row] => format!("{group:.MAX_PREFIX_CHARS$}: {row}").into(),
            })
        };
        self.places.insert((event.track, is_wait), place.clone());
        place
    }

    fn place_on_gpu(&self, track: &FileTrack, is_wait: bool) -> Place {
        let contents = if is_wait { "waits" } else { "annotations" };
        let device = DeviceId { api: self.api, ordinal: track.gpu };
        match track.gpu_row {
            GpuTrackKind::Named(name) => Place::Device(device, self.store.text(name).clone()),
            GpuTrackKind::WholeGpu => Place::Device(device, format!("Device {contents}").into()),
            GpuTrackKind::BesideStream(number) => {
                let stream = StreamId { api: self.api, scope: track.gpu, number };
                Place::Stream(device, stream, format!("Stream {number} {contents}").into())
            }
        }
    }

    /// The UI adds a thread's id to its name, so the name need show the file's tid only if the
    /// thread has been renumbered.
    fn thread_name(&self, track: &FileTrack, thread: ThreadId) -> Option<Name> {
        let tid = self.store.text(track.tid);
        let text = |id| self.store.text(id).clone();
        if *thread.0.to_string() == **tid {
            track.name_without_tid.or(track.name).map(text)
        } else {
            Some(track.name.map_or_else(|| format!("thread {tid}").into(), text))
        }
    }

    #[inline]
    fn work(&mut self, event: &FileEvent, details: &WorkDetails, time: Interval) -> Work {
        let store = self.store;
        let &WorkDetails { kind, device, stream, queue, bytes, launch, symbol, collective } =
            details;
        let is_kernel = kind == WorkKind::Kernel;
        let key =
            WorkArgsKey { name: event.name, args: event.args.shared, is_kernel, symbol, launch };
        let (name, shared) =
            self.work_args.get_or_make(key, || name_and_shared_args(store, key)).clone();
        // The encoder writes the typed size under the name `bytes`.
        let own = own_args(store, event.args, |name| bytes.is_none() || name != "bytes");
        let stream = StreamId { api: self.api, scope: device, number: stream };
        let mut work = Work {
            kind,
            name,
            time,
            timing: if self.order.is_untimed(event) { Timing::Untimed } else { Timing::Measured },
            correlation: self.correlation(event),
            device: DeviceId { api: self.api, ordinal: device },
            context: device,
            stream,
            queue,
            graph: None,
            bytes,
            args: Args { shared: Some(shared), own },
        };
        if let Some(collective) = collective {
            self.document.collective(collective).describe(&mut work);
        }
        work
    }

    fn push_counters(&self, event: &FileEvent, time: Nanos, receiver: &mut dyn RecordReceiver) {
        let prefix = self.store.text(event.name);
        for (key, value) in self.store.args(event.args) {
            let value = match value {
                Scalar::Bool(value) => f64::from(u8::from(value)),
                Scalar::Uint(value) => value as f64,
                Scalar::Negative(value) => value as f64,
                Scalar::Float(value) => value,
                Scalar::Text(text) => self.store.text(text).parse().unwrap_or(f64::NAN),
            };
            let name = format!("{prefix:.MAX_PREFIX_CHARS$} {}", self.store.text(key));
            let name = name.trim().into();
            receiver.push(Activity::Host(HostEvent::Counter { time, name, value }));
        }
    }

    /// Returns the args of an event other than work. `keep_own` chooses among its own args.
    #[inline]
    fn args(&mut self, args: ArgsId, keep_own: impl Fn(&str) -> bool) -> Args {
        let store = self.store;
        let shared = self.host_args.get_or_make(args.shared, || {
            let shared = store.shared_args(args.shared).map(|arg| store.unpack(arg));
            Some(SharedArgs::from_iter(shared)).filter(|args| !args.is_empty())
        });
        Args { shared: shared.clone(), own: own_args(store, args, keep_own) }
    }
}

#[inline]
fn own_args(store: &Store, args: ArgsId, keep: impl Fn(&str) -> bool) -> Box<[Arg]> {
    let kept = store.own_args(args).filter(|&(name, _)| keep(store.text(name)));
    // Counting first spares the allocator from growing and shrinking the list of every event.
    let mut list = Vec::with_capacity(kept.clone().count());
    list.extend(kept.map(|arg| store.unpack(arg)));
    list.into()
}

fn name_and_shared_args(store: &Store, key: WorkArgsKey) -> (Name, SharedArgs) {
    let name = match key.name {
        TextId::EMPTY => "(unnamed)".into(),
        name => store.text(name).clone(),
    };
    let mut args = Vec::from_iter(store.shared_args(key.args).map(|arg| store.unpack(arg)));
    args.retain(|arg| !TYPED_ARGS.contains(&&*arg.name));
    for arg in args.iter_mut().filter(|arg| RESERVED_ARGS.contains(&&*arg.name)) {
        arg.name = format!("source_{}", arg.name).into();
    }
    // Perfetto's optional GpuCompute plugin reads these args of a kernel.
    if key.is_kernel {
        if !args.iter().any(|arg| *arg.name == *"kernel_name") {
            let symbol = key.symbol.map_or(&name, |symbol| store.text(symbol));
            args.push(Arg::new("kernel_name", symbol.clone()));
        }
        args.push(Arg::new(FULL_NAME, name.clone()));
        if let Some(launch) = key.launch {
            launch.append_args(&mut args);
        }
    }
    (name, args.into())
}
