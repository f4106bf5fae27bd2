//! Carries out the calls of the public APIs, in the copy that traces the process.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::abi::{
    AbiSlice, AcceleratorWorkKind, ApiRequest, EventField, EventFieldValue, ProgramEvent,
};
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
use crate::tracer::sampler;
use crate::tracer::session::runtime::{REQUEST_WAIT, Runtime};
use crate::tracer::session::settings::Settings;
use crate::tracer::{annotate, intake};

thread_local! {
    static CONVERTER: RefCell<EventConverter> = RefCell::default();
}

/// Turns the program's events into records, and caches the names that one thread has used.
#[derive(Default)]
struct EventConverter {
    names: NameCache,
    kernels: KernelCache,
}

pub fn on_request(request: &ApiRequest<'_>) -> Result<u64, String> {
    static DEVICES: AtomicU32 = AtomicU32::new(0);
    static LAUNCHES: AtomicU64 = AtomicU64::new(1);
    match *request {
        ApiRequest::Record { path, settings } => {
            let (runtime, settings) = prepare_session(settings)?;
            let path = Path::new(OsStr::from_bytes(path.get()));
            runtime
                .record(path, settings)
                .map_err(|error| format!("cannot write {}: {error}", path.display()))
        }
        ApiRequest::Finish { handle } => Runtime::get()
            .finish(handle)
            .map(|()| 0)
            .map_err(|error| format!("the trace is incomplete: {error}")),
        ApiRequest::Register { settings } => {
            let (runtime, settings) = prepare_session(settings)?;
            runtime.register(settings);
            Ok(0)
        }
        ApiRequest::AddDevice { name, vendor } => {
            let runtime = Runtime::get();
            let ordinal = DEVICES.fetch_add(1, Ordering::Relaxed);
            let name = name_from_bytes(name.get()).to_string();
            let mut device = Device::new(device_id(ordinal), name, &name_from_bytes(vendor.get()));
            // Accelerators are numbered after the machine's GPUs.
            device.machine_index += pci::gpus().len() as u32;
            runtime.add_backend(Custom { intake: runtime.intake, device }, REQUEST_WAIT);
            Ok(ordinal.into())
        }
        ApiRequest::NextLaunch => Ok(LAUNCHES.fetch_add(1, Ordering::Relaxed)),
    }
}

/// Starts the runtime, parses `settings`, and adds the CUDA backend if the machine has a driver.
///
/// CUPTI can attach at any time, so CUDA is traced with no help from the environment.
fn prepare_session(settings: AbiSlice<'_>) -> Result<(&'static Runtime, Settings), String> {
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
            if let Some(runtime) = Runtime::if_started() {
                runtime.trigger(name_from_bytes(name.get()).to_string());
            }
        }
        // The other events do not fit the journal's fixed-size entries, so they go through the
        // queue.
        _ => {
            let Some(intake) = intake::recording() else { return };
            let cached = CONVERTER.try_with(|converter| converter.borrow_mut().convert(event));
            // The thread's own converter is gone while the thread ends.
            let record = cached.unwrap_or_else(|_| EventConverter::default().convert(event));
            let is_lost = record.is_some_and(|record| !intake.submit(record));
            if is_lost && matches!(event, ProgramEvent::Push { .. }) {
                ranges::push_lost();
            }
        }
    }
}

impl EventConverter {
    fn convert(&mut self, event: &ProgramEvent<'_>) -> Option<Activity> {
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
                sampler::on_call_end(call.role, call.time);
                let stack = intake::recording()
                    .and_then(|intake| annotate::on_reported_launch(event, start, intake));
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
                    AcceleratorWorkKind::Kernel => {
                        let kernel = self.kernels.get(name.get(), None, 0, |_| {});
                        args.shared = Some(kernel.args);
                        (WorkKind::Kernel, kernel.name)
                    }
                    AcceleratorWorkKind::Copy => {
                        (WorkKind::Copy(Direction::Unknown), self.name(name))
                    }
                    AcceleratorWorkKind::Fill => (WorkKind::Fill, self.name(name)),
                };
                let stream = StreamId { api: Api::Custom, scope: device, number: stream.into() };
                let work =
                    Work::new(kind, name, Interval::new(start, end), device_id(device), stream);
                let bytes = if bytes == 0 { None } else { Some(bytes) };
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

    fn name(&mut self, text: AbiSlice<'_>) -> Name {
        self.names.get(text.get())
    }

    fn args(&mut self, fields: AbiSlice<'_, EventField<'_>>) -> Args {
        let args = fields.get().iter().map(|field| Arg {
            name: self.name(field.name),
            value: match field.value {
                EventFieldValue::Bool(value) => Value::Bool(value),
                EventFieldValue::Int(value) => Value::Int(value),
                EventFieldValue::Uint(value) => Value::Uint(value),
                EventFieldValue::Float(value) => Value::Float(value),
                EventFieldValue::Text(text) => Value::Text(name_from_bytes(text.get())),
            },
        });
        Vec::from_iter(args).into()
    }
}

fn device_id(ordinal: u32) -> DeviceId {
    DeviceId { api: Api::Custom, ordinal }
}

fn correlation(launch: u64) -> Option<CorrelationId> {
    if launch == 0 { None } else { Some(CorrelationId::new(Api::Custom, launch)) }
}
