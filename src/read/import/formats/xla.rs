//! What the events of XLA's profiler mean. JAX and TensorFlow both use it, and write the same
//! events to an `.xplane.pb` and to JSON in Chrome's format.
//!
//! The events have no categories. The name of a row says whether it is a stream, and details come
//! packed in text, as in `regs:16 grid:1,1,1 block:128,1,1`.

use std::num::NonZeroU64;

use crate::read::import::cache::BoundedCache;
use crate::read::import::document::launches;
use crate::read::import::document::model::{
    Document, EventKind, FileEvent, TrackIndex, WorkDetails,
};
use crate::read::import::document::store::{ArgsId, Scalar, SharedArgsId, Store, TextId};
use crate::read::import::interface::ReadWarning;
use crate::trace::activity::{Direction, LaunchConfig, Name, Role, WorkKind, category, operator};

pub const HOST_PLANE: &str = "/host:CPU";
pub const GPU_PLANE_PREFIX: &str = "/device:GPU:";

const CORRELATION: &str = "correlation_id";

/// These args differ from one event to the next.
pub const VARYING_ARGS: [&str; 8] = [
    CORRELATION,
    operator::XLA_SCOPE,
    "scope_range_id",
    "flow",
    "_p",
    "_c",
    "run_id",
    "k_work_ptr",
];

/// The JSON is an export for a viewer, which takes this many events and drops the later ones.
const MAX_EXPORTED_EVENTS: usize = 1_000_000;

/// What a host's or a device's name says about it.
#[derive(Clone, Copy)]
pub enum PlaneKind {
    Host,
    Gpu(u32),
    Other,
}

/// What the events on one track are.
#[derive(Clone, Copy)]
pub enum RowKind {
    Host,
    Stream(u64),
    /// The row sums up a GPU's streams, as "XLA Ops" does, or is a stream that has lost its name.
    /// In that case its tid is the stream's number.
    Summary {
        tid: u64,
    },
    Other,
}

/// Gives the events of one document their kinds, and caches what their names and shared args say.
#[derive(Default)]
pub struct EventInterpreter {
    work: BoundedCache<(TextId, TrackIndex, SharedArgsId), (EventKind, Option<TextId>)>,
    roles: BoundedCache<TextId, Role>,
}

/// Interprets a document in Chrome's format if XLA wrote it. Any other stays as it is.
pub fn interpret_json(document: &mut Document, store: &mut Store, warnings: &mut Vec<ReadWarning>) {
    let names = document.groups.values().map(|group| store.text(group.name.unwrap_or_default()));
    if !names.clone().any(|name| name.contains(HOST_PLANE) || name.contains(GPU_PLANE_PREFIX)) {
        return;
    }
    if document.events.len() >= MAX_EXPORTED_EVENTS {
        let limit = "XLA's JSON stops at a million events; read the .xplane.pb beside it";
        warnings.push(ReadWarning::MayBeIncomplete(limit.to_owned()));
    }
    let planes = Vec::from_iter(names.map(|name| PlaneKind::of(name)));
    let rows = Vec::from_iter((0..document.tracks.len() as u32).map(TrackIndex).map(|track| {
        let plane = planes[document.track(track).group.0 as usize];
        interpret_track(document, store, track, plane)
    }));
    let mut interpreter = EventInterpreter::default();
    for index in 0..document.events.len() {
        let event = document.events[index];
        if event.is_slice() {
            let row = rows[event.track.0 as usize];
            document.events[index] = interpreter.interpret(document, store, event, row);
        }
    }
    document.header.has_wall_clock = has_wall_clock(document);
}

/// Returns false if the times count from the start of the profile, as they do in the JSON.
pub fn has_wall_clock(document: &Document) -> bool {
    const TWO_YEARS: i64 = 1 << 56;
    document.header.base_time != 0 || document.events.iter().any(|event| event.start >= TWO_YEARS)
}

impl PlaneKind {
    pub fn of(name: &str) -> Self {
        match name.split_once(GPU_PLANE_PREFIX).and_then(|(_, rest)| leading_number(rest)) {
            Some(gpu) => Self::Gpu(gpu as u32),
            None if name.contains("/host:") => Self::Host,
            None => Self::Other,
        }
    }
}

/// Puts a GPU's track on that GPU, and returns what its events are.
pub fn interpret_track(
    document: &mut Document,
    store: &Store,
    track: TrackIndex,
    plane: PlaneKind,
) -> RowKind {
    let gpu = match plane {
        PlaneKind::Host => return RowKind::Host,
        PlaneKind::Other => return RowKind::Other,
        PlaneKind::Gpu(gpu) => gpu,
    };
    document.group_mut(document.track(track).group).has_gpu_events = true;
    let track = document.track_mut(track);
    track.gpu = gpu;
    let name = store.text(track.name.unwrap_or_default());
    match name.strip_prefix("Stream #").and_then(leading_number) {
        Some(stream) => RowKind::Stream(stream),
        None => RowKind::Summary { tid: store.text(track.tid).parse().unwrap_or(0) },
    }
}

fn leading_number(text: &str) -> Option<u64> {
    text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

impl EventInterpreter {
    /// Returns what a plain slice on such a row stands for.
    pub fn interpret(
        &mut self,
        document: &mut Document,
        store: &mut Store,
        slice: FileEvent,
        row: RowKind,
    ) -> FileEvent {
        match row {
            RowKind::Host => self.host_event(document, store, slice),
            RowKind::Stream(stream) => self.work(document, store, slice, stream),
            RowKind::Summary { tid } if store.arg(slice.args, CORRELATION).is_some() => {
                self.work(document, store, slice, tid)
            }
            RowKind::Summary { .. } => FileEvent { category: store.intern("gpu_summary"), ..slice },
            RowKind::Other => slice,
        }
    }

    /// An event with a correlation id is a call, one that starts with `$` is a Python call, and
    /// any other is a range.
    fn host_event(
        &mut self,
        document: &mut Document,
        store: &mut Store,
        mut event: FileEvent,
    ) -> FileEvent {
        let name = store.text(event.name).clone();
        let category = if let Some(id) = store.number_arg(event.args, CORRELATION) {
            event.kind = EventKind::Call(*self.roles.get_or_make(event.name, || Role::of(&name)));
            event.correlation = NonZeroU64::new(id);
            document.header.api = document.header.api.or(launches::api_of_function(&name));
            "runtime"
        } else if name.starts_with('$') {
            category::PYTHON_CALL
        } else {
            // Some exports put a step's number in its name too.
            let step = store.number_arg(event.args, operator::STEP_NUMBER);
            if let Some(plain) = step.and_then(|step| name.strip_suffix(&format!(" {step}"))) {
                event.name = store.intern(plain);
            }
            "user_annotation"
        };
        FileEvent { category: store.intern(category), ..event }
    }

    fn work(
        &mut self,
        document: &mut Document,
        store: &mut Store,
        mut event: FileEvent,
        stream: u64,
    ) -> FileEvent {
        let key = (event.name, event.track, event.args.shared);
        let &(kind, scope) = self.work.get_or_make(key, || {
            let details = work_details(store, &event, document.track(event.track).gpu, stream);
            let scope = scope_of(store, event.args);
            (document.add_work(details), scope.map(|scope| store.intern(&*scope)))
        });
        if let Some(scope) = scope {
            event.args = store.with_arg(event.args, operator::XLA_SCOPE, Scalar::Text(scope));
        }
        let correlation = store.number_arg(event.args, CORRELATION).and_then(NonZeroU64::new);
        FileEvent { kind, correlation, ..event }
    }
}

fn work_details(store: &Store, event: &FileEvent, gpu: u32, stream: u64) -> WorkDetails {
    let text = |name| store.text_arg(event.args, name);
    let name = store.text(event.name);
    let copy = || WorkKind::Copy(Direction::in_name(name));
    let (kind, packed) = match (text("memcpy_details"), text("memset_details")) {
        (None, None) if name.starts_with("Memcpy") => (copy(), None),
        (None, None) if name.starts_with("Memset") => (WorkKind::Fill, None),
        (None, None) => (WorkKind::Kernel, text("kernel_details")),
        (None, packed) => (WorkKind::Fill, packed),
        (packed, _) => (copy(), packed),
    };
    let detail =
        |key| packed?.split(' ').find_map(|pair| pair.strip_prefix(key)?.strip_prefix(':'));
    let sizes = |key| {
        let sizes = detail(key)?.split(',').map(|size| size.parse().ok());
        sizes.collect::<Option<Vec<u32>>>()?.try_into().ok()
    };
    let mut details = WorkDetails::new(kind, gpu, stream);
    if kind != WorkKind::Kernel {
        details.bytes = detail("size").or(detail("num_bytes")).and_then(|size| size.parse().ok());
    } else if let (Some(grid), Some(block)) = (sizes("grid"), sizes("block")) {
        let registers_per_thread = detail("regs").and_then(|count| count.parse().ok());
        details.launch =
            Some(LaunchConfig { grid, block, registers_per_thread, ..LaunchConfig::default() });
    }
    details
}

/// Returns the scope in which work was traced, or else its XLA operation. JAX has the scope in
/// `name`, and TensorFlow writes `scope/operation:Type` in `tf_op`.
fn scope_of(store: &Store, args: ArgsId) -> Option<Name> {
    let text = |name| store.text_arg(args, name).map(|text| &**text);
    let tf_op = text("tf_op").filter(|operation| !operation.starts_with("XlaModule"));
    let tf_scope = tf_op.and_then(|operation| Some(operation.rsplit_once(':')?.0));
    let mut scopes = [text("name"), tf_scope, text("hlo_op")].into_iter().flatten();
    scopes.find(|scope| !scope.is_empty()).map(Name::from)
}
