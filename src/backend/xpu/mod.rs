//! Intel GPUs, through PTI.

pub mod decode;
pub mod loader;
pub mod pti;
mod setup;

pub use setup::VENDOR;

use super::lender::Lender;
use super::registry::Registry;
use super::{Backend, Collection, HostCalls};
use crate::activity::{Api, Count, Nanos};
use crate::intake::Intake;
use crate::os::per_process::PerProcess;
use crate::os::{self, clock, lock};
use decode::{Decoder, kind};
use pti::{API_GROUPS, Pti};

static PTI: PerProcess<Pti> = PerProcess::empty();
static LENDER: PerProcess<Lender<Decoder>> = PerProcess::empty();

pub struct Xpu {
    intake: &'static Intake,
    pti: &'static Pti,
    registries: Vec<Registry>,
    kinds: Vec<u32>,
}

impl Xpu {
    pub fn new(intake: &'static Intake, pti: Pti) -> Self {
        Self { intake, pti: PTI.get_or_init(|| pti), registries: Vec::new(), kinds: Vec::new() }
    }

    fn enable(&mut self, collection: &Collection) -> Result<(), String> {
        let lender = LENDER.get_or_init(Lender::default);
        self.pti.take_over(on_request, on_complete, clock::now_for_vendor)?;
        if self.registries.is_empty() {
            self.registries = API_GROUPS.map(|group| self.pti.functions(group)).into();
        }
        *lock(&lender.decoder) = Some(Decoder::new(&self.registries, collection));
        for kind in [kind::KERNEL, kind::COPY, kind::FILL, kind::PEER_COPY] {
            self.pti.switch_kind(kind, true)?;
            self.kinds.push(kind);
        }
        let mut optional = vec![kind::SYNCHRONIZATION, kind::OVERHEAD];
        if collection.host_calls != HostCalls::None || !collection.calls.is_empty() {
            optional.extend([kind::DRIVER_CALL, kind::RUNTIME_CALL, kind::EXTERNAL_ID]);
        }
        self.kinds
            .extend(optional.into_iter().filter(|&kind| self.pti.switch_kind(kind, true).is_ok()));
        Ok(())
    }

    fn disable(&mut self) {
        for kind in self.kinds.drain(..).rev() {
            if let Err(why) = self.pti.switch_kind(kind, false) {
                self.intake.warn(format!("Level Zero tracing stays on: {why}"));
            }
        }
    }
}

impl Backend for Xpu {
    fn api(&self) -> Api {
        Api::LevelZero
    }

    fn start(&mut self, collection: &Collection) -> Result<(), String> {
        self.enable(collection).map_err(|why| {
            self.disable();
            format!("Level Zero is not traced: {why}")
        })?;
        self.intake.inform(format!("PTI from {}", self.pti.path.display()));
        Ok(())
    }

    /// PTI makes a record when the program waits for the work, so what is in flight is not known.
    fn flush(&mut self, _now: Nanos) -> Option<Nanos> {
        if self.pti.flush().is_err() {
            self.intake.count(Count::VendorLossUnknown, 1);
        }
        None
    }

    fn stop(&mut self) {
        self.disable();
        self.flush(clock::now());
        if LENDER.get().is_some_and(|lender| lender.close() > 0) {
            self.intake.count(Count::VendorLossUnknown, 1);
        }
    }
}

/// # Safety
/// Only PTI calls this, with pointers to write to.
#[allow(unsafe_code)]
unsafe extern "C" fn on_request(buffer: *mut *mut u8, size: *mut usize) {
    // PTI does not survive a refusal.
    let lent = os::contain(None, || LENDER.get_or_init(Lender::default).lend(false));
    // SAFETY: the caller's promise.
    unsafe { super::lender::hand_over(lent, buffer, size) };
}

/// # Safety
/// Only PTI calls this, with a buffer that it is done with.
#[allow(unsafe_code)]
unsafe extern "C" fn on_complete(address: *mut u8, _: usize, valid: usize) {
    let (Some(pti), Some(lender)) = (PTI.get(), LENDER.get()) else { return };
    // SAFETY: the caller's promise; and the addresses that the decoder follows are names.
    unsafe {
        lender.take_back(
            address,
            valid,
            |buffer, offsets| pti.record_offsets(buffer, offsets),
            |decoder, record, out| decoder.decode(record, |name| os::library::string_at(name), out),
        );
    }
}
