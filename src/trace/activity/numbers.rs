//! Keeps the pids, thread ids and GPUs of several inputs apart.
//! An input keeps its own numbers unless an earlier one has them.

use rustc_hash::{FxHashMap, FxHashSet};

/// Above any pid that Linux gives.
const FIRST_SPARE_TASK: u32 = 10_000_000;

#[derive(Default)]
pub struct Numbers {
    tasks: Pool,
    gpus: Pool,
    gpus_by_uuid: FxHashMap<Vec<u8>, u32>,
    own: Own,
    /// Which of the input's machines `own` is for, and the others'.
    machine: u32,
    other_machines: FxHashMap<u32, Own>,
}

/// One input's numbers, by what it calls them.
#[derive(Default)]
pub struct Own {
    tasks: FxHashMap<String, u32>,
    numbered_tasks: FxHashMap<u32, u32>,
    gpus: FxHashMap<u32, u32>,
}

#[derive(Default)]
struct Pool {
    taken: FxHashSet<u32>,
    spares_tried: u32,
}

impl Pool {
    fn claim(&mut self, wanted: Option<u32>, first_spare: u32) -> u32 {
        let mut number = wanted;
        while !number.is_some_and(|number| self.taken.insert(number)) {
            number = Some(first_spare + self.spares_tried);
            self.spares_tried += 1;
        }
        number.unwrap_or_default()
    }
}

impl Numbers {
    pub fn next_input(&mut self) {
        (self.own, self.machine, self.other_machines) = Default::default();
    }

    /// Lets an input go on with the numbers of an earlier one, and gives them back after.
    pub fn swap_input(&mut self, own: &mut Own) {
        std::mem::swap(&mut self.own, own);
    }

    pub fn turn_to_machine(&mut self, machine: u32) {
        let next = self.other_machines.remove(&machine).unwrap_or_default();
        self.other_machines.insert(self.machine, std::mem::replace(&mut self.own, next));
        self.machine = machine;
    }

    /// A pid or a thread id. They share a space, and a main thread has its process's number.
    pub fn task(&mut self, spelled: &str) -> u32 {
        if let Ok(number) = spelled.parse() {
            return self.numbered_task(number);
        }
        let spare = || self.tasks.claim(None, FIRST_SPARE_TASK);
        *self.own.tasks.entry(spelled.to_owned()).or_insert_with(spare)
    }

    #[inline]
    pub fn numbered_task(&mut self, own: u32) -> u32 {
        let wanted = (own.cast_signed() > 0).then_some(own);
        let claim = || self.tasks.claim(wanted, FIRST_SPARE_TASK);
        *self.own.numbered_tasks.entry(own).or_insert_with(claim)
    }

    /// A GPU is the same one in two inputs only if both know its UUID.
    pub fn gpu(&mut self, own: u32, uuid: Option<&[u8]>) -> u32 {
        const MAX_KEPT: u32 = 1024;
        let known = self.own.gpus.get(&own).or_else(|| self.gpus_by_uuid.get(uuid?)).copied();
        let index =
            known.unwrap_or_else(|| self.gpus.claim(Some(own).filter(|&own| own < MAX_KEPT), 0));
        self.own.gpus.insert(own, index);
        self.gpus_by_uuid.extend(uuid.map(|uuid| (uuid.to_vec(), index)));
        index
    }
}
