//! GPU counters, such as power and clock rate, which describe a GPU itself whoever's work it runs.

use super::{DeviceId, Nanos};

/// One value of a GPU counter, which holds from `time` until the next sample.
#[derive(Clone, Copy, Debug)]
pub struct CounterSample {
    pub time: Nanos,
    pub device: DeviceId,
    pub counter: GpuCounter,
    pub value: f64,
}

/// The unit in which a counter's values are given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Watts,
    Hertz,
    Celsius,
    Bytes,
    BytesPerSecond,
    Percent,
    Count,
}

macro_rules! gpu_counters {
    ($($counter:ident = $title:literal, $key:literal, $unit:ident;)*) => {
        /// A quantity that is sampled from a GPU.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum GpuCounter { $($counter),* }

        impl GpuCounter {
            /// Returns the name of the counter's track. Older traces have only this name for it.
            pub fn title(self) -> &'static str {
                match self { $(Self::$counter => $title),* }
            }

            /// Returns the counter that has this [`Self::title`].
            pub fn titled(title: &str) -> Option<Self> {
                match title { $($title => Some(Self::$counter),)* _ => None }
            }

            /// Returns the counter's name for programs, in traces and in `report --json`.
            pub fn key(self) -> &'static str {
                match self { $(Self::$counter => $key),* }
            }

            /// Returns the counter that has this [`Self::key`].
            pub fn with_key(key: &str) -> Option<Self> {
                match key { $($key => Some(Self::$counter),)* _ => None }
            }

            pub fn unit(self) -> Unit {
                match self { $(Self::$counter => Unit::$unit),* }
            }
        }
    };
}

gpu_counters! {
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
    TensorPipe = "Tensor pipe", "tensor_pipe_percent", Percent;
    DramThroughput = "DRAM throughput", "dram_throughput_percent", Percent;
    IssueRate = "Instruction issue", "issue_percent", Percent;
    ActiveSms = "Active SMs", "active_sms_percent", Percent;
    Occupancy = "Achieved occupancy", "occupancy_percent", Percent;
    Processes = "Processes", "processes", Count;
    NvlinkSent = "NVLink sent", "nvlink_sent_bytes_per_s", BytesPerSecond;
    NvlinkReceived = "NVLink received", "nvlink_received_bytes_per_s", BytesPerSecond;
}

impl GpuCounter {
    /// Each of these counters is either 0 or 100, so that its mean is a percentage of the time.
    pub const THROTTLES: [Self; 3] =
        [Self::ThrottledByPower, Self::ThrottledByHeat, Self::ThrottledByHardware];

    /// `record --kernel-metrics` samples these together, often enough to tell kernels apart.
    pub const KERNEL_METRICS: [Self; 5] =
        [Self::TensorPipe, Self::DramThroughput, Self::IssueRate, Self::ActiveSms, Self::Occupancy];
}
