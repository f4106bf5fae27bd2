//! Walks a JSON file's outer levels piece by piece, holding one value at a time.

use std::io::{self, Read};

use super::repair;
use super::scanner::{MAX_DEPTH, ScanError, ScanResult, Scanner, TokenKind, too_deep};
use crate::read::import::interface::ReadError;

const MAX_VALUE_BYTES: usize = 64 << 20;
const FIRST_CAPACITY: usize = 256 << 10;
/// The failed attempts at broken events may scan this many bytes, and this many times the bytes
/// that have been read. Without a limit, each broken event could scan all the others.
const FREE_WASTED_BYTES: u64 = 256 << 20;
const MAX_WASTE_RATIO: u64 = 4;

/// How often something was wrong, and what it was the first time.
#[derive(Default)]
pub struct FaultCount {
    pub count: u64,
    pub first: Option<ReadError>,
}

/// A JSON file, of which a buffer holds the part that is being scanned.
pub struct JsonStream<'a> {
    input: &'a mut dyn Read,
    buffer: Vec<u8>,
    /// `buffer[at..len]` is what has been read and not scanned.
    at: usize,
    len: usize,
    /// This many bytes of the file came before the buffer.
    bytes_before: u64,
    /// The file has `lines` line feeds before `buffer[lines_counted_to]`.
    lines: u64,
    lines_counted_to: usize,
    depth: usize,
    /// Attempts that ended in an error have scanned this many bytes.
    wasted_bytes: u64,
    /// These values were broken, but could be read all the same.
    pub mended: FaultCount,
    /// These events were broken, and had to be left out.
    pub lost: FaultCount,
}

impl<'a> JsonStream<'a> {
    pub fn new(input: &'a mut dyn Read) -> Self {
        Self {
            input,
            buffer: vec![0; FIRST_CAPACITY],
            at: 0,
            len: 0,
            bytes_before: 0,
            lines: 0,
            lines_counted_to: 0,
            depth: 0,
            wasted_bytes: 0,
            mended: FaultCount::default(),
            lost: FaultCount::default(),
        }
    }

    /// Runs `scan` on what comes next. It is run again with more bytes if they
    /// run out, so it must change nothing until it has scanned all that it needs.
    #[inline]
    pub fn scan<T>(
        &mut self,
        scan: impl FnMut(&mut Scanner<'_>) -> ScanResult<T>,
    ) -> Result<T, ReadError> {
        self.attempt(false, scan)?.map_err(|error| self.locate(error))
    }

    /// Runs `scan` as [`Self::scan`] does. The outer error ends the file. The inner error is only
    /// about this value, and leaves the position at its start.
    #[inline]
    fn attempt<T>(
        &mut self,
        is_lenient: bool,
        mut scan: impl FnMut(&mut Scanner<'_>) -> ScanResult<T>,
    ) -> Result<ScanResult<T>, ReadError> {
        loop {
            let mut scanner = Scanner { bytes: &self.buffer[..self.len], at: self.at, is_lenient };
            match scan(&mut scanner) {
                Err(ScanError::Incomplete) => self.refill()?,
                Err(error) => {
                    self.wasted_bytes += scanner.at.saturating_sub(self.at) as u64;
                    return Ok(Err(error));
                }
                Ok(value) => {
                    self.at = scanner.at;
                    return Ok(Ok(value));
                }
            }
        }
    }

    /// Makes an attempt, and a second, lenient one if the value is broken.
    #[inline]
    fn attempt_mending<T>(
        &mut self,
        mut scan: impl FnMut(&mut Scanner<'_>) -> ScanResult<T>,
    ) -> Result<ScanResult<T>, ReadError> {
        let error = match self.attempt(false, &mut scan)? {
            Ok(value) => return Ok(Ok(value)),
            Err(error) => error,
        };
        // The second attempt may refill the buffer, after which the offset would be wrong.
        let location = self.locate(error);
        let mended = self.attempt(true, scan)?;
        if mended.is_ok() {
            self.mended.count += 1;
            self.mended.first.get_or_insert(location);
        }
        Ok(mended)
    }

    /// Calls `event` for each element of an array. An element that is broken beyond mending is
    /// counted and left out.
    pub fn events(
        &mut self,
        mut event: impl FnMut(&mut Scanner<'_>) -> ScanResult<()>,
    ) -> Result<(), ReadError> {
        self.scan(|scanner| scanner.expect(b'[', "an array"))?;
        let mut is_first = true;
        loop {
            match self.peek()? {
                // Writers that run side by side have left out commas, and doubled them.
                b',' => self.at += 1,
                b']' => return self.scan(|scanner| scanner.expect(b']', "`]`")),
                _ => match self.attempt_mending(&mut event)? {
                    Ok(()) => is_first = false,
                    Err(error) if is_first && !self.has_phase_ahead() => {
                        return Err(self.locate(error));
                    }
                    Err(error) => {
                        is_first = false;
                        self.lose_event(error)?;
                    }
                },
            }
        }
    }

    /// Returns whether the buffer has an event's `ph` key. If it has none, an array whose first
    /// element is broken is taken to be a list of something other than events.
    #[cold]
    fn has_phase_ahead(&mut self) -> bool {
        let distance = memchr::memmem::find(&self.buffer[self.at..self.len], b"\"ph\"");
        self.wasted_bytes += distance.unwrap_or(0) as u64;
        distance.is_some()
    }

    /// Moves past a broken event.
    #[cold]
    fn lose_event(&mut self, error: ScanError) -> Result<(), ReadError> {
        let location = self.locate(error);
        let bytes_read = self.bytes_before + self.len as u64;
        if self.wasted_bytes > FREE_WASTED_BYTES + MAX_WASTE_RATIO * bytes_read {
            return Err(ReadError::Unsupported(format!(
                "it is too damaged: mending it would pass the limit of scanning it \
                 {MAX_WASTE_RATIO} more times ({location})"
            )));
        }
        let length = loop {
            if let Some(length) = repair::next_event(&self.buffer[self.at..self.len]) {
                break length;
            }
            match self.refill() {
                Err(ReadError::CutShort) => {
                    let rest = &self.buffer[self.at..self.len];
                    break repair::end_of_events(rest).unwrap_or(rest.len());
                }
                refilled => refilled?,
            }
        };
        self.at += length;
        self.lost.count += 1;
        self.lost.first.get_or_insert(location);
        Ok(())
    }

    /// Returns the text of an object's member, even if it is broken.
    pub fn member(&mut self) -> Result<Vec<u8>, ReadError> {
        let text = self.attempt_mending(|scanner| {
            let token = scanner.value()?;
            match scanner.peek() {
                Ok(b',' | b'}') if scanner.is_lenient && token.kind == TokenKind::Nested => {
                    Ok(repair::with_nulls(&scanner.text(token)))
                }
                Ok(b',' | b'}') => Ok(scanner.text(token).into_owned()),
                next => next.and_then(|_| Err(scanner.unexpected("`,` or `}`"))),
            }
        });
        text?.map_err(|error| self.locate(error))
    }

    pub fn peek(&mut self) -> Result<u8, ReadError> {
        self.scan(|scanner| scanner.peek())
    }

    /// Calls `member` for each key of an object. `member` has to consume the value.
    pub fn object(
        &mut self,
        mut member: impl FnMut(&mut Self, &[u8]) -> Result<(), ReadError>,
    ) -> Result<(), ReadError> {
        self.items(b'{', b'}', "an object", |stream| {
            let key =
                stream.scan(|scanner| scanner.key().map(|key| scanner.text(key).into_owned()))?;
            member(stream, &key)
        })
    }

    /// Calls `element` for each element of an array. `element` has to consume it.
    pub fn array(
        &mut self,
        element: impl FnMut(&mut Self) -> Result<(), ReadError>,
    ) -> Result<(), ReadError> {
        self.items(b'[', b']', "an array", element)
    }

    #[inline]
    fn items(
        &mut self,
        open: u8,
        close: u8,
        what: &'static str,
        mut item: impl FnMut(&mut Self) -> Result<(), ReadError>,
    ) -> Result<(), ReadError> {
        self.scan(|scanner| scanner.expect(open, what))?;
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(self.locate(too_deep(self.at)));
        }
        let mut is_first = true;
        while self.scan(|scanner| scanner.next_item(close, is_first))? {
            is_first = false;
            item(self)?;
        }
        self.depth -= 1;
        Ok(())
    }

    /// Passes over a value of any size.
    pub fn skip(&mut self) -> Result<(), ReadError> {
        match self.peek()? {
            b'{' => self.object(|stream, _| stream.skip()),
            b'[' => self.array(Self::skip),
            _ => self.scan(|scanner| scanner.value().map(drop)),
        }
    }

    /// Returns a value's text, as [`Scanner::text`] gives it.
    pub fn text(&mut self) -> Result<Vec<u8>, ReadError> {
        self.scan(|scanner| scanner.value().map(|token| scanner.text(token).into_owned()))
    }

    /// Fails if anything but white space is left.
    pub fn expect_end(&mut self) -> Result<(), ReadError> {
        // DOS marks the end of a file with this byte.
        const SUBSTITUTE: u8 = 0x1a;
        let rest = self.scan(|scanner| {
            scanner.at += usize::from(scanner.peek()? == SUBSTITUTE);
            scanner.peek()?;
            Err::<(), _>(scanner.unexpected("the end of the file"))
        });
        if matches!(rest, Err(ReadError::CutShort)) { Ok(()) } else { rest }
    }

    /// Drops what has been scanned and reads more. The buffer grows if one value fills it.
    #[cold]
    fn refill(&mut self) -> Result<(), ReadError> {
        self.bytes_before += self.at as u64;
        self.count_lines();
        self.lines_counted_to = 0;
        self.buffer.copy_within(self.at..self.len, 0);
        (self.len, self.at) = (self.len - self.at, 0);
        if self.len == MAX_VALUE_BYTES {
            let cause = format!("one event or value is over {} MiB", MAX_VALUE_BYTES >> 20);
            return Err(self.locate(ScanError::Invalid(0, cause.into())));
        }
        if self.len == self.buffer.len() {
            self.buffer.resize(self.len * 2, 0);
        }
        let before = self.len;
        // A value is scanned anew after each refill, so each one reads as much as fits.
        while self.len < self.buffer.len() {
            match self.input.read(&mut self.buffer[self.len..]) {
                Ok(0) => break,
                Ok(read) => self.len += read,
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => break,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
        if self.len > before { Ok(()) } else { Err(ReadError::CutShort) }
    }

    fn count_lines(&mut self) {
        self.lines += line_feeds(&self.buffer[self.lines_counted_to..self.at]);
        self.lines_counted_to = self.at;
    }

    /// Turns an offset in the buffer into a line and an offset in the file.
    fn locate(&mut self, error: ScanError) -> ReadError {
        let ScanError::Invalid(at, cause) = error else { return ReadError::CutShort };
        self.count_lines();
        let line = self.lines + line_feeds(&self.buffer[self.at..at.max(self.at)]) + 1;
        ReadError::Invalid { line, offset: self.bytes_before + at as u64, cause: cause.into() }
    }
}

fn line_feeds(bytes: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', bytes).count() as u64
}
