//! Finds where events end in the broken JSON that some releases of PyTorch write. It has keys with
//! no value, and names whose quotes and backslashes are not escaped.

/// An event can start with any of these keys. `id` is left out, because the objects in a list of
/// GPUs start with it too.
const EVENT_KEYS: [&[u8]; 8] = [b"ph", b"name", b"cat", b"pid", b"tid", b"ts", b"dur", b"args"];

/// Returns the offset of the event that follows the broken one at the start of `bytes`.
pub fn next_event(bytes: &[u8]) -> Option<usize> {
    memchr::memchr_iter(b'{', bytes).filter(|&at| at > 0).find(|&at| {
        let before = bytes[..at].trim_ascii_end().strip_suffix(b",");
        let follows_object = before.is_some_and(|before| before.trim_ascii_end().ends_with(b"}"));
        let keys = if follows_object { &EVENT_KEYS } else { &EVENT_KEYS[..1] };
        starts_with_key(&bytes[at + 1..], keys)
    })
}

/// Returns the offset of the `]` that ends a list whose last event is at the start of `bytes`.
pub fn end_of_events(bytes: &[u8]) -> Option<usize> {
    memchr::memchr_iter(b']', bytes).find(|&at| bytes[..at].trim_ascii_end().ends_with(b"}"))
}

/// Writes `null` for each missing value of an object that has no white space.
pub fn with_nulls(object: &[u8]) -> Vec<u8> {
    String::from_utf8_lossy(object).replace("\":,", "\":null,").replace("\":}", "\":null}").into()
}

/// Returns whether `bytes` start with one of `keys`, in quotes and followed by a colon.
pub fn starts_with_key(bytes: &[u8], keys: &[&[u8]]) -> bool {
    let after_key = |key: &[u8]| {
        let rest = bytes.trim_ascii_start().strip_prefix(b"\"")?.strip_prefix(key)?;
        rest.strip_prefix(b"\"")?.trim_ascii_start().strip_prefix(b":")
    };
    keys.iter().any(|key| after_key(key).is_some())
}
