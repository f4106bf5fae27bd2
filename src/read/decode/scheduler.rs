//! Reads the scheduler's events in a trace that `traced` wrote, in their plain and their compact
//! form.

use rustc_hash::FxHashMap;

use super::file::FileDecoder;
use super::limits::cost;
use super::packet::Packet;
use super::wire::{Decoded, FieldReader, each, pick};
use crate::trace::activity::{Scheduling, ThreadId, ThreadState};
use crate::trace::proto::field::{
    compact_sched, ftrace_event, ftrace_event_bundle, process, process_tree,
    sched_switch_ftrace_event as switch, sched_waking_ftrace_event as waking,
    task_newtask_ftrace_event as creation, thread, trace_packet,
};

/// The thread that a CPU runs when it has nothing to do.
const IDLE: u32 = 0;
/// The kernel's flags for an event from a hard or a soft interrupt.
const IN_INTERRUPT: u64 = 0x08 | 0x10;
/// `traced` lists at most 64 threads' names in one compact bundle. Any beyond this are left out.
const MAX_COMPACT_NAMES: usize = 64 << 10;

/// Reads the scheduler's events of one machine.
#[derive(Default)]
pub struct SchedulerDecoder {
    /// The thread that each CPU last switched to.
    running: FxHashMap<u64, u32>,
}

/// A context switch on one CPU.
struct Switch<'a> {
    stamp: u64,
    previous_state: u64,
    next: u32,
    next_name: &'a [u8],
}

impl SchedulerDecoder {
    /// Reads a packet that is on no sequence of ours, if it is about threads or their scheduling.
    pub fn read(&mut self, packet: &Packet<'_>, file: &mut FileDecoder<'_>) -> Decoded {
        match packet.payload {
            (trace_packet::FTRACE_EVENTS, bundle) => self.read_ftrace(bundle, file),
            (trace_packet::PROCESS_TREE, tree) => read_process_tree(tree, file),
            _ => Ok(()),
        }
    }

    fn read_ftrace(&mut self, bundle: &[u8], file: &mut FileDecoder<'_>) -> Decoded {
        use ftrace_event::{
            COMMON_FLAGS, PID, SCHED_SWITCH, SCHED_WAKING, TASK_NEWTASK, TIMESTAMP,
        };
        let [cpu, compact] =
            pick(bundle, [ftrace_event_bundle::CPU, ftrace_event_bundle::COMPACT_SCHED])?;
        each(bundle, ftrace_event_bundle::EVENT, |event| {
            let fields = [TIMESTAMP, PID, COMMON_FLAGS, SCHED_SWITCH, SCHED_WAKING, TASK_NEWTASK];
            let [stamp, pid, flags, switched, woken, created] = pick(event.bytes, fields)?;
            if switched.is_present() {
                let fields =
                    [switch::PREV_PID, switch::PREV_STATE, switch::NEXT_PID, switch::NEXT_COMM];
                let [previous, state, next, name] = pick(switched.bytes, fields)?;
                let previous = previous.value as u32;
                let running = self.running.insert(cpu.value, previous);
                file.contents.scheduling_gaps +=
                    u64::from(running.is_some_and(|tid| tid != previous));
                let switch = Switch {
                    stamp: stamp.value,
                    previous_state: state.value,
                    next: next.value as u32,
                    next_name: name.bytes,
                };
                self.switch(cpu.value, &switch, file)?;
            } else if woken.is_present() || created.is_present() {
                let [thread] = if woken.is_present() {
                    pick(woken.bytes, [waking::PID])?
                } else {
                    pick(created.bytes, [creation::PID])?
                };
                wake(stamp.value, thread.value as u32, pid.value as u32, flags.value, file)?;
            }
            Ok(())
        })?;
        self.read_compact(cpu.value, compact.bytes, file)
    }

    /// Reads the compact form, which is columns of numbers. There, a waking does not say which
    /// thread did it, so that is taken from the switch before it.
    fn read_compact(&mut self, cpu: u64, compact: &[u8], file: &mut FileDecoder<'_>) -> Decoded {
        use compact_sched::*;
        let mut names = Vec::new();
        each(compact, INTERN_TABLE, |name| {
            if names.len() < MAX_COMPACT_NAMES {
                names.push(name.bytes);
            }
            Ok(())
        })?;
        let switches =
            [SWITCH_TIMESTAMP, SWITCH_PREV_STATE, SWITCH_NEXT_PID, SWITCH_NEXT_COMM_INDEX];
        let mut switches = CompactRows::new(compact, switches)?;
        let mut wakings =
            CompactRows::new(compact, [WAKING_TIMESTAMP, WAKING_PID, WAKING_COMMON_FLAGS])?;
        let mut next_waking = wakings.next_row()?;
        loop {
            let next_switch = switches.next_row()?;
            while let Some([stamp, thread, flags]) = next_waking
                && next_switch.is_none_or(|switch| stamp <= switch[0])
            {
                let waker = self.running.get(&cpu).copied().unwrap_or(IDLE);
                wake(stamp, thread as u32, waker, flags, file)?;
                next_waking = wakings.next_row()?;
            }
            let Some([stamp, previous_state, next, name]) = next_switch else { return Ok(()) };
            let next_name = names.get(name as usize).copied().unwrap_or_default();
            let switch = Switch { stamp, previous_state, next: next as u32, next_name };
            self.switch(cpu, &switch, file)?;
        }
    }

    fn switch(&mut self, cpu: u64, switch: &Switch<'_>, file: &mut FileDecoder<'_>) -> Decoded {
        file.budget.charge(cost::SCHEDULER_EVENT)?;
        let time = file.time(switch.stamp);
        let previous = self.running.insert(cpu, switch.next);
        if let Some(thread) = previous.and_then(|tid| thread_id(tid, file)) {
            // Higher bits only say that the thread was preempted.
            let state = match switch.previous_state & 0xff {
                0 => ThreadState::Runnable,
                2 => ThreadState::InIo,
                _ => ThreadState::Sleeping,
            };
            file.out.schedule(Scheduling::SwitchedOut { thread, time, state });
        }
        if let Some(thread) = thread_id(switch.next, file) {
            file.out.schedule(Scheduling::SwitchedIn { thread, time, name: switch.next_name });
        }
        Ok(())
    }
}

/// Learns which numbers the threads of containers have outside them.
fn read_process_tree(tree: &[u8], file: &mut FileDecoder<'_>) -> Decoded {
    let mut unread = FieldReader(tree);
    while let Some(task) = unread.field()? {
        // The last of a task's numbers is the one in its own namespace.
        let fields = match task.number {
            process_tree::PROCESSES => [process::PID, process::NSPID],
            process_tree::THREADS => [thread::TID, thread::NSTID],
            _ => continue,
        };
        let [outer, inner] = pick(task.bytes, fields)?;
        if inner.is_present() {
            file.budget.charge(cost::SCHEDULER_EVENT)?;
            let is_thread = task.number == process_tree::THREADS;
            let pid = if is_thread { pick(task.bytes, [thread::TGID])?[0] } else { outer };
            let [pid, inner, outer] =
                [pid, inner, outer].map(|field| file.numbers.numbered_task(field.value as u32));
            file.out.schedule(Scheduling::Contained {
                pid,
                inner: ThreadId(inner),
                outer: ThreadId(outer),
            });
        }
    }
    Ok(())
}

fn wake(stamp: u64, woken: u32, waker: u32, flags: u64, file: &mut FileDecoder<'_>) -> Decoded {
    file.budget.charge(cost::SCHEDULER_EVENT)?;
    let by = if flags & IN_INTERRUPT == 0 { thread_id(waker, file) } else { None };
    if let Some(thread) = thread_id(woken, file) {
        file.out.schedule(Scheduling::Woken { thread, time: file.time(stamp), by });
    }
    Ok(())
}

fn thread_id(tid: u32, file: &mut FileDecoder<'_>) -> Option<ThreadId> {
    if tid == IDLE { None } else { Some(ThreadId(file.numbers.numbered_task(tid))) }
}

/// Reads packed columns row by row. The first column holds times, each as a step from the last.
struct CompactRows<'a, const N: usize> {
    columns: [FieldReader<'a>; N],
    time: u64,
}

impl<'a, const N: usize> CompactRows<'a, N> {
    fn new(message: &'a [u8], columns: [u32; N]) -> Decoded<Self> {
        Ok(Self {
            columns: pick(message, columns)?.map(|column| FieldReader(column.bytes)),
            time: 0,
        })
    }

    fn next_row(&mut self) -> Decoded<Option<[u64; N]>> {
        if self.columns[0].0.is_empty() {
            return Ok(None);
        }
        let mut row = [0; N];
        for (cell, column) in row.iter_mut().zip(&mut self.columns) {
            // Older versions of `traced` leave some columns out.
            if !column.0.is_empty() {
                *cell = column.varint()?;
            }
        }
        self.time = self.time.saturating_add(row[0]);
        row[0] = self.time;
        Ok(Some(row))
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::read::decode::file::Placement;
    use crate::trace::activity::{Numbers, Process};
    use crate::trace::correlate::{Anchor, Item, RecordingId, Recordings};
    use crate::trace::proto::ftrace_event_bundle::CompactSched;
    use crate::trace::proto::{
        FtraceEvent, FtraceEventBundle, SchedSwitchFtraceEvent, SchedWakingFtraceEvent,
    };

    const ASLEEP: i64 = 1;

    #[derive(Default)]
    struct Log(Vec<String>);

    impl Recordings for Log {
        fn open(&mut self, _: Process) -> RecordingId {
            RecordingId(0)
        }

        fn emit(&mut self, _: RecordingId, _: Item<'_>) -> Option<Anchor> {
            None
        }

        fn schedule(&mut self, event: Scheduling<'_>) {
            self.0.push(format!("{event:?}"));
        }
    }

    /// Returns the events in `bundles`, and how many gaps they have.
    fn read(bundles: &[FtraceEventBundle]) -> (Vec<String>, u64) {
        let (mut log, mut numbers, mut scheduler) =
            (Log::default(), Numbers::default(), SchedulerDecoder::default());
        let mut file = FileDecoder::new(Placement::AsRecorded, &mut numbers, &mut log);
        assert!(
            bundles
                .iter()
                .all(|bundle| scheduler.read_ftrace(&bundle.encode_to_vec(), &mut file).is_ok())
        );
        let gaps = file.contents.scheduling_gaps;
        (log.0, gaps)
    }

    fn switched(time: u64, from: i32, to: i32) -> FtraceEvent {
        let switch = SchedSwitchFtraceEvent {
            prev_pid: Some(from),
            prev_state: Some(ASLEEP),
            next_pid: Some(to),
            next_comm: Some("next".to_owned()),
        };
        FtraceEvent { timestamp: Some(time), sched_switch: Some(switch), ..FtraceEvent::default() }
    }

    fn plain(cpu: u32, event: Vec<FtraceEvent>) -> FtraceEventBundle {
        FtraceEventBundle { cpu: Some(cpu), event, compact_sched: None }
    }

    #[test]
    fn a_switch_from_a_thread_that_was_not_running_is_a_gap() {
        let bundles = [
            plain(0, vec![switched(10, 9, 1), switched(20, 1, 2)]),
            plain(1, vec![switched(10, 8, 5)]),
            plain(0, vec![switched(30, 2, 3), switched(40, 4, 1)]),
        ];
        assert_eq!(read(&bundles[..2]).1, 0);
        assert_eq!(read(&bundles).1, 1);
    }

    #[test]
    fn the_compact_form_says_what_the_plain_one_does() {
        let woke = FtraceEvent {
            timestamp: Some(15),
            pid: Some(1),
            sched_waking: Some(SchedWakingFtraceEvent { pid: Some(2) }),
            ..FtraceEvent::default()
        };
        let (events, _) = read(&[plain(0, vec![switched(10, 0, 1), woke, switched(30, 1, 2)])]);
        let compact = CompactSched {
            switch_timestamp: vec![10, 20],
            switch_prev_state: vec![ASLEEP; 2],
            switch_next_pid: vec![1, 2],
            switch_next_comm_index: vec![0; 2],
            intern_table: vec!["next".to_owned()],
            waking_timestamp: vec![15],
            waking_pid: vec![2],
            waking_common_flags: Vec::new(),
        };
        let compact = FtraceEventBundle { compact_sched: Some(compact), ..plain(0, Vec::new()) };
        assert_eq!((events.len(), events), (4, read(&[compact]).0));
    }
}
