//! The thing in the program that some wasted time is blamed on.

use crate::analysis::short_names::ShortNames;
use crate::analysis::tables::call_tree::SourceLine;
use crate::analysis::tables::meanings::{Meaning, Meanings};
use crate::analysis::tables::range_tree::RangeNode;
use crate::analysis::tables::rows::{CallRow, ProcessRow, Tables, ThreadRow, WorkRow};
use crate::text;
use crate::trace::activity::{Interval, ThreadId};

/// A thread, a call, a range or some work, by its indexes in one set of tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Suspect {
    /// The launching thread slept until this thread woke it.
    Thread(ThreadId),
    Call {
        call_type: u32,
        range: RangeNode,
    },
    /// The host was in this range. It is the root if that is not known.
    Range(RangeNode),
    /// The host was in this function of Python or of the operating system.
    Function(u32),
    /// Samples show what the host did. It did so in this range, or in none.
    Sampled(RangeNode),
    /// This thread of the tables held the GIL for which the launching thread waited.
    GilHolder(u32),
    /// A compiler ran kernels of its own, to choose between them.
    Autotuning,
    /// The trace does not say what the host did. It did so in this range, or in none.
    Unrecorded(RangeNode),
    /// The tracing library reported this overhead, perhaps from within a call.
    Overhead {
        name: u32,
        call_type: Option<u32>,
        range: RangeNode,
    },
    Work {
        work_type: u32,
        range: RangeNode,
    },
}

/// A suspect in printable words, which outlive the tables and can be compared between ranks.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SuspectName {
    /// The thread, the function or the kernel. A range alone has none.
    pub subject: Option<String>,
    /// The ranges around it, as in "step > loss", or the function that the host was in.
    pub range: Option<String>,
    /// This is true for a thread or a range of PyTorch's DataLoader.
    pub is_data_loader: bool,
}

impl Suspect {
    pub fn of_call(call: &CallRow) -> Self {
        Self::Call { call_type: call.call_type, range: call.range }
    }

    pub fn of_work(work: &WorkRow) -> Self {
        Self::Work { work_type: work.work_type, range: work.range }
    }

    /// Returns each range and each call of a function in `process`, with its time and its thread.
    pub fn host_spans(process: &ProcessRow) -> impl Iterator<Item = (Interval, u32, Self)> {
        let ranges = process.ranges.iter().map(|row| (row.time, row.thread, Self::Range(row.node)));
        let functions = process.function_calls.iter();
        ranges.chain(functions.map(|row| (row.time, row.thread, Self::Function(row.function))))
    }

    /// Returns the same call or work with no regard to the range that it is in.
    pub fn anywhere(mut self) -> Self {
        if let Self::Call { range, .. } | Self::Work { range, .. } | Self::Overhead { range, .. } =
            &mut self
        {
            *range = RangeNode::ROOT;
        }
        self
    }

    /// Returns what the name of a range, a function or a thread means.
    pub fn own_meanings(self, tables: &Tables) -> Meanings {
        match self {
            Self::Range(range) => tables.ranges.own_meanings(range),
            Self::Function(function) => tables.functions[function as usize].meanings,
            Self::Thread(thread) if tables.schedule.name(thread).starts_with("pt_data") => {
                Meanings::from(Meaning::Loading) | Meaning::DataLoader.into()
            }
            _ => Meanings::default(),
        }
    }

    pub fn name(self, tables: &Tables, names: &ShortNames) -> SuspectName {
        let is_data_loader = self.own_meanings(tables).has(Meaning::DataLoader);
        let call_name = |call_type: u32| text::name(&tables.call_types[call_type as usize].name);
        let (subject, range) = match self {
            Self::Thread(thread) => {
                let name = tables.schedule.name(thread);
                let name = if name.is_empty() { thread.0.to_string() } else { text::name(name) };
                let role = if is_data_loader { " (the DataLoader)" } else { "" };
                (Some(format!("the thread {name}{role}")), RangeNode::ROOT)
            }
            Self::Autotuning => (Some("autotuning on the GPU".to_owned()), RangeNode::ROOT),
            Self::GilHolder(thread) => {
                let ThreadRow { id, name, .. } = &tables.threads[thread as usize];
                let name = name.as_ref().map(|name| format!(" ({})", text::name(name)));
                (Some(format!("the thread {}{}", id.0, name.unwrap_or_default())), RangeNode::ROOT)
            }
            Self::Function(function) => {
                let (name, function) = tables
                    .functions
                    .get_index(function as usize)
                    .expect("the tables made this index");
                let words =
                    function.source.as_ref().map_or_else(|| text::name(name), SourceLine::in_words);
                return SuspectName { subject: None, range: Some(words), is_data_loader };
            }
            Self::Call { call_type, range } => (Some(call_name(call_type)), range),
            Self::Overhead { name, call_type, range } => {
                let call = call_type.map(|call_type| format!(" inside {}", call_name(call_type)));
                let name = text::name(&tables.overhead_names[name as usize]);
                (Some(format!("`{name}`{}", call.unwrap_or_default())), range)
            }
            Self::Work { work_type, range } => {
                (Some(names.get(&tables.work_types[work_type as usize].name)), range)
            }
            Self::Range(range) | Self::Sampled(range) | Self::Unrecorded(range) => (None, range),
        };
        let path = tables.ranges.path(range);
        let range = if path.is_empty() { None } else { Some(text::range_path(&path)) };
        SuspectName { subject, range, is_data_loader }
    }
}

impl SuspectName {
    /// Returns words such as "cudaMalloc in step > loss", or "in step > loss" for a range alone.
    pub fn in_words(&self) -> String {
        match (&self.subject, &self.range) {
            (Some(subject), Some(range)) => format!("{subject} in {range}"),
            (Some(subject), None) => subject.clone(),
            (None, Some(range)) => format!("in {range}"),
            (None, None) => String::new(),
        }
    }
}
