//! A document's events as activity records.

use rustc_hash::FxHashMap;

use super::collective;
use super::document::{Class, Document, FileEvent};
use super::plan::Plan;
use super::store::{Scalar, Text};
use crate::trace::activity::{
    Activity, Arg, Args, Call, CorrelationId, Dependency, DeviceId, Direction, Fact, HostEvent,
    Interval, Launch, Name, Numbers, Place, Queue, Role, SharedArgs, Slice, StreamId, ThreadId,
    Timing, Work, WorkKind,
};

/// Args of work that we write ourselves, with the same meaning.
const MODELLED: [&str; 3] = ["device", "stream", "queue"];
/// Names that mean something else on our work, so the file's get a prefix.
const TAKEN: [&str; 8] =
    ["kind", "gpu", "direction", "range", "description", "upid", "context_id", "submission_id"];
const MAX_CACHED_ARGS: usize = 16 << 10;

pub struct Translator<'a> {
    document: &'a Document,
    plan: &'a Plan,
    /// Added to the document's times.
    shift: i64,
    /// The one GPU in use, if there is just one.
    pub only_device: Option<u32>,
    places: FxHashMap<u32, Place>,
    roles: FxHashMap<Text, Role>,
    shared_args: FxHashMap<u32, Option<SharedArgs>>,
    /// All that is the same for work of one name, category, track and set of shared args, and
    /// whether it is a collective.
    prototypes: FxHashMap<(Text, Text, u32, u32), (Work, bool)>,
}

impl<'a> Translator<'a> {
    pub fn new(document: &'a Document, plan: &'a Plan, shift: i64) -> Self {
        Self {
            document,
            plan,
            shift,
            only_device: None,
            places: FxHashMap::default(),
            roles: document.roles.clone(),
            shared_args: FxHashMap::default(),
            prototypes: FxHashMap::default(),
        }
    }

    pub fn time(&self, start: i64) -> u64 {
        start.saturating_add(self.shift).max(0).cast_unsigned()
    }

    #[inline]
    pub fn interval(&self, event: &FileEvent) -> Interval {
        let start = self.time(event.start);
        Interval::new(start, start.saturating_add(event.duration).min(i64::MAX as u64))
    }

    #[inline]
    pub fn translate(&mut self, index: u32, numbers: &mut Numbers, out: &mut impl FnMut(Activity)) {
        let document = self.document;
        let event = &self.document.events[index as usize];
        let time @ Interval { start, .. } = self.interval(event);
        if event.class.is_work() {
            return out(Activity::Work(self.work(event, time)));
        }
        let name = document.strings.get(event.name).clone();
        let category =
            (event.category != Text::EMPTY).then(|| document.strings.get(event.category).clone());
        let place = self.place(event, numbers, out);
        out(Activity::Host(match (event.class, place) {
            (Class::Call, Place::Thread(thread)) => {
                HostEvent::Call(Call { category, ..self.call(event, thread, time) })
            }
            (Class::Counter, _) => return self.counters(event, start, out),
            (Class::Instant, place) => HostEvent::Mark {
                place,
                time: start,
                name,
                category,
                args: self.args(event, |_| true),
            },
            (_, place) => {
                let flows =
                    document.flows.get(&index).map(|flows| flows[..].into()).unwrap_or_default();
                HostEvent::Slice(Slice {
                    place,
                    time,
                    name,
                    category,
                    args: self.args(event, |_| true),
                    flows,
                })
            }
        }));
    }

    /// The GPU that an event of a GPU's row is on.
    pub fn device(&self, event: &FileEvent) -> u32 {
        let pid = self.document.pid(event);
        self.document.number(event, "device").or_else(|| self.trailing_number(pid)).unwrap_or(0)
            as u32
    }

    /// The 7 of `7` or of `stream 7`.
    fn trailing_number(&self, text: Text) -> Option<u64> {
        self.document.strings.get(text).trim_end().rsplit(' ').next()?.parse().ok()
    }

    fn place(
        &mut self,
        event: &FileEvent,
        numbers: &mut Numbers,
        out: &mut impl FnMut(Activity),
    ) -> Place {
        let document = self.document;
        let track @ (pid, tid) = document.tracks[event.track as usize];
        let [pid_text, tid_text] = [pid, tid].map(|text| document.strings.get(text));
        if self.plan.gpu_pids.contains(&pid) {
            let what = if event.class == Class::Wait { "waits" } else { "annotations" };
            let device = DeviceId { api: self.plan.api, ordinal: self.device(event) };
            // A row with a name of its own is no stream's, whatever its number.
            if let Some(&name) = document.thread_names.get(&track)
                && !document.strings.get(name).starts_with("stream ")
            {
                return Place::Device(device, document.strings.get(name).clone());
            }
            let Some(number) = self.trailing_number(tid) else {
                return Place::Device(device, format!("Device {what}").into());
            };
            let stream = StreamId { api: device.api, scope: device.ordinal, number };
            return Place::Stream(device, stream, format!("Stream {number} {what}").into());
        }
        let place = self.places.entry(event.track).or_insert_with(|| {
            if !self.plan.processes.contains(&pid) {
                let row = match (&**pid_text, &**tid_text) {
                    ("" | "-1", _) | (_, "") => "Profiler".to_owned(),
                    (group, row) => format!("{group}: {row}"),
                };
                return Place::Process(row.into());
            }
            let thread = ThreadId(numbers.task(tid_text));
            let given = document.thread_names.get(&track);
            let given = given.map(|&name| without_id(document.strings.get(name), thread).into());
            let original = || {
                (*thread.0.to_string() != **tid_text).then(|| format!("thread {tid_text}").into())
            };
            given
                .or_else(original)
                .into_iter()
                .for_each(|name| out(Activity::Fact(Fact::ThreadName(thread, name))));
            Place::Thread(thread)
        });
        place.clone()
    }

    fn call(&mut self, event: &FileEvent, thread: ThreadId, time: Interval) -> Call {
        let api = self.plan.api;
        let name = self.document.strings.get(event.name);
        let role = *self.roles.entry(event.name).or_insert_with(|| Role::of(name));
        let id = self.document.correlation(event);
        let is_launch = |id| role == Role::Other && self.plan.unnamed_launches.contains(&id);
        let role = if id.is_some_and(is_launch) { Role::LaunchKernel } else { role };
        let whole_device = self.only_device.filter(|_| role == Role::SynchronizeDevice);
        let dependency = id.and_then(|id| self.plan.dependencies.get(&id).copied());
        Call {
            correlation: id.map(|id| CorrelationId::new(api, id)),
            dependency: dependency
                .or(whole_device.map(|context| Dependency::SynchronizeContext { api, context })),
            // The encoder writes a record's id by itself.
            args: self.args(event, |key| role != Role::RecordEvent || key != "correlation"),
            ..Call::new(name.clone(), role, thread, time)
        }
    }

    #[inline]
    fn work(&mut self, event: &FileEvent, time: Interval) -> Work {
        let document = self.document;
        let key = (event.name, event.category, event.track, event.args.shared);
        if !self.prototypes.contains_key(&key) {
            if self.prototypes.len() > MAX_CACHED_ARGS {
                self.prototypes.clear();
            }
            let work = self.prototype(event);
            let is_collective =
                event.class == Class::Kernel && collective::is_collective(&work.args);
            self.prototypes.insert(key, (work, is_collective));
        }
        let bytes =
            (event.class != Class::Kernel).then(|| document.number(event, "bytes")).flatten();
        let own = self.list(document.own_args(event), |key| key != "bytes" || bytes.is_none());
        let (mut work, is_collective) = self.prototypes[&key].clone();
        (work.time, work.bytes, work.args.own) = (time, bytes, own.collect());
        if is_collective && let Some(collective) = collective::from_kineto(&work.args) {
            collective.describe(&mut work);
        }
        work.correlation =
            document.correlation(event).map(|id| CorrelationId::new(self.plan.api, id));
        if self.plan.is_untimed(event) {
            work.timing = Timing::Untimed;
        }
        work
    }

    fn prototype(&self, event: &FileEvent) -> Work {
        let document = self.document;
        let api = self.plan.api;
        let name = if event.name == Text::EMPTY {
            "(unnamed)".into()
        } else {
            document.strings.get(event.name).clone()
        };
        let tid = document.tracks[event.track as usize].1;
        let number =
            document.number(event, "stream").or_else(|| self.trailing_number(tid)).unwrap_or(0);
        let ordinal = self.device(event);
        let is_kept = |key: &str| !MODELLED.contains(&key);
        let mut args = Vec::from_iter(self.list(document.shared_args(event), is_kept));
        for arg in args.iter_mut().filter(|arg| TAKEN.contains(&&*arg.name)) {
            arg.name = format!("source_{}", arg.name).into();
        }
        let kind = match event.class {
            Class::Copy => WorkKind::Copy(Direction::in_name(
                document.text(event, "direction").unwrap_or(&name),
            )),
            Class::Barrier => WorkKind::Barrier,
            Class::Fill => WorkKind::Fill,
            _ => {
                self.append_kernel_args(event, &name, &mut args);
                WorkKind::Kernel
            }
        };
        let stream = StreamId { api, scope: ordinal, number };
        Work {
            queue: document
                .number(event, "queue")
                .map_or(Queue::Unknown, |queue| Queue::Compute(queue as u32)),
            args: SharedArgs::from(args).into(),
            ..Work::new(kind, name, Interval::default(), DeviceId { api, ordinal }, stream)
        }
    }

    /// What Perfetto's optional GpuCompute plugin reads, beside the file's own args.
    fn append_kernel_args(&self, event: &FileEvent, name: &Name, args: &mut Vec<Arg>) {
        let document = self.document;
        if document.arg(event, "kernel_name").is_none() {
            args.push(Arg::new("kernel_name", name.clone()));
        }
        args.push(Arg::new("kernel_demangled_name", name.clone()));
        let sizes = |key| serde_json::from_str::<[u32; 3]>(document.text(event, key)?).ok();
        if let Some((grid, block)) = sizes("grid").zip(sizes("block")) {
            let registers_per_thread =
                document.number(event, "registers per thread").map(|count| count as u32);
            Launch { grid, block, registers_per_thread, ..Launch::default() }.append_args(args);
        }
    }

    fn counters(&self, event: &FileEvent, time: u64, out: &mut impl FnMut(Activity)) {
        let strings = &self.document.strings;
        for (key, value) in self.document.args(event) {
            let value = match value {
                Scalar::Bool(value) => f64::from(u8::from(value)),
                Scalar::Uint(value) => value as f64,
                Scalar::Negative(value) => value as f64,
                Scalar::Float(value) => value,
                Scalar::Text(text) => strings.get(text).parse().unwrap_or(f64::NAN),
            };
            let name = format!("{} {}", strings.get(event.name), strings.get(key));
            out(Activity::Host(HostEvent::Counter { time, name: name.trim().into(), value }));
        }
    }

    #[inline]
    fn args(&mut self, event: &FileEvent, keep_own: impl Fn(&str) -> bool) -> Args {
        if !self.shared_args.contains_key(&event.args.shared) {
            if self.shared_args.len() > MAX_CACHED_ARGS {
                self.shared_args.clear();
            }
            let shared =
                SharedArgs::from_iter(self.list(self.document.shared_args(event), |_| true));
            self.shared_args
                .insert(event.args.shared, Some(shared).filter(|args| !args.is_empty()));
        }
        let own = self.list(self.document.own_args(event), keep_own).collect();
        Args { shared: self.shared_args[&event.args.shared].clone(), own }
    }

    #[inline]
    fn list(
        &self,
        args: impl Iterator<Item = (Text, Scalar)>,
        keep: impl Fn(&str) -> bool,
    ) -> impl Iterator<Item = Arg> {
        let strings = &self.document.strings;
        let kept = args.filter(move |&(key, _)| keep(strings.get(key)));
        kept.map(|(key, value)| Arg { name: strings.get(key).clone(), value: strings.value(value) })
    }
}

/// Kineto calls a thread "thread 12 (python)", and the UI adds the 12 by itself.
fn without_id(name: &str, thread: ThreadId) -> &str {
    let inner = name.strip_prefix(&format!("thread {} (", thread.0));
    inner.and_then(|inner| inner.strip_suffix(')')).unwrap_or(name)
}
