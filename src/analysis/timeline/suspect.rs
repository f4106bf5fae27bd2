//! The words of each kind of finding.

use crate::analysis::short_names::ShortNames;
use crate::analysis::tables::range_tree::Node;
use crate::analysis::tables::rows::Tables;
use crate::analysis::timeline::attribution::{Suspect, Waste};
use crate::text;

/// The `kind` that programs rely on, how a sentence on the GPU's waiting ends, and what to try.
pub fn phrases(waste: Waste) -> (&'static str, &'static str, &'static str) {
    match waste {
        Waste::InputStall => (
            "input_stall",
            "for its input",
            "Give the DataLoader more workers, or make its samples cheaper to load.",
        ),
        Waste::HostStall => (
            "host_stall",
            "for long stretches of host code",
            "Move that code to another thread, or launch GPU work before it. Ranges and \
             `record --system` show what it is.",
        ),
        Waste::LaunchBound => (
            "launch_bound",
            "for the host to launch its kernels: the program is launch-bound",
            "Launch fewer, larger kernels: replay a CUDA graph, use torch.compile, or raise the batch size.",
        ),
        Waste::Synchronization => (
            "synchronization",
            "after synchronizations that drain it",
            "Keep values on the GPU, or read them less often: look for .item(), .cpu(), print \
             and `if` on a tensor.",
        ),
        Waste::PageableCopy => (
            "pageable_copy",
            "for copies that use pageable host memory",
            "Pin the memory (pin_memory=True), and copy with non_blocking=True on a stream of its own.",
        ),
        Waste::ExposedCopy => (
            "exposed_copy",
            "for copies that no kernel runs beside",
            "Copy on a stream of its own, a step ahead, or copy less.",
        ),
        Waste::Allocation => (
            "allocation",
            "for memory to be allocated and freed",
            "Reuse buffers, and do not empty the allocator's cache. In PyTorch, try \
             PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
        ),
        Waste::ModuleLoad => (
            "module_load",
            "for modules or graphs to be loaded",
            "Something is compiled again and again. Keep shapes the same from step to step, or pad them.",
        ),
        Waste::ExposedCommunication => (
            "exposed_communication",
            "while communication runs alone",
            "Overlap it with compute, send less or less often, and check whether one rank arrives late.",
        ),
        Waste::OtherProcess => (
            "other_process",
            "while another process has the GPU",
            "Give each process a GPU of its own, or share it through MPS.",
        ),
        Waste::HeldBack => (
            "held_back",
            "with a kernel launched that cannot start",
            "Look for a wait on another GPU or on a host function, and for a process that is not in the trace.",
        ),
    }
}

/// For a range it starts with " in", and it is empty for none.
pub fn describe(suspect: Suspect, tables: &Tables, names: &ShortNames) -> String {
    let (what, range) = match suspect {
        Suspect::Thread(thread) => {
            let name = tables.schedule.name(thread);
            let role = if name.starts_with("pt_data") { " (the DataLoader)" } else { "" };
            let name = if name.is_empty() { thread.0.to_string() } else { text::name(name) };
            return format!("the thread {name}{role}");
        }
        Suspect::Call { call_type, range } => {
            (text::name(&tables.call_types[call_type as usize].name), range)
        }
        Suspect::Work { work_type, range } => {
            (names.get(&tables.work_types[work_type as usize].name), range)
        }
        Suspect::Range(range) => (String::new(), range),
    };
    if range == Node::ROOT {
        what
    } else {
        format!("{what} in {}", text::path(&tables.ranges.path(range)))
    }
}
