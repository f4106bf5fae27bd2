//! Turns an export's CPU samples, Python samples and waits for the GIL into samples of the host.

use rusqlite::Statement;
use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::sampling::{CPU_FRAMES, Sampling};
use crate::read::import::database::columns::Columns;
use crate::read::import::database::lookup::{LookupTable, TextReader};
use crate::read::import::database::tables::Database;
use crate::trace::activity::{
    Callsites, Frame, HostSample, Interval, Name, Nanos, SampleStatus, Stack, ThreadId, ThreadState,
};

/// A shorter wait for the GIL only passes it from one thread to the next.
const MIN_GIL_WAIT: Nanos = 100_000;
/// An unresolved frame has only an address, which differs from run to run.
const UNNAMED: &str = "unnamed code";

/// One thread, by the export's id and by ours.
#[derive(Clone, Copy)]
pub struct SampledThread {
    pub global: i64,
    pub id: ThreadId,
}

/// The state of one pass over an export's samples, which come in order of time.
pub struct SampleReader<'a> {
    sampling: &'a Sampling,
    strings: LookupTable,
    texts: TextReader<'a>,
    cpu_frames: Option<Statement<'a>>,
    callsites: Callsites,
    /// The key is a `globalTid`.
    threads: FxHashMap<i64, ThreadProgress>,
    /// This has the last thread of each process that took the GIL, and until when it held it.
    gil_holders: FxHashMap<i64, (ThreadId, Nanos)>,
}

#[derive(Default)]
struct ThreadProgress {
    sampled_until: Nanos,
    waits_for_gil_until: Nanos,
}

/// The payload of a Python sample's mark.
#[derive(Deserialize)]
struct Payload {
    #[serde(rename = "Python Periodic Sampling")]
    sample: PythonSample,
}

#[derive(Deserialize)]
struct PythonSample {
    #[serde(rename = "Thread state", default)]
    state: serde_json::Value,
    /// The innermost frame comes first.
    #[serde(rename = "Frames", default)]
    frames: Vec<PythonFrame>,
}

/// The file and the function are ids of strings.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct PythonFrame {
    file: i64,
    function: i64,
    line: i64,
}

impl<'a> SampleReader<'a> {
    pub fn new(
        database: &'a Database,
        sampling: &'a Sampling,
        strings: LookupTable,
    ) -> rusqlite::Result<Self> {
        let cpu_frames = sampling.cpu_period.map(|_| database.connection.prepare(CPU_FRAMES));
        Ok(Self {
            sampling,
            strings,
            texts: TextReader::new(database)?,
            cpu_frames: cpu_frames.transpose()?,
            callsites: Callsites::default(),
            threads: FxHashMap::default(),
            gil_holders: FxHashMap::default(),
        })
    }

    /// Reads the sample's id and its state from `row`. Returns `None` if that makes no sense.
    pub fn cpu_sample(
        &mut self,
        thread: SampledThread,
        time: Interval,
        row: &mut Columns<'_>,
    ) -> Option<HostSample> {
        let (id, mut stack) = (row.number::<i64>()?, None::<Stack>);
        // These are the numbers of `ENUM_SAMPLING_THREAD_STATE`.
        let state = match row.number::<u8>() {
            Some(1) => Some(ThreadState::Running),
            Some(2) => Some(ThreadState::Sleeping),
            Some(3) => Some(ThreadState::InIo),
            _ => None,
        };
        let mut frames = self.cpu_frames.as_mut()?.query([id]).ok()?;
        while let Some(row) = frames.next().ok()? {
            let mut row = Columns::new(row, 0);
            let (symbol, module) = (row.number(), row.number());
            let is_unresolved = row.number::<u8>() == Some(1);
            let file = self.texts.get(self.strings, module)?;
            // Brackets mark the kernel, and the entries that say where a backtrace broke off.
            if file.starts_with('[') {
                continue;
            }
            let name = if is_unresolved { None } else { self.texts.get(self.strings, symbol) };
            let function = name.as_deref().map_or(UNNAMED, without_signature).into();
            let frame = Frame { file, function, line: 0 };
            if !is_unresolved || stack.as_ref().is_none_or(|caller| caller.frame != frame) {
                stack = Some(self.callsites.inside(stack.as_ref(), &frame));
            }
        }
        drop(frames);
        Some(self.sample(thread, time, stack, SampleStatus { state, ..SampleStatus::default() }))
    }

    /// Returns whether a Python sample is worth keeping. Beside the threads that the GPU may wait
    /// for, that is true of the one that keeps the GIL from them.
    pub fn matters(&self, thread: SampledThread, time: Nanos) -> bool {
        self.sampling.threads.contains(&thread.global)
            || self.gil_holder(thread, time) == Some(thread.id)
    }

    /// Returns `None` if `payload` is not what Nsight Systems writes.
    pub fn python_sample(
        &mut self,
        thread: SampledThread,
        time: Nanos,
        payload: &str,
    ) -> Option<HostSample> {
        let PythonSample { state, frames } = serde_json::from_str::<Payload>(payload).ok()?.sample;
        let mut stack = None;
        for PythonFrame { file, function, line } in frames.into_iter().rev() {
            let [file, function] = [file, function].map(|id| self.text(id));
            let frame =
                Frame { file: file?, function: function?, line: line.try_into().unwrap_or(0) };
            stack = Some(self.callsites.inside(stack.as_ref(), &frame));
        }
        let progress = self.threads.get(&thread.global);
        let status = SampleStatus {
            state: if state == "Running" { Some(ThreadState::Running) } else { None },
            gil_holder: self.gil_holder(thread, time),
            waits_for_gil: progress.is_some_and(|progress| time < progress.waits_for_gil_until),
            ..SampleStatus::default()
        };
        let time = Interval::new(time, time.saturating_add(self.sampling.python_period));
        Some(self.sample(thread, time, stack, status))
    }

    /// Follows a range of the GIL's. If the process has no Python samples to show a wait, the wait
    /// becomes a sample itself.
    pub fn gil_range(
        &mut self,
        thread: SampledThread,
        time: Interval,
        name: &str,
    ) -> Option<HostSample> {
        let process = thread.global >> 24;
        if name.starts_with("Holding GIL") {
            self.gil_holders.insert(process, (thread.id, time.end));
        }
        if !name.starts_with("Waiting for GIL") || !self.sampling.threads.contains(&thread.global) {
            return None;
        }
        self.threads.entry(thread.global).or_default().waits_for_gil_until = time.end;
        if self.sampling.python_processes.contains(&process) || time.duration() < MIN_GIL_WAIT {
            return None;
        }
        let gil_holder = self.gil_holder(thread, time.start);
        let status = SampleStatus { gil_holder, waits_for_gil: true, ..SampleStatus::default() };
        Some(self.sample(thread, time, None, status))
    }

    fn text(&mut self, id: i64) -> Option<Name> {
        self.texts.get(self.strings, Some(id))
    }

    fn gil_holder(&self, thread: SampledThread, time: Nanos) -> Option<ThreadId> {
        let &(holder, until) = self.gil_holders.get(&(thread.global >> 24))?;
        if time < until { Some(holder) } else { None }
    }

    /// Makes a sample of the part of `time` that the thread's earlier samples have left.
    fn sample(
        &mut self,
        thread: SampledThread,
        time: Interval,
        stack: Option<Stack>,
        status: SampleStatus,
    ) -> HostSample {
        let until = &mut self.threads.entry(thread.global).or_default().sampled_until;
        let time = Interval::new(time.start.max(*until), time.end.max(*until));
        *until = time.end;
        HostSample { thread: thread.id, time, stack, status }
    }
}

/// Returns a C++ function's name without its return type and its parameters. The start of a name
/// tells whose code it is.
fn without_signature(symbol: &str) -> &str {
    let (mut start, mut depth) = (0, 0_usize);
    for (index, byte) in symbol.bytes().enumerate() {
        let rest = &symbol.as_bytes()[index..];
        match byte {
            // An operator's name may have brackets and spaces of its own.
            b'o' if depth == 0 && rest.starts_with(b"operator") => break,
            b'(' if depth == 0 && !rest.starts_with(b"(anonymous") => break,
            b'<' | b'(' | b'{' | b'[' => depth += 1,
            b'>' | b')' | b'}' | b']' => depth = depth.saturating_sub(1),
            b' ' if depth == 0 => start = index + 1,
            _ => {}
        }
    }
    let name = &symbol[start..];
    let Some(inside) = name.trim_end_matches(" const").strip_suffix(')') else { return name };
    let mut depth = 1;
    let parameters = inside.bytes().rposition(|byte| {
        depth += i32::from(byte == b')') - i32::from(byte == b'(');
        depth == 0
    });
    &name[..parameters.unwrap_or(name.len())]
}
