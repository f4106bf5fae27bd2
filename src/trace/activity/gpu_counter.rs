//! What is sampled of a GPU itself, whoever's work it runs.

use super::{DeviceId, Nanos};

/// A value that holds from `time` until the next one.
#[derive(Clone, Copy, Debug)]
pub struct CounterSample {
    pub time: Nanos,
    pub device: DeviceId,
    pub counter: GpuCounter,
    pub value: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Watts,
    Hertz,
    Celsius,
    Bytes,
    BytesPerSecond,
    Percent,
}

macro_rules! gauges {
    ($($counter:ident = $title:literal, $key:literal, $unit:ident;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum GpuCounter { $($counter),* }

        impl GpuCounter {
            /// Returns the name of the counter's track. Older traces have only this name for it.
            pub fn title(self) -> &'static str {
                match self { $(Self::$counter => $title),* }
            }

            pub fn titled(title: &str) -> Option<Self> {
                match title { $($title => Some(Self::$counter),)* _ => None }
            }

            /// Returns the name that programs know the counter by, in traces and in `report --json`.
            pub fn key(self) -> &'static str {
                match self { $(Self::$counter => $key),* }
            }

            pub fn with_key(key: &str) -> Option<Self> {
                match key { $($key => Some(Self::$counter),)* _ => None }
            }

            pub fn unit(self) -> Unit {
                match self { $(Self::$counter => Unit::$unit),* }
            }
        }
    };
}

gauges! {
    Power = "Power", "power_w", Watts;
    Clock = "Clock", "clock_hz", Hertz;
    MemoryClock = "Memory clock", "memory_clock_hz", Hertz;
    Temperature = "Temperature", "temperature_c", Celsius;
    ThrottledByPower = "Throttled by power", "throttled_by_power_percent", Percent;
    ThrottledByHeat = "Throttled by heat", "throttled_by_heat_percent", Percent;
    ThrottledByHardware = "Throttled by hardware", "throttled_by_hardware_percent", Percent;
    MemoryUsed = "Memory in use", "memory_used_bytes", Bytes;
    Busy = "Busy", "busy_percent", Percent;
    SmActivity = "SM activity", "sm_percent", Percent;
    TensorActivity = "Tensor core activity", "tensor_percent", Percent;
    DramActivity = "DRAM activity", "dram_percent", Percent;
    PcieSent = "PCIe sent", "pcie_sent_bytes_per_s", BytesPerSecond;
    PcieReceived = "PCIe received", "pcie_received_bytes_per_s", BytesPerSecond;
}

impl GpuCounter {
    /// Each is 0 or 100, so that its mean is a share of the time.
    pub const THROTTLES: [Self; 3] =
        [Self::ThrottledByPower, Self::ThrottledByHeat, Self::ThrottledByHardware];
}
