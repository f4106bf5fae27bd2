//! Numbers a machine's GPUs, so that all processes give a GPU the same number without talking to
//! each other.
//!
//! A card's number is its place in the order of PCI addresses. A part of a card adds ten times its
//! own index, so GPU 32 is part 3 of card 2. With ten cards or more, the factor is the next
//! multiple of ten.

use super::{nvidia, pci};
use crate::trace::activity::{Api, Device, PciAddress};

/// The machine's cards, and the numbers that one runtime's GPUs have been given.
pub struct GpuNumbering {
    cards: Vec<PciAddress>,
    assigned: Vec<u32>,
}

impl GpuNumbering {
    pub fn read() -> Self {
        let cards = pci::gpus().into_iter().map(|(address, _)| address).collect();
        Self { cards, assigned: Vec::new() }
    }

    /// Sets the `machine_index` of one of this process's GPUs, if it has an address. No two GPUs
    /// get the same number, whatever their vendor says of them.
    pub fn assign(&mut self, device: &mut Device) {
        let Some(address) = device.pci else { return };
        let part = match device.id.api {
            Api::Cuda if device.is_mig_instance() => nvidia::mig_part(address, device.uuid),
            // Part 0 is the whole card, which a program can use beside its tiles.
            Api::LevelZero => device.identity().intel_tile().map_or(0, |tile| tile + 1),
            _ => 0,
        };
        device.machine_index = self.number(address, part);
        while self.assigned.contains(&device.machine_index) {
            device.machine_index += self.part_factor();
        }
        self.assigned.push(device.machine_index);
    }

    /// Returns the number of a part of the card at `address`. The address of an AMD partition
    /// says its part.
    pub fn number(&self, address: PciAddress, part: u32) -> u32 {
        let card = self.card_of(address);
        let partition = u32::from(address.function - card.function);
        self.number_of_card(card) + (part + partition) * self.part_factor()
    }

    /// Returns the address of the card that a GPU is on. A function that the bus does not have is
    /// an AMD partition. One that it has is a card of its own, as with SR-IOV.
    pub fn card_of(&self, address: PciAddress) -> PciAddress {
        if self.cards.contains(&address) { address } else { PciAddress { function: 0, ..address } }
    }

    /// If sysfs does not list the card, as in some sandboxes, this computes a higher number from
    /// its address, which is also the same in every process.
    fn number_of_card(&self, card: PciAddress) -> u32 {
        let unlisted = card.bus.wrapping_add(card.device).wrapping_add(card.domain as u8);
        let place = self.cards.iter().position(|&listed| listed == card);
        place.unwrap_or(self.cards.len() + usize::from(unlisted)) as u32
    }

    fn part_factor(&self) -> u32 {
        (self.cards.len() as u32 + 1).next_multiple_of(10)
    }
}
