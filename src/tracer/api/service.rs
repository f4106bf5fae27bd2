//! Carries out the calls of the public APIs, in the copy that traces the process.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::abi::{Datum, Field, Kind, ProgramEvent, Request, Span};
use crate::os::library::Library;
use crate::os::{self, clock, pci};
use crate::trace::activity::{
    Activity, Api, Arg, Args, Call, CorrelationId, Device, DeviceId, Direction, HostEvent,
    Interval, KernelCache, Name, NameCache, Place, RangeId, Role, StreamId, Value, Work, WorkKind,
    name_from_bytes,
};
use crate::tracer::backend::cuda::{self, Cuda, driver};
use crate::tracer::backend::custom::Custom;
use crate::tracer::backend::ranges;
use crate::tracer::intake::Payload;
use crate::tracer::session::runtime::{REQUEST_WAIT, Runtime};
use crate::tracer::session::settings::Settings;
use crate::tracer::{annotate, intake};

thread_local! {
    static CACHES: RefCell<Caches> = RefCell::default();
}

#[derive(Default)]
struct Caches {
    names: NameCache,
    kernels: KernelCache,
}

pub fn on_request(request: &Request<'_>) -> Result<u64, String> {
    static DEVICES: AtomicU32 = AtomicU32::new(0);
    static LAUNCHES: AtomicU64 = AtomicU64::new(1);
    match *request {
        Request::Record { path, settings } => {
            let (runtime, settings) = prepare(settings)?;
            let path = Path::new(OsStr::from_bytes(path.get()));
            runtime
                .record(path, settings)
                .map_err(|error| format!("cannot write {}: {error}", path.display()))
        }
        Request::Finish { handle } => Runtime::get()
            .finish(handle)
            .map(|()| 0)
            .map_err(|error| format!("the trace is incomplete: {error}")),
        Request::Register { settings } => {
            let (runtime, settings) = prepare(settings)?;
            runtime.register(settings);
            Ok(0)
        }
        Request::AddDevice { name, vendor } => {
            let runtime = Runtime::get();
            let ordinal = DEVICES.fetch_add(1, Ordering::Relaxed);
            let name = name_from_bytes(name.get()).to_string();
            let mut device = Device::new(device_id(ordinal), name, &name_from_bytes(vendor.get()));
            device.machine_index += pci::gpus().len() as u32;
            runtime.add_backend(Custom { intake: runtime.intake, device }, REQUEST_WAIT);
            Ok(ordinal.into())
        }
        Request::NextLaunch => Ok(LAUNCHES.fetch_add(1, Ordering::Relaxed)),
    }
}

/// CUPTI can attach at any time, so CUDA is traced with no help from the environment.
fn prepare(settings: Span<'_>) -> Result<(&'static Runtime, Settings), String> {
    let runtime = Runtime::get();
    let settings = runtime.settings_with(&String::from_utf8_lossy(settings.get()))?;
    if Library::system(driver::LIBRARY_NAME).is_ok() {
        runtime
            .add_backend(Cuda::new(runtime.intake, settings.library(&cuda::VENDOR)), REQUEST_WAIT);
    }
    Ok((runtime, settings))
}

#[inline]
pub fn on_event(event: &ProgramEvent<'_>) {
    match *event {
        ProgramEvent::Push { name, fields } if fields.get().is_empty() => {
            ranges::push(name.get(), None, Payload::None)
        }
        ProgramEvent::Mark { name, fields } if fields.get().is_empty() => {
            ranges::mark(name.get(), None, Payload::None)
        }
        ProgramEvent::Pop => ranges::pop(None, Payload::None),
        ProgramEvent::Counter { name, value } => ranges::counter(name.get(), value),
        ProgramEvent::Trigger { name } => {
            Runtime::if_started()
                .inspect(|runtime| runtime.trigger(name_from_bytes(name.get()).to_string()));
        }
        // The rest does not fit the journal's fixed entries.
        _ => {
            let Some(intake) = intake::recording() else { return };
            let cached = CACHES.try_with(|caches| caches.borrow_mut().translate(event));
            let record = cached.unwrap_or_else(|_| Caches::default().translate(event));
            let is_lost = record.is_some_and(|record| !intake.submit(record));
            if is_lost && matches!(event, ProgramEvent::Push { .. }) {
                ranges::push_lost();
            }
        }
    }
}

impl Caches {
    fn translate(&mut self, event: &ProgramEvent<'_>) -> Option<Activity> {
        let thread = os::thread::current();
        let time = clock::now();
        Some(Activity::Host(match *event {
            ProgramEvent::Push { name, fields } => {
                let id = RangeId::Nested { domain: None };
                HostEvent::RangeBegin {
                    thread,
                    time,
                    id,
                    name: self.name(name),
                    args: self.args(fields),
                }
            }
            ProgramEvent::Mark { name, fields } => {
                let name = self.name(name);
                let args = self.args(fields);
                HostEvent::Mark { place: Place::Thread(thread), time, name, category: None, args }
            }
            ProgramEvent::Launch { name, start, id } => {
                let call = Call::new(
                    self.name(name),
                    Role::LaunchKernel,
                    thread,
                    Interval::new(start, time),
                );
                let stack =
                    intake::recording().and_then(|it| annotate::on_call(call.role, start, it));
                HostEvent::Call(Call { correlation: correlation(id), stack, ..call })
            }
            ProgramEvent::Work {
                kind,
                name,
                device,
                stream,
                time: [start, end],
                launch,
                bytes,
                fields,
            } => {
                let mut args = self.args(fields);
                let (kind, name) = match kind {
                    Kind::Kernel => {
                        let kernel = self.kernels.get(name.get(), None, 0, |_| {});
                        args.shared = Some(kernel.args);
                        (WorkKind::Kernel, kernel.name)
                    }
                    Kind::Copy => (WorkKind::Copy(Direction::Unknown), self.name(name)),
                    Kind::Fill => (WorkKind::Fill, self.name(name)),
                };
                let stream = StreamId { api: Api::Custom, scope: device, number: stream.into() };
                let work =
                    Work::new(kind, name, Interval::new(start, end), device_id(device), stream);
                let bytes = Some(bytes).filter(|&bytes| bytes > 0);
                return Some(Activity::Work(Work {
                    correlation: correlation(launch),
                    bytes,
                    args,
                    ..work
                }));
            }
            ProgramEvent::Pop | ProgramEvent::Counter { .. } | ProgramEvent::Trigger { .. } => {
                return None;
            }
        }))
    }

    fn name(&mut self, text: Span<'_>) -> Name {
        self.names.get(text.get())
    }

    fn args(&mut self, fields: Span<'_, Field<'_>>) -> Args {
        let args = fields.get().iter().map(|field| Arg {
            name: self.name(field.name),
            value: match field.value {
                Datum::Bool(value) => Value::Bool(value),
                Datum::Int(value) => Value::Int(value),
                Datum::Uint(value) => Value::Uint(value),
                Datum::Float(value) => Value::Float(value),
                Datum::Text(text) => Value::Text(name_from_bytes(text.get())),
            },
        });
        Vec::from_iter(args).into()
    }
}

fn device_id(ordinal: u32) -> DeviceId {
    DeviceId { api: Api::Custom, ordinal }
}

fn correlation(launch: u64) -> Option<CorrelationId> {
    (launch != 0).then(|| CorrelationId::new(Api::Custom, launch))
}
