//! The backend for NVIDIA GPUs, which records through CUPTI.
//!
//! [`lifecycle`] decides when CUPTI is attached and finalized, and [`attachment`] switches its
//! records on and off. Host calls arrive through [`callbacks`]. The GPU's work arrives through
//! [`buffers`], and [`decode`] translates it. [`nvtx`] and [`nccl`] work without CUPTI.

mod attachment;
mod buffer_size;
mod buffers;
mod call_state;
mod callback_table;
mod callbacks;
pub mod capture;
mod client;
mod clock;
pub mod cupti;
pub mod decode;
mod dependency;
mod device_launches;
pub mod driver;
mod gpu;
mod graph_sampling;
mod graphs;
mod guarded_calls;
mod held_records;
mod kineto;
pub mod layout;
mod leak;
mod lifecycle;
pub mod locate;
pub mod memory;
pub mod nccl;
pub mod nvtx;
mod older_graphs;
mod other_tools;
mod peer_copies;
mod readiness;
mod setup;
mod sharing;
mod untaken_branches;

use std::path::{Path, PathBuf};

pub use setup::{VENDOR, start_cuda};

use super::{Backend, CollectionSettings, DetachProgress};
use crate::os::per_process::PerProcess;
use crate::trace::activity::{Api, CorrelationId, Nanos};
use crate::tracer::intake::Intake;
use cupti::Cupti;
use driver::Driver;

static CUPTI: PerProcess<Cupti> = PerProcess::empty();

/// The CUDA backend. Its state is in [`lifecycle`], because the program's threads need it too.
pub struct Cuda {
    intake: &'static Intake,
    library_setting: Option<PathBuf>,
}

impl Cuda {
    pub fn new(intake: &'static Intake, library_setting: Option<&Path>) -> Self {
        Self { intake, library_setting: library_setting.map(Path::to_owned) }
    }

    /// Loads CUPTI. This is put off until a session starts, because by then the program has loaded
    /// its own copy, if it has one.
    fn load(&self) -> Result<&'static Cupti, String> {
        if let Some(cupti) = CUPTI.get() {
            return Ok(cupti);
        }
        let driver_major =
            Driver::loaded().and_then(|driver| driver.version()).map(|(major, _)| major);
        let cupti = Cupti::new(locate::cupti(self.library_setting.as_deref(), driver_major)?)?;
        Ok(CUPTI.get_or_init(|| cupti))
    }
}

impl Backend for Cuda {
    fn api(&self) -> Api {
        Api::Cuda
    }

    fn start(&mut self, collection: &CollectionSettings) -> Result<(), String> {
        let cupti = self.load().map_err(|why| format!("CUDA is not traced: {why}"))?;
        lifecycle::get().start(cupti, self.intake, collection)?;
        self.intake.inform(format!("CUPTI {} from {}", cupti.version, cupti.path().display()));
        if cupti.version.is_newer_than_known() {
            self.intake.warn(format!(
                "CUPTI {} is newer than this gpufetto knows; only the known part of its records is read",
                cupti.version
            ));
        }
        Ok(())
    }

    fn flush(&mut self, now: Nanos) -> Option<Nanos> {
        Some(lifecycle::get().flush(now))
    }

    fn finished_but_undelivered(&mut self) -> Vec<CorrelationId> {
        lifecycle::get().finished_but_undelivered()
    }

    fn pause(&mut self) {
        lifecycle::get().pause();
    }

    fn stop(&mut self) {
        lifecycle::get().stop();
    }

    fn detach(&mut self, is_last_try: bool) -> DetachProgress {
        lifecycle::get().try_detach(is_last_try)
    }

    fn switch_off(&mut self) {
        lifecycle::get().park_for_exit();
    }
}
