//! Reads a vendor's C structs from bytes, without trusting their length.

use crate::trace::activity::Interval;

/// The error for a record that cannot be read, usually because it is shorter than its kind
/// requires.
#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

/// A view of the bytes from the start of a record to the end of its buffer. Every read is checked.
#[derive(Clone, Copy)]
pub struct RecordBytes<'a>(pub &'a [u8]);

impl RecordBytes<'_> {
    #[inline]
    pub fn array<const N: usize>(self, offset: usize) -> Result<[u8; N], Malformed> {
        self.0.get(offset..).and_then(<[u8]>::first_chunk).copied().ok_or(Malformed)
    }

    #[inline]
    pub fn u16(self, offset: usize) -> Result<u16, Malformed> {
        self.array(offset).map(u16::from_ne_bytes)
    }

    #[inline]
    pub fn u32(self, offset: usize) -> Result<u32, Malformed> {
        self.array(offset).map(u32::from_ne_bytes)
    }

    #[inline]
    pub fn u64(self, offset: usize) -> Result<u64, Malformed> {
        self.array(offset).map(u64::from_ne_bytes)
    }

    /// Reads three consecutive `u32` sizes: x, y and z.
    #[inline]
    pub fn dimensions(self, offset: usize) -> Result<[u32; 3], Malformed> {
        Ok([self.u32(offset)?, self.u32(offset + 4)?, self.u32(offset + 8)?])
    }

    /// Reads two consecutive `u64` times: a start and an end.
    #[inline]
    pub fn interval(self, offset: usize) -> Result<Interval, Malformed> {
        Ok(Interval::new(self.u64(offset)?, self.u64(offset + 8)?))
    }
}

/// Appends the offset of each record in `buffer`, as the vendor's iterator `step` finds them.
/// Returns true if `step` finished with the status `end`. Any other status, or a cursor that leaves
/// the buffer or fails to advance, means that the buffer is damaged.
pub fn walk(
    buffer: &mut [u8],
    offsets: &mut Vec<usize>,
    end: u32,
    step: impl Fn(*mut u8, usize, &mut *mut u8) -> u32,
) -> bool {
    let start = buffer.as_mut_ptr();
    let mut cursor = std::ptr::null_mut();
    loop {
        match step(start, buffer.len(), &mut cursor) {
            0 => {}
            status => return status == end,
        }
        let offset = cursor.addr().wrapping_sub(start.addr());
        if offset >= buffer.len() || offsets.last() >= Some(&offset) {
            return false;
        }
        offsets.push(offset);
    }
}
