//! A program that links gpufetto shares the globals of `tracing` with it. gpufetto's own log must
//! never reach that program's subscriber.
#![cfg(feature = "tracing")]

use std::env;
use std::process::Command;
use std::sync::Mutex;

use tracing::level_filters::LevelFilter;
use tracing::subscriber::Interest;
use tracing::{Event, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

/// This variable is set in the child process that plays the program.
const IS_THE_PROGRAM: &str = "GPUFETTO_TEST_IS_THE_PROGRAM";

/// The target of every callsite and event that a subscriber has been shown.
static SEEN: Mutex<Vec<&str>> = Mutex::new(Vec::new());

struct Spy;

impl<S: Subscriber> Layer<S> for Spy {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        SEEN.lock().unwrap().push(metadata.target());
        Interest::always()
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        SEEN.lock().unwrap().push(event.metadata().target());
    }
}

fn program() {
    let record = || gpufetto::record("trace.pftrace", "").unwrap().finish().unwrap();
    record();
    assert_eq!(LevelFilter::current(), LevelFilter::OFF);
    assert!(!tracing::dispatcher::has_been_set());

    let spy = || tracing_subscriber::registry().with(Spy);
    tracing::subscriber::with_default(spy(), record);
    spy().init();
    record();
    tracing::trace!(target: "program", "its own");
    let mut seen = SEEN.lock().unwrap();
    seen.dedup();
    assert_eq!(*seen, ["program"]);
}

/// The test runs itself again as a child, which has an environment and a standard error of its own.
#[test]
fn neither_its_global_nor_its_scoped_subscriber_sees_our_events() {
    if env::var_os(IS_THE_PROGRAM).is_some() {
        return program();
    }
    let folder = tempfile::tempdir().unwrap();
    let output = Command::new(env::current_exe().unwrap())
        .current_dir(&folder)
        .env_clear()
        .envs([(IS_THE_PROGRAM, "1"), ("GPUFETTO_LOG", "trace")])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(stderr.matches("a session starts").count(), 3, "{stderr}");
}
