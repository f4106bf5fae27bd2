//! The fills of four bytes that go before and after an unsampled replay in its stream.
//!
//! CUPTI times them as it does the program's fills, on the same clock and in the same buffers, for
//! about 2 µs each. Two CUDA events would need a clock and a collector of their own, and CUPTI 13.0
//! gives no record of an event that is recorded in a callback.

use std::sync::Mutex;

use crate::os::lock;
use crate::tracer::backend::cuda::cupti::Handle;
use crate::tracer::backend::cuda::driver::Driver;

pub const MARKER_BYTES: u64 = size_of::<u32>() as u64;

const NO_MEMORY: &str = "the GPU had no memory for timing a replay";
const OTHER_CONTEXT: &str = "a graph is launched into a stream of another context";

/// One of the two markers of a replay. A fill's record does not have its address, so a marker is
/// known by its value: the correlation id of the launch, scrambled with the variant's number.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Marker {
    Start = 0x9e37_79b9,
    End = 0xd1b5_4a33,
}

impl Marker {
    /// Returns the value that marks `launch`. Given such a value, it returns the launch.
    pub fn scramble(self, launch: u32) -> u32 {
        launch ^ self as u32
    }
}

/// The word of device memory that each context's markers write to. The words are never freed,
/// because freeing waits for the GPU.
#[derive(Default)]
pub struct MarkerMemory {
    words: Mutex<Vec<Word>>,
}

/// The word of one context.
#[derive(Clone, Copy)]
struct Word {
    context: usize,
    address: u64,
    /// The driver never uses this id again, whereas a reset can bring back the other two fields.
    buffer_id: u64,
}

/// A live stream that is not being captured, with a word of its context.
#[derive(Clone, Copy)]
pub struct MarkerTarget {
    driver: &'static Driver,
    stream: Handle,
    address: u64,
}

impl MarkerMemory {
    /// Prepares for markers in `stream`. Returns `None` if the stream may be in a capture, or fails
    /// with a reason for the user.
    ///
    /// # Safety
    /// `stream` is live for as long as the result is used.
    pub unsafe fn target_in(&self, stream: Handle) -> Result<Option<MarkerTarget>, &'static str> {
        let Some(driver) = Driver::known() else { return Ok(None) };
        // SAFETY: the stream is live.
        let context = unsafe {
            if driver.is_capturing(stream) != Some(false) {
                return Ok(None);
            }
            driver.context_if_current(stream).ok_or(OTHER_CONTEXT)?.addr()
        };
        let known = lock(&self.words).iter().find(|word| word.context == context).copied();
        let address = match known {
            Some(word) if driver.buffer_id(word.address) == Some(word.buffer_id) => word.address,
            _ => self.allocate(driver, context).ok_or(NO_MEMORY)?,
        };
        Ok(Some(MarkerTarget { driver, stream, address }))
    }

    pub fn contains(&self, address: u64) -> bool {
        lock(&self.words).iter().any(|word| word.address == address)
    }

    #[cold]
    fn allocate(&self, driver: &Driver, context: usize) -> Option<u64> {
        let address = driver.beside_captures(|| driver.allocate(MARKER_BYTES as usize))?;
        let buffer_id = driver.buffer_id(address)?;
        let mut words = lock(&self.words);
        words.retain(|word| word.context != context);
        words.push(Word { context, address, buffer_id });
        Some(address)
    }
}

impl MarkerTarget {
    /// Puts a marker of `launch` in the stream, and returns whether that worked.
    pub fn enqueue(self, marker: Marker, launch: u32) -> bool {
        // SAFETY: the stream is live, and the word is ours and belongs to the stream's context.
        unsafe { self.driver.fill_word(self.address, marker.scramble(launch), self.stream) }
    }
}
