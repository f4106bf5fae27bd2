//! Cuts one session's packets into the fragments and chunks that `traced` reads.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::connection::{TracedConnection, Transport};
use super::shared_memory::{Damaged, Page};
use crate::os;
use crate::trace::proto::collector::Summary;
use crate::trace::proto::commit_data_request::ChunksToMove;
use crate::trace::proto::{
    CommitDataRequest, RegisterTraceWriterRequest, UnregisterTraceWriterRequest,
};
use crate::trace::sink::{Full, Medium, Packets, Sink};

/// A chunk's count of fragments has ten bits, and while the chunk is open we store one more than
/// the true count.
const MAX_FRAGMENTS: u16 = 1022;
/// This flag says that the chunk's first fragment continues a packet from the previous chunk.
const CONTINUES_FROM_PREVIOUS: u16 = 1 << 10;
/// This flag says that the packet of the chunk's last fragment continues in the next chunk.
const CONTINUES_ON_NEXT: u16 = 2 << 10;
/// A fragment is under 64 KiB, so the varint of its length takes at most this many bytes.
const MAX_LENGTH_BYTES: usize = 3;

const CHUNK_HEADER_BYTES: usize = 8;
const RELAYED_PAYLOAD_BYTES: usize = (32 << 10) - 16;
const MAX_RELAY_BACKLOG: usize = 4 << 20;
/// Looking for a free page reads every page header. So once the buffer is full, this many writes
/// are refused before we look again.
const REFUSALS_BETWEEN_LOOKS: u32 = 256;

/// The sink for one session of `traced`.
pub struct TraceWriter {
    connection: Arc<TracedConnection>,
    id: u16,
    target_buffer: u32,
    /// Chunk ids have no gaps, even after a loss, because the service stops reading at a gap.
    next_chunk_id: u32,
    payload_len: usize,
    chunk: Option<Chunk>,
    /// This request is empty between commits. It is kept so that its memory is reused.
    commit: CommitDataRequest,
    refusals_left: u32,
}

/// The chunk that is being filled.
struct Chunk {
    storage: Storage,
    used: usize,
    fragments: u16,
    flags: u16,
}

enum Storage {
    Shared(Page),
    /// The chunk's header and payload, which will be sent over the socket.
    Private(Vec<u8>),
}

impl TraceWriter {
    pub fn new(connection: Arc<TracedConnection>, target_buffer: u32) -> Self {
        let id = connection.next_writer_id();
        let request = RegisterTraceWriterRequest {
            trace_writer_id: Some(id.into()),
            target_buffer: Some(target_buffer),
        };
        connection.notify("RegisterTraceWriter", &request);
        let payload_len = match connection.transport.get() {
            Some(Transport::Shared(memory)) => memory.payload_len(),
            _ => RELAYED_PAYLOAD_BYTES,
        };
        Self {
            connection,
            id,
            target_buffer,
            next_chunk_id: 0,
            payload_len,
            chunk: None,
            commit: CommitDataRequest::default(),
            refusals_left: 0,
        }
    }

    /// Returns whether `packets` are sure to fit. Their length is an upper bound, because a trace
    /// file frames a packet with at least as many bytes as a chunk does.
    #[inline]
    fn has_room(&self, packets: &[u8]) -> Result<bool, Damaged> {
        // Counting the packets would take a pass over them. A packet has at least two bytes, which
        // bounds their number.
        let fits_here = |chunk: &Chunk| {
            chunk.used + packets.len() + MAX_LENGTH_BYTES <= self.payload_len
                && usize::from(chunk.fragments) + packets.len() / 2 <= MAX_FRAGMENTS.into()
        };
        if self.chunk.as_ref().is_some_and(fits_here) {
            return Ok(true);
        }
        let by_count = Packets(packets).count() / usize::from(MAX_FRAGMENTS - 1);
        let by_size = packets.len() / (self.payload_len - 2 * MAX_LENGTH_BYTES);
        self.has_chunks(by_count + by_size + 1)
    }

    fn has_chunks(&self, chunks: usize) -> Result<bool, Damaged> {
        match self.connection.transport.get() {
            _ if self.connection.has_ended() => Ok(false),
            Some(Transport::Shared(memory)) => memory.has_free(chunks),
            _ => Ok(self.connection.send_backlog() + chunks * self.payload_len < MAX_RELAY_BACKLOG),
        }
    }

    #[inline]
    fn write_packets(&mut self, packets: &[u8]) -> Result<(), Damaged> {
        for mut rest in Packets(packets) {
            let mut flags = 0;
            loop {
                let capacity = self.payload_len - MAX_LENGTH_BYTES;
                if self
                    .chunk
                    .as_ref()
                    .is_some_and(|chunk| chunk.used >= capacity || chunk.fragments == MAX_FRAGMENTS)
                {
                    self.commit_chunk()?;
                }
                let chunk = match self.chunk {
                    Some(ref mut chunk) => chunk,
                    None => {
                        let chunk = self.open_chunk(flags)?;
                        self.chunk.insert(chunk)
                    }
                };
                let (fragment, later) = rest.split_at(rest.len().min(capacity - chunk.used));
                chunk.append_fragment(fragment);
                if later.is_empty() {
                    break;
                }
                chunk.flags |= CONTINUES_ON_NEXT;
                (rest, flags) = (later, CONTINUES_FROM_PREVIOUS);
                self.commit_chunk()?;
            }
        }
        if let Some(chunk) = &mut self.chunk {
            // The service ignores the last fragment when it scrapes an open chunk, so count one
            // more.
            chunk.store_count(chunk.fragments + 1);
        }
        Ok(())
    }

    fn open_chunk(&mut self, flags: u16) -> Result<Chunk, Damaged> {
        let id = self.next_chunk_id;
        self.next_chunk_id = id.wrapping_add(1);
        let storage = match self.connection.transport.get() {
            Some(Transport::Shared(memory)) => Storage::Shared(memory.acquire(self.id, id)?),
            _ => {
                Storage::Private([&id.to_le_bytes()[..], &self.id.to_le_bytes(), &[0; 2]].concat())
            }
        };
        Ok(Chunk { storage, used: 0, fragments: 0, flags })
    }

    fn commit_chunk(&mut self) -> Result<(), Damaged> {
        let Some(mut chunk) = self.chunk.take() else { return Ok(()) };
        chunk.store_count(chunk.fragments);
        let (page, data) = match chunk.storage {
            Storage::Shared(page) => (page.complete()?, None),
            Storage::Private(data) => (0, Some(data)),
        };
        let target_buffer = Some(self.target_buffer);
        let to_move = ChunksToMove { page: Some(page), chunk: Some(0), target_buffer, data };
        self.commit.chunks_to_move.push(to_move);
        self.connection.notify("CommitData", &self.commit);
        self.commit.chunks_to_move.clear();
        Ok(())
    }

    /// Unwraps `result`. If the shared memory is damaged, it ends the connection and returns the
    /// default.
    fn unless_damaged<T: Default>(&self, result: Result<T, Damaged>) -> T {
        result.unwrap_or_else(|Damaged| {
            os::warn("leaving traced: a page header in its shared memory is damaged");
            self.connection.end();
            T::default()
        })
    }
}

impl Chunk {
    #[inline]
    fn append_fragment(&mut self, fragment: &[u8]) {
        match fragment.len() {
            len @ 0..0x80 => self.append(&[len as u8]),
            len @ 0x80..0x4000 => self.append(&[len as u8 | 0x80, (len >> 7) as u8]),
            len => self.append(&[len as u8 | 0x80, (len >> 7) as u8 | 0x80, (len >> 14) as u8]),
        }
        self.append(fragment);
        self.fragments += 1;
    }

    #[inline]
    fn append(&mut self, bytes: &[u8]) {
        match &mut self.storage {
            Storage::Shared(page) => page.write(self.used, bytes),
            Storage::Private(data) => data.extend_from_slice(bytes),
        }
        self.used += bytes.len();
    }

    #[inline]
    fn store_count(&mut self, count: u16) {
        let word = count | self.flags;
        match &mut self.storage {
            Storage::Shared(page) => page.publish(word),
            Storage::Private(data) => {
                data[CHUNK_HEADER_BYTES - 2..CHUNK_HEADER_BYTES]
                    .copy_from_slice(&word.to_le_bytes());
            }
        }
    }
}

impl Sink for TraceWriter {
    fn medium(&self) -> Medium {
        Medium::Ring
    }

    #[inline]
    fn write(&mut self, packets: &[u8], _records: u64) -> Result<(), Full> {
        let written = self.has_room(packets).and_then(|has_room| {
            if has_room {
                self.write_packets(packets)?;
            }
            Ok(has_room)
        });
        if self.unless_damaged(written) {
            return Ok(());
        }
        self.refusals_left = REFUSALS_BETWEEN_LOOKS;
        Err(Full)
    }

    #[inline]
    fn is_full(&mut self) -> bool {
        self.refusals_left = self.refusals_left.saturating_sub(1);
        self.refusals_left > 0
    }

    /// A shared page is left open, because a committed one takes its full size in the service's
    /// buffer, and the service scrapes an open one if we die. Behind a relay it cannot do that, so
    /// there the chunk is sent.
    fn checkpoint(&mut self, _summary: &Summary) {
        self.refusals_left = 0;
        if let Some(Chunk { storage: Storage::Private(_), .. }) = self.chunk {
            self.flush();
        }
    }

    fn flush(&mut self) {
        let committed = self.commit_chunk();
        self.unless_damaged(committed);
    }

    fn is_closed(&self) -> bool {
        self.connection.has_ended()
    }

    fn make_room(&mut self) {
        self.refusals_left = 0;
        for _ in 0..100 {
            if self.is_closed() || self.unless_damaged(self.has_chunks(1)) {
                return;
            }
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn close(&mut self, _summary: &Summary) {
        self.flush();
        let request = UnregisterTraceWriterRequest { trace_writer_id: Some(self.id.into()) };
        self.connection.notify("UnregisterTraceWriter", &request);
    }
}
