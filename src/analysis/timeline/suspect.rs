//! The thing in the program that some wasted time is blamed on.

use crate::analysis::short_names::ShortNames;
use crate::analysis::tables::range_tree::RangeNode;
use crate::analysis::tables::rows::{CallRow, Tables, WorkRow};
use crate::text;
use crate::trace::activity::ThreadId;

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
    /// The ranges around it, as in "step > loss".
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

    pub fn name(self, tables: &Tables, names: &ShortNames) -> SuspectName {
        let (subject, range) = match self {
            Self::Thread(thread) => return thread_name(thread, tables),
            Self::Call { call_type, range } => {
                (Some(text::name(&tables.call_types[call_type as usize].name)), range)
            }
            Self::Work { work_type, range } => {
                (Some(names.get(&tables.work_types[work_type as usize].name)), range)
            }
            Self::Range(range) => (None, range),
        };
        let path = tables.ranges.path(range);
        SuspectName {
            subject,
            range: if path.is_empty() { None } else { Some(text::range_path(&path)) },
            is_data_loader: path.iter().any(|name| name.contains("DataLoader")),
        }
    }
}

fn thread_name(thread: ThreadId, tables: &Tables) -> SuspectName {
    let name = tables.schedule.name(thread);
    let is_data_loader = name.starts_with("pt_data");
    let name = if name.is_empty() { thread.0.to_string() } else { text::name(name) };
    let role = if is_data_loader { " (the DataLoader)" } else { "" };
    SuspectName { subject: Some(format!("the thread {name}{role}")), range: None, is_data_loader }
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

/// Returns whether a range of this name is one in which a program loads its input.
pub fn is_loading_range(name: &str) -> bool {
    const PARTS: [&str; 5] = ["dataload", "loaddata", "loadbatch", "getbatch", "nextbatch"];
    let letters: String = name.to_ascii_lowercase().matches(char::is_alphabetic).collect();
    matches!(&*letters, "data" | "load" | "input")
        || PARTS.iter().any(|part| letters.contains(part))
}
