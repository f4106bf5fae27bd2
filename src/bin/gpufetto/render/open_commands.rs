//! The commands with which a report's reader opens each finding on the timeline.

use std::path::PathBuf;

use gpufetto::command_line::model::Nanos;
use gpufetto::command_line::text;

/// A longer command is not worth repeating under each finding.
const MAX_COMMAND_BYTES: usize = 400;

/// Holds the start of each command. The default has none, for inputs that cannot be read again.
#[derive(Default)]
pub struct OpenCommands(Option<String>);

impl OpenCommands {
    /// The scope is part of the command, since it decides which findings there are.
    pub fn new(inputs: &[PathBuf], scope_flags: Vec<String>) -> Self {
        let paths = inputs.iter().map(|path| match path.to_string_lossy() {
            flag_like if flag_like.starts_with('-') => format!("./{flag_like}"),
            path => path.into_owned(),
        });
        let words = paths.chain(scope_flags);
        let words = Vec::from_iter(words.map(|word| text::printable(&text::shell_word(&word))));
        let command = format!("gpufetto open {}", words.join(" "));
        let is_short = command.len() <= MAX_COMMAND_BYTES;
        Self(Some(if is_short { command } else { "this command again, with --open".to_owned() }))
    }

    pub fn for_finding(&self, number: usize) -> Option<String> {
        Some(format!("{} --finding {number}", self.0.as_ref()?))
    }

    pub fn for_moment(&self, at: Nanos) -> Option<String> {
        Some(format!("{} --at {}", self.0.as_ref()?, text::moment(at)))
    }
}
