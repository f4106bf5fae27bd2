//! Finds where things end in the broken JSON that some releases of PyTorch write: keys with no
//! value, and names whose quotes and backslashes are not escaped.

use super::json::{Kind, Scan, Scanner, Stop, Token};

/// What an event can start with. Not `id`, which the objects in a list of GPUs start with too.
const EVENT_KEYS: [&[u8]; 8] = [b"ph", b"name", b"cat", b"pid", b"tid", b"ts", b"dur", b"args"];

impl Scanner<'_> {
    /// A value that is missing, or a string that ends only where what follows makes sense.
    #[cold]
    pub fn broken_value(&mut self) -> Scan<Token> {
        let is_member = self.bytes[..self.at].trim_ascii_end().ends_with(b":");
        match self.bytes[self.at] {
            b'"' => {}
            _ if is_member => return Ok(Token { kind: Kind::Plain, start: self.at, end: self.at }),
            // In an array there is no key to move past, so an empty value would come for ever.
            _ => return Err(self.unexpected("a value")),
        }
        let start = self.at + 1;
        // Of all quotes that could end it, the first outside braces: a name may hold JSON.
        let mut braces = 0_usize;
        for (end, &byte) in (start..).zip(&self.bytes[start..]) {
            match byte {
                b'\n' => break,
                b'{' if starts_with_key(&self.bytes[end + 1..], &[b"ph"]) => break,
                b'{' => braces += 1,
                b'}' => braces = braces.saturating_sub(1),
                b'"' if braces == 0 && Self::new(self.bytes, end + 1).ends_value(is_member)? => {
                    self.at = end + 1;
                    return Ok(Token { kind: Kind::Escaped, start, end });
                }
                _ if end + 1 == self.bytes.len() => return Err(Stop::Incomplete),
                _ => {}
            }
        }
        Err(Stop::Invalid(start, "this string does not end".into()))
    }

    fn ends_value(&mut self, is_member: bool) -> Scan<bool> {
        let close = if is_member { b'}' } else { b']' };
        let next = self.peek()?;
        self.at += 1;
        match next {
            b',' if is_member => match self.key() {
                Err(Stop::Incomplete) => Err(Stop::Incomplete),
                key => Ok(key.is_ok()),
            },
            b',' => Ok(true),
            // The file's last byte may be this very brace.
            _ if next == close => Ok(self.peek().map_or(true, |byte| b",]}".contains(&byte))),
            _ => Ok(false),
        }
    }
}

/// Where the event after the one at the start of `bytes` begins.
pub fn next_event(bytes: &[u8]) -> Option<usize> {
    memchr::memchr_iter(b'{', bytes).filter(|&at| at > 0).find(|&at| {
        let before = bytes[..at].trim_ascii_end().strip_suffix(b",");
        let follows_one = before.is_some_and(|before| before.trim_ascii_end().ends_with(b"}"));
        starts_with_key(&bytes[at + 1..], if follows_one { &EVENT_KEYS } else { &EVENT_KEYS[..1] })
    })
}

/// Where the list ends whose last event is at the start of `bytes`.
pub fn end_of_events(bytes: &[u8]) -> Option<usize> {
    memchr::memchr_iter(b']', bytes).find(|&at| bytes[..at].trim_ascii_end().ends_with(b"}"))
}

/// Fills in the missing values of an object that has no white space.
pub fn with_nulls(object: &[u8]) -> Vec<u8> {
    String::from_utf8_lossy(object).replace("\":,", "\":null,").replace("\":}", "\":null}").into()
}

fn starts_with_key(bytes: &[u8], keys: &[&[u8]]) -> bool {
    let is_key = |key: &&[u8]| {
        let rest = bytes.trim_ascii_start().strip_prefix(b"\"")?.strip_prefix(*key)?;
        rest.strip_prefix(b"\"")?.trim_ascii_start().strip_prefix(b":")
    };
    keys.iter().any(|key| is_key(key).is_some())
}
