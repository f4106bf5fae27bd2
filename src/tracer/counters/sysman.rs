//! Reads Intel's counters through Sysman, Level Zero's API for system management.
//!
//! A tile has its own counters where Sysman gives them, and otherwise its card's. A whole card with
//! several tiles has the clock of its first tile.
#![allow(unsafe_code)]

use std::ptr;

use super::PollerLocation;
use super::reader::{CounterReader, NOT_PERMITTED, NOT_SUPPORTED, RoundBuilder};
use crate::os::library::function_table;
use crate::trace::activity::{GpuCounter, Nanos, PciAddress};
use crate::tracer::backend::xpu::loader::{self, SUCCESS, ZeHandle};
use crate::tracer::backend::xpu::sysman;

const NO_PERMISSION: u32 = 0x7001_0000;
// These are values of `zes_structure_type_t`.
const PCI_PROPERTIES: u32 = 0x2;
const ENGINE_PROPERTIES: u32 = 0x5;
const FREQUENCY_PROPERTIES: u32 = 0x9;
const MEMORY_PROPERTIES: u32 = 0xb;
const POWER_PROPERTIES: u32 = 0xd;
const TEMPERATURE_PROPERTIES: u32 = 0x14;
const FREQUENCY_STATE: u32 = 0x1b;
const MEMORY_STATE: u32 = 0x1e;
// These are the types of engine groups, frequency domains and temperature sensors that we read.
const ALL_ENGINES: u32 = 0;
const ALL_COMPUTE_ENGINES: u32 = 1;
const GPU_CLOCK: u32 = 0;
const MEMORY_CLOCK: u32 = 1;
const HOTTEST_SENSOR: u32 = 0;
const GPU_SENSOR: u32 = 1;
/// The bits that mean throttling by power (the power caps and the current limit), by heat (the
/// thermal limit), and by hardware (the power supply's alert).
const THROTTLE_MASKS: [u64; 3] = [0b111, 1 << 3, 1 << 4];

/// A Sysman structure, which begins with its `stype` and `pNext`.
#[repr(C)]
#[derive(Default)]
pub struct TypedStruct<T> {
    kind: u32,
    next: usize,
    body: T,
}

/// A buffer that is large enough for any structure of properties. We read only the first words.
type Properties = [u32; 16];

/// The body of a `zes_freq_state_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct FrequencyState {
    _voltage_and_targets: [f64; 4],
    /// This is negative if the frequency is unknown.
    actual_megahertz: f64,
    throttle_reasons: u32,
}

/// The body of a `zes_mem_state_t`.
#[repr(C)]
#[derive(Default)]
pub struct MemoryState {
    _health: u32,
    free: u64,
    size: u64,
}

/// A quantity that only grows: the energy in microjoules, or the busy time in microseconds.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct RunningTotal {
    amount: u64,
    /// The time at which `amount` was measured, in microseconds.
    timestamp: u64,
}

function_table!(SysmanFunctions {
    drivers = "zesDriverGet"(*mut u32, *mut ZeHandle) -> u32;
    devices = "zesDeviceGet"(ZeHandle, *mut u32, *mut ZeHandle) -> u32;
    pci = "zesDevicePciGetProperties"(ZeHandle, *mut TypedStruct<Properties>) -> u32;
    power_domains = "zesDeviceEnumPowerDomains"(ZeHandle, *mut u32, *mut ZeHandle) -> u32;
    power_properties = "zesPowerGetProperties"(ZeHandle, *mut TypedStruct<Properties>) -> u32;
    energy = "zesPowerGetEnergyCounter"(ZeHandle, *mut RunningTotal) -> u32;
    clocks = "zesDeviceEnumFrequencyDomains"(ZeHandle, *mut u32, *mut ZeHandle) -> u32;
    clock_properties = "zesFrequencyGetProperties"(ZeHandle, *mut TypedStruct<Properties>) -> u32;
    clock = "zesFrequencyGetState"(ZeHandle, *mut TypedStruct<FrequencyState>) -> u32;
    sensors = "zesDeviceEnumTemperatureSensors"(ZeHandle, *mut u32, *mut ZeHandle) -> u32;
    sensor_properties = "zesTemperatureGetProperties"(ZeHandle, *mut TypedStruct<Properties>) -> u32;
    temperature = "zesTemperatureGetState"(ZeHandle, *mut f64) -> u32;
    engines = "zesDeviceEnumEngineGroups"(ZeHandle, *mut u32, *mut ZeHandle) -> u32;
    engine_properties = "zesEngineGetProperties"(ZeHandle, *mut TypedStruct<Properties>) -> u32;
    activity = "zesEngineGetActivity"(ZeHandle, *mut RunningTotal) -> u32;
    memories = "zesDeviceEnumMemoryModules"(ZeHandle, *mut u32, *mut ZeHandle) -> u32;
    memory_properties = "zesMemoryGetProperties"(ZeHandle, *mut TypedStruct<Properties>) -> u32;
    memory = "zesMemoryGetState"(ZeHandle, *mut TypedStruct<MemoryState>) -> u32;
});

type Enumerator = unsafe extern "C" fn(ZeHandle, *mut u32, *mut ZeHandle) -> u32;
type Getter<T> = unsafe extern "C" fn(ZeHandle, *mut T) -> u32;
type ReadResult<T> = Result<T, &'static str>;

/// Reads one Intel GPU. A handle is `None` if the GPU has no such part.
pub struct SysmanReader {
    api: SysmanFunctions,
    energy: RateCounter,
    activity: RateCounter,
    clock: Option<ZeHandle>,
    memory_clock: Option<ZeHandle>,
    sensor: Option<ZeHandle>,
    memories: Vec<ZeHandle>,
}

/// A counter whose value is the rate at which a [`RunningTotal`] grew since the previous round.
struct RateCounter {
    handle: Option<ZeHandle>,
    last: Option<(Nanos, RunningTotal)>,
}

impl SysmanReader {
    pub fn open(
        address: PciAddress,
        tile: Option<u32>,
        location: PollerLocation,
    ) -> Result<Self, String> {
        if location == PollerLocation::Recorder {
            sysman::start();
        }
        sysman::check_started()?;
        let api =
            SysmanFunctions::from_library(&loader::loaded().ok_or("Level Zero is not loaded")?)?;
        // SAFETY: `enumerate` passes a count, and room for that many handles.
        let drivers = enumerate(|count, handles| unsafe { (api.drivers)(count, handles) });
        let wanted_address =
            [address.domain, address.bus.into(), address.device.into(), address.function.into()];
        let mut devices =
            drivers.into_iter().flat_map(|driver| enumerate_parts(api.devices, driver));
        let has_address = |&device: &ZeHandle| {
            get_struct(api.pci, Some(device), PCI_PROPERTIES)
                .is_ok_and(|pci| pci[..4] == wanted_address)
        };
        let device = devices.find(has_address).ok_or("Sysman does not list the GPU")?;
        let list = |enumerator, getter, kind| components(enumerator, getter, kind, device, tile);
        let power_domains = list(api.power_domains, api.power_properties, POWER_PROPERTIES);
        let engines = list(api.engines, api.engine_properties, ENGINE_PROPERTIES);
        let clocks = list(api.clocks, api.clock_properties, FREQUENCY_PROPERTIES);
        let sensors = list(api.sensors, api.sensor_properties, TEMPERATURE_PROPERTIES);
        let memories = list(api.memories, api.memory_properties, MEMORY_PROPERTIES);
        // One tile's power is not its card's.
        let power = power_domains.iter().find(|domain| domain.tile.is_none() || tile.is_some());
        let rate = |handle| RateCounter { handle, last: None };
        Ok(Self {
            energy: rate(power.map(|domain| domain.handle)),
            activity: rate(first_of_type(&engines, &[ALL_ENGINES, ALL_COMPUTE_ENGINES])),
            clock: first_of_type(&clocks, &[GPU_CLOCK]),
            memory_clock: first_of_type(&clocks, &[MEMORY_CLOCK]),
            sensor: first_of_type(&sensors, &[GPU_SENSOR, HOTTEST_SENSOR]),
            memories: memories.iter().map(|module| module.handle).collect(),
            api,
        })
    }
}

impl CounterReader for SysmanReader {
    fn read(&mut self, round: &mut RoundBuilder) {
        let api = &self.api;
        self.energy.read(api.energy, GpuCounter::Power, 1.0, round);
        self.activity.read(api.activity, GpuCounter::Busy, 100.0, round);
        let [clock, memory_clock] = [self.clock, self.memory_clock]
            .map(|domain| get_struct(api.clock, domain, FREQUENCY_STATE));
        let hertz = |state: FrequencyState| {
            if state.actual_megahertz >= 0.0 {
                Ok(state.actual_megahertz * 1e6)
            } else {
                Err(NOT_SUPPORTED)
            }
        };
        round.add(GpuCounter::Clock, clock.and_then(hertz));
        round.add(GpuCounter::MemoryClock, memory_clock.and_then(hertz));
        round.add_throttles(clock.map(|state| state.throttle_reasons.into()), THROTTLE_MASKS);
        round.add(GpuCounter::Temperature, get(api.temperature, self.sensor, 0.0));
        let states =
            self.memories.iter().map(|&module| get_struct(api.memory, Some(module), MEMORY_STATE));
        let used =
            states.map(|state| state.map(|state| state.size.saturating_sub(state.free) as f64));
        round.add(
            GpuCounter::MemoryUsed,
            if self.memories.is_empty() { Err(NOT_SUPPORTED) } else { used.sum() },
        );
    }
}

impl RateCounter {
    fn read(
        &mut self,
        getter: Getter<RunningTotal>,
        counter: GpuCounter,
        factor: f64,
        round: &mut RoundBuilder,
    ) {
        let total = match get(getter, self.handle, RunningTotal::default()) {
            Ok(total) => total,
            Err(why) => return round.add(counter, Err(why)),
        };
        if let Some((since, last)) = self.last.replace((round.now, total))
            && let Some(amount) = total.amount.checked_sub(last.amount)
        {
            let rate = amount as f64 / total.timestamp.saturating_sub(last.timestamp) as f64;
            round.add_mean(since, counter, ReadResult::Ok(rate * factor));
        }
    }
}

/// A power domain, an engine group, a frequency domain, a sensor or a memory module.
struct Component {
    handle: ZeHandle,
    /// Each kind of component has types of its own. A power domain has none, and gets 0.
    type_id: u32,
    /// This is `None` if the component covers the whole card.
    tile: Option<u32>,
}

/// Lists the components of one kind, without those of other tiles. The ones that cover just what
/// was asked for, be that a tile or the whole card, come first.
fn components(
    enumerator: Enumerator,
    getter: Getter<TypedStruct<Properties>>,
    kind: u32,
    card: ZeHandle,
    tile: Option<u32>,
) -> Vec<Component> {
    let describe = |handle| {
        let words = get_struct(getter, Some(handle), kind).ok()?;
        let [type_id, is_on_tile, its_tile] = match words {
            [is_on_tile, its_tile, ..] if kind == POWER_PROPERTIES => [0, is_on_tile, its_tile],
            [type_id, is_on_tile, its_tile, ..] => [type_id, is_on_tile, its_tile],
        };
        // The flag is one byte, and padding follows it.
        let tile = if is_on_tile as u8 == 0 { None } else { Some(its_tile) };
        Some(Component { handle, type_id, tile })
    };
    let mut all =
        Vec::from_iter(enumerate_parts(enumerator, card).into_iter().filter_map(describe));
    all.retain(|component| tile.is_none() || component.tile.is_none() || component.tile == tile);
    all.sort_by_key(|component| component.tile != tile);
    all
}

/// Tries the `wanted` types in order.
fn first_of_type(components: &[Component], wanted: &[u32]) -> Option<ZeHandle> {
    let of_type = |&type_id| components.iter().find(|component| component.type_id == type_id);
    wanted.iter().find_map(of_type).map(|component| component.handle)
}

/// Calls a Sysman function twice, first for the number of handles and then for the handles.
fn enumerate(call: impl Fn(*mut u32, *mut ZeHandle) -> u32) -> Vec<ZeHandle> {
    let mut count = 0;
    if call(&mut count, ptr::null_mut()) != SUCCESS || count == 0 {
        return Vec::new();
    }
    let mut handles = vec![0; count as usize];
    let is_filled = call(&mut count, handles.as_mut_ptr()) == SUCCESS;
    handles.truncate(if is_filled { count as usize } else { 0 });
    handles
}

fn enumerate_parts(enumerator: Enumerator, whole: ZeHandle) -> Vec<ZeHandle> {
    // SAFETY: `enumerate` passes a count, and room for that many handles.
    enumerate(|count, handles| unsafe { enumerator(whole, count, handles) })
}

fn get<T>(getter: Getter<T>, handle: Option<ZeHandle>, mut value: T) -> ReadResult<T> {
    // SAFETY: the handle is Sysman's own, and `T` is at least as large as what is written.
    match unsafe { getter(handle.ok_or(NOT_SUPPORTED)?, &mut value) } {
        SUCCESS => Ok(value),
        NO_PERMISSION => Err(NOT_PERMITTED),
        _ => Err(NOT_SUPPORTED),
    }
}

fn get_struct<T: Default>(
    getter: Getter<TypedStruct<T>>,
    handle: Option<ZeHandle>,
    kind: u32,
) -> ReadResult<T> {
    get(getter, handle, TypedStruct { kind, ..TypedStruct::default() }).map(|typed| typed.body)
}
