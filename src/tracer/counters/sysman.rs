//! Intel's counters, through Level Zero's Sysman. Of a GPU with several tiles, the clock is the
//! first one's.
#![allow(unsafe_code)]

use std::ptr;

use super::Host;
use super::meter::{FORBIDDEN, Meter, Sheet, UNSUPPORTED};
use crate::os::library::function_table;
use crate::trace::activity::{GpuCounter, Nanos, PciAddress};
use crate::tracer::backend::xpu::loader::{self, Handle, SUCCESS};
use crate::tracer::backend::xpu::sysman;

const NO_PERMISSION: u32 = 0x7001_0000;
/// `zes_structure_type_t`.
const PCI_PROPERTIES: u32 = 0x2;
const ENGINE_PROPERTIES: u32 = 0x5;
const FREQUENCY_PROPERTIES: u32 = 0x9;
const POWER_PROPERTIES: u32 = 0xd;
const TEMPERATURE_PROPERTIES: u32 = 0x14;
const FREQUENCY_STATE: u32 = 0x1b;
const MEMORY_STATE: u32 = 0x1e;
/// The power caps and the current limit; the thermal limit; the power supply's alert.
const THROTTLE_MASKS: [u64; 3] = [0b111, 1 << 3, 1 << 4];

/// A structure that begins with its type and `pNext`.
#[repr(C)]
#[derive(Default)]
pub struct Typed<T> {
    kind: u32,
    next: usize,
    body: T,
}

/// Room for any structure of properties. Those that are read are its first words.
type Properties = [u32; 16];

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct FrequencyState {
    _voltage_and_targets: [f64; 4],
    /// Negative if unknown.
    actual_megahertz: f64,
    throttle_reasons: u32,
}

#[repr(C)]
#[derive(Default)]
pub struct MemoryState {
    _health: u32,
    free: u64,
    size: u64,
}

/// Microjoules, or microseconds of activity, until a time in microseconds.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Total {
    amount: u64,
    until: u64,
}

function_table!(Sysman {
    drivers = "zesDriverGet"(*mut u32, *mut Handle) -> u32;
    devices = "zesDeviceGet"(Handle, *mut u32, *mut Handle) -> u32;
    pci = "zesDevicePciGetProperties"(Handle, *mut Typed<Properties>) -> u32;
    power_domains = "zesDeviceEnumPowerDomains"(Handle, *mut u32, *mut Handle) -> u32;
    power_properties = "zesPowerGetProperties"(Handle, *mut Typed<Properties>) -> u32;
    energy = "zesPowerGetEnergyCounter"(Handle, *mut Total) -> u32;
    clocks = "zesDeviceEnumFrequencyDomains"(Handle, *mut u32, *mut Handle) -> u32;
    clock_properties = "zesFrequencyGetProperties"(Handle, *mut Typed<Properties>) -> u32;
    clock = "zesFrequencyGetState"(Handle, *mut Typed<FrequencyState>) -> u32;
    sensors = "zesDeviceEnumTemperatureSensors"(Handle, *mut u32, *mut Handle) -> u32;
    sensor_properties = "zesTemperatureGetProperties"(Handle, *mut Typed<Properties>) -> u32;
    temperature = "zesTemperatureGetState"(Handle, *mut f64) -> u32;
    engines = "zesDeviceEnumEngineGroups"(Handle, *mut u32, *mut Handle) -> u32;
    engine_properties = "zesEngineGetProperties"(Handle, *mut Typed<Properties>) -> u32;
    activity = "zesEngineGetActivity"(Handle, *mut Total) -> u32;
    memories = "zesDeviceEnumMemoryModules"(Handle, *mut u32, *mut Handle) -> u32;
    memory = "zesMemoryGetState"(Handle, *mut Typed<MemoryState>) -> u32;
});

type Lister = unsafe extern "C" fn(Handle, *mut u32, *mut Handle) -> u32;
type Getter<T> = unsafe extern "C" fn(Handle, *mut T) -> u32;
type Outcome<T> = Result<T, &'static str>;

pub struct IntelMeter {
    api: Sysman,
    energy: Rate,
    activity: Rate,
    clock: Option<Handle>,
    memory_clock: Option<Handle>,
    sensor: Option<Handle>,
    memories: Vec<Handle>,
}

/// How fast a total grows.
struct Rate {
    handle: Option<Handle>,
    last: Option<(Nanos, Total)>,
}

impl IntelMeter {
    pub fn open(address: PciAddress, host: Host) -> Result<Self, String> {
        if host == Host::Recorder {
            sysman::start();
        }
        sysman::check_started()?;
        let api = Sysman::from_library(&loader::loaded().ok_or("Level Zero is not loaded")?)?;
        // SAFETY: `list` passes a count, and room for that many handles.
        let drivers = list(|count, handles| unsafe { (api.drivers)(count, handles) });
        let place =
            [address.domain, address.bus.into(), address.device.into(), address.function.into()];
        let mut devices = drivers.into_iter().flat_map(|driver| parts(api.devices, driver));
        let is_it = |&it: &Handle| {
            typed(api.pci, Some(it), PCI_PROPERTIES).is_ok_and(|pci| pci[..4] == place)
        };
        let device = devices.find(is_it).ok_or("Sysman does not list the GPU")?;
        // The first property is a part's kind, where 0 is the GPU as a whole and 1 is the next
        // best, or the memory's clock. A power domain has there whether it is only a tile's.
        let find = |lister, getter, kind, wanted: &[u32]| {
            let all = parts(lister, device);
            let first_property =
                |part| typed::<Properties>(getter, Some(part), kind).map(|it| it[0]);
            wanted
                .iter()
                .find_map(|&it| all.iter().copied().find(|&part| first_property(part) == Ok(it)))
        };
        let rate = |handle| Rate { handle, last: None };
        Ok(Self {
            energy: rate(find(api.power_domains, api.power_properties, POWER_PROPERTIES, &[0])),
            activity: rate(find(api.engines, api.engine_properties, ENGINE_PROPERTIES, &[0, 1])),
            clock: find(api.clocks, api.clock_properties, FREQUENCY_PROPERTIES, &[0]),
            memory_clock: find(api.clocks, api.clock_properties, FREQUENCY_PROPERTIES, &[1]),
            sensor: find(api.sensors, api.sensor_properties, TEMPERATURE_PROPERTIES, &[1, 0]),
            memories: parts(api.memories, device),
            api,
        })
    }
}

impl Meter for IntelMeter {
    fn read(&mut self, sheet: &mut Sheet) {
        let api = &self.api;
        self.energy.read(api.energy, GpuCounter::Power, 1.0, sheet);
        self.activity.read(api.activity, GpuCounter::Busy, 100.0, sheet);
        let [clock, memory_clock] =
            [self.clock, self.memory_clock].map(|it| typed(api.clock, it, FREQUENCY_STATE));
        let hertz = |state: FrequencyState| {
            (state.actual_megahertz >= 0.0)
                .then_some(state.actual_megahertz * 1e6)
                .ok_or(UNSUPPORTED)
        };
        sheet.put(GpuCounter::Clock, clock.and_then(hertz));
        sheet.put(GpuCounter::MemoryClock, memory_clock.and_then(hertz));
        sheet.put_throttles(clock.map(|state| state.throttle_reasons.into()), THROTTLE_MASKS);
        sheet.put(GpuCounter::Temperature, get(api.temperature, self.sensor, 0.0));
        let states = self.memories.iter().map(|&it| typed(api.memory, Some(it), MEMORY_STATE));
        let used = states.map(|state| state.map(|it| it.size.saturating_sub(it.free) as f64));
        sheet.put(
            GpuCounter::MemoryUsed,
            if self.memories.is_empty() { Err(UNSUPPORTED) } else { used.sum() },
        );
    }
}

impl Rate {
    fn read(&mut self, getter: Getter<Total>, counter: GpuCounter, factor: f64, sheet: &mut Sheet) {
        let total = match get(getter, self.handle, Total::default()) {
            Ok(total) => total,
            Err(why) => return sheet.put(counter, Err(why)),
        };
        if let Some((since, last)) = self.last.replace((sheet.now, total))
            && let Some(amount) = total.amount.checked_sub(last.amount)
        {
            let rate = amount as f64 / total.until.saturating_sub(last.until) as f64;
            sheet.put_mean(since, counter, Outcome::Ok(rate * factor));
        }
    }
}

fn list(call: impl Fn(*mut u32, *mut Handle) -> u32) -> Vec<Handle> {
    let mut count = 0;
    if call(&mut count, ptr::null_mut()) != SUCCESS || count == 0 {
        return Vec::new();
    }
    let mut handles = vec![0; count as usize];
    let is_filled = call(&mut count, handles.as_mut_ptr()) == SUCCESS;
    handles.truncate(if is_filled { count as usize } else { 0 });
    handles
}

fn parts(lister: Lister, whole: Handle) -> Vec<Handle> {
    // SAFETY: `list` passes a count, and room for that many handles.
    list(|count, handles| unsafe { lister(whole, count, handles) })
}

fn get<T>(getter: Getter<T>, handle: Option<Handle>, mut value: T) -> Outcome<T> {
    // SAFETY: the handle is Sysman's own, and `T` is at least as large as what is written.
    match unsafe { getter(handle.ok_or(UNSUPPORTED)?, &mut value) } {
        SUCCESS => Ok(value),
        NO_PERMISSION => Err(FORBIDDEN),
        _ => Err(UNSUPPORTED),
    }
}

fn typed<T: Default>(getter: Getter<Typed<T>>, handle: Option<Handle>, kind: u32) -> Outcome<T> {
    get(getter, handle, Typed { kind, ..Typed::default() }).map(|typed| typed.body)
}
