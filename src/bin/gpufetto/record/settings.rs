//! Decides which of the command line's settings go to processes that are already running.
//!
//! A program that `record` starts has all the settings in its environment. A running process gets
//! them from the session, and a session may not set those that could make it load code. Only
//! `--attach` can pass those on, as it loads gpufetto.

use gpufetto::command_line::settings;
use gpufetto::command_line::settings::{Author, SettingError, Settings};

use crate::cli::{RecordingArgs, TargetArgs};

/// The settings, split by who may set them. Each part is quoted as `Settings::apply` expects.
pub struct SplitSettings {
    /// The settings that are sent to every process in the session.
    pub for_session: String,
    /// The settings that no session may set, which `--attach` gives to the library that it loads.
    pub for_attach: String,
}

impl SplitSettings {
    /// Fails on a setting that could reach no process at all.
    pub fn new(
        args: &RecordingArgs,
        targets: &TargetArgs,
        has_program: bool,
    ) -> Result<Self, SettingError> {
        let asks_for_running_jobs = !has_program || targets.names_any();
        let mut for_session = Vec::new();
        let mut for_attach = Vec::new();
        for setting in args.all_settings() {
            // A job that the user did not ask for can still join a system trace. It keeps its own
            // settings, except for the layout, which has to suit the same version of Perfetto.
            if !asks_for_running_jobs && !setting.starts_with("layout=") {
                continue;
            }
            match Settings::default().set(&setting, Author::Session) {
                Ok(()) => for_session.push(settings::quote(&setting)),
                // With `--kernel-metrics`, `record` itself loads this library.
                Err(_)
                    if args.kernel_metrics.is_some() && setting.starts_with("cupti_library=") =>
                {
                    for_attach.push(settings::quote(&setting));
                }
                Err(error) if !has_program && !targets.attach => return Err(error),
                Err(_) => for_attach.push(settings::quote(&setting)),
            }
        }
        Ok(Self { for_session: for_session.join(" "), for_attach: for_attach.join(" ") })
    }
}
