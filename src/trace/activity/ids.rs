//! Typed ids. All are local to one process; the encoder makes them global.

/// The runtime that issued an id. Several may be at work in one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Api {
    Cuda,
    Hip,
    LevelZero,
    /// The program submitted the record itself.
    Custom,
}

/// A thread, as the kernel numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ThreadId(pub u32);

/// A GPU, by the ordinal that this process sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceId {
    pub api: Api,
    pub ordinal: u32,
}

/// An ordered list of GPU work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamId {
    pub api: Api,
    /// Tells apart streams that have the same number, for sources that number them for each device.
    pub scope: u32,
    pub number: u64,
}

impl StreamId {
    /// Returns the id of a stream whose number is unique in the process.
    pub fn new(api: Api, number: u64) -> Self {
        Self { api, scope: 0, number }
    }
}

/// An event that streams and threads wait for. Programs reuse them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EventId(pub u64);

/// Ties a host call to the GPU work that it launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CorrelationId(u64);

impl CorrelationId {
    const NUMBER_BITS: u32 = 36;
    /// The value of [`Self::bits`] fits in this many bits.
    pub const BITS: u32 = Self::NUMBER_BITS + 3;

    pub fn new(api: Api, number: u64) -> Self {
        Self::in_space(api as u64, number)
    }

    /// Returns an id that no vendor hands out, for work that we number ourselves.
    pub fn ours(number: u64) -> Self {
        Self::in_space(7, number)
    }

    fn in_space(space: u64, number: u64) -> Self {
        Self(space << Self::NUMBER_BITS | Self(number).number())
    }

    /// Returns the vendor's own number.
    pub fn number(self) -> u64 {
        self.0 & ((1 << Self::NUMBER_BITS) - 1)
    }

    pub fn bits(self) -> u64 {
        self.0
    }

    /// Makes an id from the lowest [`Self::BITS`] bits of `bits`.
    pub fn from_bits(bits: u64) -> Self {
        Self(bits & ((1 << Self::BITS) - 1))
    }
}
