//! Adds up the live blocks of one GPU by their stacks, and can recall the sums of one past moment.

use rustc_hash::FxHashMap;

use crate::trace::activity::memory::{Holder, Origin};
use crate::trace::activity::{ByAddress, Callsite, Stack};

/// A GPU has at most this many holders at once. The blocks of any further ones get no stack.
const MAX_HOLDERS: usize = 16 << 10;

/// Identifies a holder for as long as it has blocks.
#[derive(Clone, Copy)]
pub struct HolderKey(u32);

/// Blocks have the same holder if they have the same stack and the same origin.
type Identity = (Option<ByAddress<Callsite>>, Origin);

/// The holders of one GPU's memory.
///
/// A run may reach a new high at every allocation, so marking a moment must not copy all the sums.
/// Each holder instead saves its own sum when it first changes after the mark.
#[derive(Default)]
pub struct Holders {
    slots: Vec<Option<Slot>>,
    vacant: Vec<HolderKey>,
    keys: FxHashMap<Identity, HolderKey>,
    /// This counts the marks so far.
    mark: u64,
}

struct Slot {
    holder: Holder,
    /// The bytes and the blocks that the holder had at the mark with the number `saved_for`.
    saved: (u64, u64),
    saved_for: u64,
}

impl Holders {
    pub fn len(&self) -> usize {
        self.keys.len()
    }

    /// Gives a block to a holder. Returns `None` if there is no room for another holder.
    #[inline]
    pub fn add(&mut self, origin: Origin, stack: Option<Stack>, bytes: u64) -> Option<HolderKey> {
        let identity = (stack.map(ByAddress), origin);
        let key = match self.keys.get(&identity) {
            Some(&key) => key,
            None => self.insert(identity)?,
        };
        let holder = self.changing(key)?;
        holder.bytes = holder.bytes.saturating_add(bytes);
        holder.blocks += 1;
        Some(key)
    }

    #[inline]
    pub fn remove(&mut self, key: HolderKey, bytes: u64) {
        if let Some(holder) = self.changing(key) {
            holder.bytes = holder.bytes.saturating_sub(bytes);
            holder.blocks -= 1;
        }
    }

    /// Makes the present the moment that [`Self::at_mark`] recalls.
    #[inline]
    pub fn mark(&mut self) {
        self.mark += 1;
    }

    pub fn at_mark(&self) -> Vec<Holder> {
        self.list(|slot| if slot.saved_for == self.mark { slot.saved } else { slot.present() })
    }

    pub fn at_present(&self) -> Vec<Holder> {
        self.list(Slot::present)
    }

    /// Forgets the holders that have no blocks now. That spoils the mark.
    pub fn forget_empty(&mut self) {
        for (index, slot) in (0..).zip(&mut self.slots) {
            if let Some(Slot { holder, .. }) = slot.take_if(|slot| slot.holder.blocks == 0) {
                self.keys.remove(&(holder.stack.map(ByAddress), holder.origin));
                self.vacant.push(HolderKey(index));
            }
        }
    }

    fn list(&self, sums: impl Fn(&Slot) -> (u64, u64)) -> Vec<Holder> {
        let holders = self.slots.iter().flatten().filter_map(|slot| match sums(slot) {
            (_, 0) => None,
            (bytes, blocks) => Some(Holder { bytes, blocks, ..slot.holder.clone() }),
        });
        holders.collect()
    }

    #[inline]
    fn changing(&mut self, key: HolderKey) -> Option<&mut Holder> {
        let slot = self.slots[key.0 as usize].as_mut()?;
        if slot.saved_for != self.mark {
            (slot.saved, slot.saved_for) = (slot.present(), self.mark);
        }
        Some(&mut slot.holder)
    }

    fn insert(&mut self, identity: Identity) -> Option<HolderKey> {
        if self.keys.len() == MAX_HOLDERS {
            return None;
        }
        let key = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            HolderKey(self.slots.len() as u32 - 1)
        });
        let stack = identity.0.as_ref().map(|stack| stack.0.clone());
        let holder = Holder { origin: identity.1.clone(), stack, bytes: 0, blocks: 0 };
        self.slots[key.0 as usize] = Some(Slot { holder, saved: (0, 0), saved_for: self.mark });
        self.keys.insert(identity, key);
        Some(key)
    }
}

impl Slot {
    fn present(&self) -> (u64, u64) {
        (self.holder.bytes, self.holder.blocks)
    }
}
