//! Time limits that a test may change, so that it need not wait them out or be timed by them.

use std::env;
use std::time::Duration;

/// A debug build reads overrides from this variable, as in `traced_answer=1s detach=500ms`.
const OVERRIDES: &str = "GPUFETTO_TEST_TIME_LIMITS";

/// How long to wait for something that may never come.
#[derive(Clone, Copy)]
pub struct TimeLimit {
    name: &'static str,
    default: Duration,
}

impl TimeLimit {
    /// Makes a limit that a test can override under `name`.
    pub const fn seconds(name: &'static str, seconds: u64) -> Self {
        Self { name, default: Duration::from_secs(seconds) }
    }

    /// Does the same for a limit that is given in milliseconds.
    pub const fn milliseconds(name: &'static str, milliseconds: u64) -> Self {
        Self { name, default: Duration::from_millis(milliseconds) }
    }

    /// Returns the limit. A release build always gets the default, and does not read the
    /// environment.
    pub fn get(self) -> Duration {
        if !cfg!(debug_assertions) {
            return self.default;
        }
        self.with_overrides(&env::var(OVERRIDES).unwrap_or_default())
    }

    fn with_overrides(self, overrides: &str) -> Duration {
        let mut pairs = overrides.split_whitespace().filter_map(|pair| pair.split_once('='));
        let own = pairs.find(|&(name, _)| name == self.name);
        own.and_then(|(_, value)| humantime::parse_duration(value).ok()).unwrap_or(self.default)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_limits_own_name_overrides_it() {
        let limit = TimeLimit::seconds("stop", 10);
        assert_eq!(limit.with_overrides("start=1s stop=250ms"), Duration::from_millis(250));
        assert_eq!(limit.with_overrides("traced_stop=1s"), Duration::from_secs(10));
    }
}
