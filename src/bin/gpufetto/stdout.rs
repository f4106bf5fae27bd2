//! Text for standard output.

use std::io::{self, Write};

use gpufetto::command_line::text;
use serde::Serialize;

/// Writes to standard output. A reader that has seen enough, such as `head`, is no error.
pub fn print(text: &str) -> io::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

/// Formats `value` as JSON with nothing in it that a terminal would obey.
///
/// `serde_json` escapes only the characters below a space. The other controls can occur only
/// inside strings, where an escape parses to the same value.
pub fn json(value: &impl Serialize) -> serde_json::Result<String> {
    let mut text = String::new();
    for character in serde_json::to_string_pretty(value)?.chars() {
        if character <= '~' || !text::controls_terminal(character) {
            text.push(character);
        } else {
            for unit in character.encode_utf16(&mut [0; 2]) {
                text += &format!("\\u{unit:04x}");
            }
        }
    }
    Ok(text + "\n")
}
