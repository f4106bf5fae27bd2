//! Walks a JSON file's outer levels piece by piece, holding one value at a time.

use std::io::{self, Read};

use super::json::{self, Kind, MAX_DEPTH, Scan, Scanner, Stop};
use super::mend;
use super::trace::ReadError;

const MAX_VALUE_BYTES: usize = 64 << 20;
const FIRST_CAPACITY: usize = 1 << 20;

/// How often something was wrong, and what it was the first time.
#[derive(Default)]
pub struct Faults {
    pub count: u64,
    pub first: Option<ReadError>,
}

pub struct Stream<'a> {
    input: &'a mut dyn Read,
    buffer: Vec<u8>,
    /// `buffer[at..len]` is what has been read and not scanned.
    at: usize,
    len: usize,
    /// The bytes and lines that came before the buffer.
    bytes_before: u64,
    lines_before: u64,
    depth: usize,
    /// Broken values that could be read all the same, and events that could not.
    pub mended: Faults,
    pub lost: Faults,
}

impl Faults {
    fn add(&mut self, first: Option<ReadError>) {
        self.count += 1;
        self.first = self.first.take().or(first);
    }
}

impl<'a> Stream<'a> {
    pub fn new(input: &'a mut dyn Read) -> Self {
        Self {
            input,
            buffer: vec![0; FIRST_CAPACITY],
            at: 0,
            len: 0,
            bytes_before: 0,
            lines_before: 0,
            depth: 0,
            mended: Faults::default(),
            lost: Faults::default(),
        }
    }

    /// Runs `scan` on what comes next. It is run again with more bytes if they
    /// run out, so it must change nothing until it has scanned all that it needs.
    #[inline]
    pub fn scan<T>(
        &mut self,
        scan: impl FnMut(&mut Scanner<'_>) -> Scan<T>,
    ) -> Result<T, ReadError> {
        self.attempt(false, scan)?.map_err(|stop| self.locate(stop))
    }

    /// The inner error is about the value, which is then still to be scanned.
    #[inline]
    fn attempt<T>(
        &mut self,
        is_lenient: bool,
        mut scan: impl FnMut(&mut Scanner<'_>) -> Scan<T>,
    ) -> Result<Scan<T>, ReadError> {
        loop {
            let mut scanner = Scanner { bytes: &self.buffer[..self.len], at: self.at, is_lenient };
            match scan(&mut scanner) {
                Err(Stop::Incomplete) => self.refill()?,
                Err(stop) => return Ok(Err(stop)),
                Ok(value) => {
                    self.at = scanner.at;
                    return Ok(Ok(value));
                }
            }
        }
    }

    /// Tries once more, leniently, if the value is broken.
    #[inline]
    fn attempt_mending<T>(
        &mut self,
        mut scan: impl FnMut(&mut Scanner<'_>) -> Scan<T>,
    ) -> Result<Scan<T>, ReadError> {
        let stop = match self.attempt(false, &mut scan)? {
            Ok(value) => return Ok(Ok(value)),
            Err(stop) => stop,
        };
        // Before the buffer moves on.
        let first = self.mended.first.is_none().then(|| self.locate(stop));
        let mended = self.attempt(true, scan)?;
        if mended.is_ok() {
            self.mended.add(first);
        }
        Ok(mended)
    }

    /// Calls `event` for each element of an array. One that is broken costs only itself.
    pub fn events(
        &mut self,
        mut event: impl FnMut(&mut Scanner<'_>) -> Scan<()>,
    ) -> Result<(), ReadError> {
        self.scan(|scanner| scanner.expect(b'[', "an array"))?;
        let has_phases = memchr::memmem::find(&self.buffer[self.at..self.len], b"\"ph\"").is_some();
        let mut is_first = true;
        loop {
            match self.peek()? {
                // Writers that run side by side have left out commas, and doubled them.
                b',' => self.at += 1,
                b']' => return self.scan(|scanner| scanner.expect(b']', "`]`")),
                _ => match self.attempt_mending(&mut event)? {
                    Ok(()) => is_first = false,
                    // It is a list of something else.
                    Err(stop) if is_first && !has_phases => return Err(self.locate(stop)),
                    Err(stop) => self.lose_event(stop)?,
                },
            }
        }
    }

    #[cold]
    fn lose_event(&mut self, stop: Stop) -> Result<(), ReadError> {
        let first = self.lost.first.is_none().then(|| self.locate(stop));
        let length = loop {
            if let Some(length) = mend::next_event(&self.buffer[self.at..self.len]) {
                break length;
            }
            match self.refill() {
                Err(ReadError::CutShort) => {
                    let rest = &self.buffer[self.at..self.len];
                    break mend::end_of_events(rest).unwrap_or(rest.len());
                }
                refilled => refilled?,
            }
        };
        self.at += length;
        self.lost.add(first);
        Ok(())
    }

    /// The text of an object's member, even if it is broken.
    pub fn member(&mut self) -> Result<Vec<u8>, ReadError> {
        let text = self.attempt_mending(|scanner| {
            let token = scanner.value()?;
            match scanner.peek() {
                Ok(b',' | b'}') if scanner.is_lenient && token.kind == Kind::Nested => {
                    Ok(mend::with_nulls(&scanner.text(token)))
                }
                Ok(b',' | b'}') => Ok(scanner.text(token).into_owned()),
                next => next.and_then(|_| Err(scanner.unexpected("`,` or `}`"))),
            }
        });
        text?.map_err(|stop| self.locate(stop))
    }

    pub fn peek(&mut self) -> Result<u8, ReadError> {
        self.scan(|scanner| scanner.peek())
    }

    /// Calls `member` for each key of an object. It has to consume the value.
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
            return Err(self.locate(json::too_deep(self.at)));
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

    /// A value's text, as [`Scanner::text`] gives it.
    pub fn text(&mut self) -> Result<Vec<u8>, ReadError> {
        self.scan(|scanner| scanner.value().map(|token| scanner.text(token).into_owned()))
    }

    pub fn expect_end(&mut self) -> Result<(), ReadError> {
        // The end-of-file mark of DOS.
        const SUBSTITUTE: u8 = 0x1a;
        let rest = self.scan(|scanner| {
            scanner.at += usize::from(scanner.peek()? == SUBSTITUTE);
            scanner.peek()?;
            Err::<(), _>(scanner.unexpected("the end of the file"))
        });
        if matches!(rest, Err(ReadError::CutShort)) { Ok(()) } else { rest }
    }

    #[cold]
    fn refill(&mut self) -> Result<(), ReadError> {
        self.bytes_before += self.at as u64;
        self.lines_before += memchr::memchr_iter(b'\n', &self.buffer[..self.at]).count() as u64;
        self.buffer.copy_within(self.at..self.len, 0);
        (self.len, self.at) = (self.len - self.at, 0);
        if self.len == MAX_VALUE_BYTES {
            let cause = format!("one event or value is over {} MiB", MAX_VALUE_BYTES >> 20);
            return Err(self.locate(Stop::Invalid(0, cause.into())));
        }
        if self.len == self.buffer.len() {
            self.buffer.resize(self.len * 2, 0);
        }
        let before = self.len;
        // Filling it whole keeps the rescans of a large value few.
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

    fn locate(&self, stop: Stop) -> ReadError {
        let Stop::Invalid(at, cause) = stop else { return ReadError::CutShort };
        let line =
            self.lines_before + memchr::memchr_iter(b'\n', &self.buffer[..at]).count() as u64 + 1;
        ReadError::Invalid { line, offset: self.bytes_before + at as u64, cause: cause.into() }
    }
}
