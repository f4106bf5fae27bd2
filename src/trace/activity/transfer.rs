//! Names copies and fills from CUPTI's numeric codes, which Nsight Systems' files use too.

use super::Direction;

const MEMORY_KINDS: [&str; 8] = [
    "Unknown",
    "Pageable",
    "Pinned",
    "Device",
    "Array",
    "Managed",
    "Device Static",
    "Managed Static",
];

pub fn direction(copy_kind: u8) -> Direction {
    match copy_kind {
        1 | 3 => Direction::HostToDevice,
        2 | 4 => Direction::DeviceToHost,
        5..=8 => Direction::DeviceToDevice,
        9 => Direction::HostToHost,
        10 => Direction::PeerToPeer,
        _ => Direction::Unknown,
    }
}

pub fn memory_kind(kind: u16) -> &'static str {
    MEMORY_KINDS.get(usize::from(kind)).unwrap_or(&MEMORY_KINDS[0])
}

pub fn copy_name(direction: Direction, source: u16, destination: u16) -> String {
    let [source, destination] = [source, destination].map(memory_kind);
    format!("Memcpy {} ({source} -> {destination})", direction.name())
}

pub fn fill_name(memory: u16) -> String {
    format!("Memset ({})", memory_kind(memory))
}
