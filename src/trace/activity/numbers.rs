//! Keeps the pids, thread ids and GPU numbers of several inputs apart.
//!
//! An input keeps each of its own numbers, unless an earlier input has that number already.

use std::mem;

use rustc_hash::{FxHashMap, FxHashSet};

use super::GpuIdentity;

/// This is above any pid that Linux gives out.
const FIRST_SPARE_TASK: u32 = 10_000_000;
/// A GPU with a higher number than this gets a low one, since a trace lists all GPUs up to it.
const MAX_KEPT_GPU: u32 = 1023;

/// Maps the numbers of the current input to numbers that are unique among all inputs.
#[derive(Default)]
pub struct Numbers {
    tasks: Pool,
    gpus: Pool,
    /// This has the GPUs that another input may mention too.
    unique_gpus: FxHashMap<GpuIdentity, u32>,
    /// This has the numbers of the current input's current machine.
    own: Own,
    machine: u32,
    other_machines: FxHashMap<u32, Own>,
}

/// The numbers that one input has been given, by what the input itself calls them.
#[derive(Default)]
pub struct Own {
    named_tasks: FxHashMap<String, u32>,
    numbered_tasks: FxHashMap<u32, u32>,
    /// This has the first GPU that the input gave each number to, with the best identity known.
    gpus: FxHashMap<u32, (GpuIdentity, u32)>,
    /// This has the other GPUs that the input gave one of those numbers to.
    namesakes: FxHashMap<(u32, GpuIdentity), u32>,
}

/// The numbers of one kind that have been given out.
#[derive(Default)]
struct Pool {
    taken: FxHashSet<u32>,
    spares_tried: u32,
}

impl Pool {
    /// Takes `wanted` if it is free, and otherwise the next free number from `first_spare` on.
    fn claim(&mut self, wanted: Option<u32>, first_spare: u32) -> u32 {
        if let Some(wanted) = wanted
            && self.taken.insert(wanted)
        {
            return wanted;
        }
        loop {
            let spare = first_spare + self.spares_tried;
            self.spares_tried += 1;
            if self.taken.insert(spare) {
                return spare;
            }
        }
    }
}

impl Numbers {
    pub fn next_input(&mut self) {
        self.own = Own::default();
        self.machine = 0;
        self.other_machines.clear();
    }

    /// Lets an input go on with the numbers of an earlier one. A second call gives them back.
    pub fn swap_input(&mut self, own: &mut Own) {
        mem::swap(&mut self.own, own);
    }

    /// Each machine in a trace has pids and GPUs of its own.
    pub fn turn_to_machine(&mut self, machine: u32) {
        let next = self.other_machines.remove(&machine).unwrap_or_default();
        self.other_machines.insert(self.machine, mem::replace(&mut self.own, next));
        self.machine = machine;
    }

    /// Maps a pid or a thread id, which some files spell as a name. The two share one space of
    /// numbers, in which a main thread has the number of its process.
    pub fn task(&mut self, spelled: &str) -> u32 {
        if let Ok(number) = spelled.parse() {
            return self.numbered_task(number);
        }
        let spare = || self.tasks.claim(None, FIRST_SPARE_TASK);
        *self.own.named_tasks.entry(spelled.to_owned()).or_insert_with(spare)
    }

    #[inline]
    pub fn numbered_task(&mut self, own: u32) -> u32 {
        // Perfetto's pids are signed, and 0 is the kernel's idle task.
        let wanted = if own.cast_signed() > 0 { Some(own) } else { None };
        let claim = || self.tasks.claim(wanted, FIRST_SPARE_TASK);
        *self.own.numbered_tasks.entry(own).or_insert_with(claim)
    }

    /// Maps a GPU. It is the same GPU in two inputs only if its identity proves that. Two GPUs that
    /// have one number in an input are told apart by their identities, since processes choose
    /// numbers without talking to each other.
    pub fn gpu(&mut self, own: u32, identity: GpuIdentity) -> u32 {
        let first = self.own.gpus.get(&own).copied();
        let is_namesake = first.is_some_and(|(first, _)| first.contradicts(identity));
        let in_this_input = if is_namesake {
            self.own.namesakes.get(&(own, identity)).copied()
        } else {
            first.map(|(_, number)| number)
        };
        let known = in_this_input.or_else(|| self.unique_gpus.get(&identity).copied());
        let wanted = if own <= MAX_KEPT_GPU { Some(own) } else { None };
        let number = known.unwrap_or_else(|| self.gpus.claim(wanted, 0));
        if is_namesake {
            self.own.namesakes.insert((own, identity), number);
        } else if first.is_none_or(|(first, _)| first == GpuIdentity::default()) {
            self.own.gpus.insert(own, (identity, number));
        }
        if identity.is_globally_unique() {
            self.unique_gpus.insert(identity, number);
        }
        number
    }
}
