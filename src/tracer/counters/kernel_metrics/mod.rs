//! `record --kernel-metrics`: samples a GPU's hardware counters thousands of times a second, so
//! that the analysis can say what bounds each kernel.
//!
//! ```text
//!   in the job                      in `gpufetto record`
//!   Subscription ─ CounterRequest ─► KernelMetrics ─► sampling ─► writer ─► the trace
//!                                                        └─ CUPTI's PM sampling
//! ```
//!
//! The job only says which GPUs it uses, as it does for the other counters. The samples never pass
//! through it.

mod cupti;
mod metrics;
mod sampling;
mod setup;
mod writer;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::os::thread::Borrowed;
use crate::os::{self, TimeLimit, clock, lock};
use crate::trace::activity::{Device, GpuCounter};
use crate::trace::encode::Layout;
use crate::trace::proto::collector::CounterRequest;
use crate::trace::proto::collector::counter_request::Vendor;
use crate::trace::sink::Sink;
use sampling::GpuSampling;
use setup::Profiler;
use writer::MetricWriter;

/// How long the threads get to write their last samples. Only a stuck driver needs it all.
const STOP_WAIT: TimeLimit = TimeLimit::seconds("kernel_metrics_stop", 4);

/// Returns a sink for one more recording in the trace, or `None` if the trace has ended.
pub type SinkMaker = Box<dyn Fn() -> Option<Box<dyn Sink>> + Send + Sync>;

/// What the user has chosen, and the profiler that was started for it.
pub struct KernelMetricsSetup {
    interval: Duration,
    layout: Layout,
    has_named_library: bool,
    profiler: Mutex<Result<Arc<Profiler>, String>>,
}

/// Samples each GPU for as long as some traced process uses it.
pub struct KernelMetrics {
    setup: KernelMetricsSetup,
    make_sink: SinkMaker,
    /// The key is the GPU's number in the trace.
    gpus: Mutex<BTreeMap<u32, SampledGpu>>,
    is_finishing: AtomicBool,
    outcome: Mutex<KernelMetricsOutcome>,
}

/// How the sampling went.
#[derive(Clone, Default)]
pub struct KernelMetricsOutcome {
    pub samples: u64,
    pub lost: u64,
    /// These have been printed already.
    pub warnings: BTreeSet<String>,
}

/// A GPU is sampled while any process holds one of these for it.
pub struct GpuUse;

struct SampledGpu {
    users: Weak<GpuUse>,
    thread: JoinHandle<()>,
}

impl KernelMetricsSetup {
    /// Starts CUDA and CUPTI now, so that the job's first second is not lost to that. A failure is
    /// told only once a job asks for one of NVIDIA's GPUs.
    pub fn new(interval: Duration, layout: Layout, cupti_library: Option<&Path>) -> Self {
        let profiler = Mutex::new(Profiler::open(cupti_library).map(Arc::new));
        Self { interval, layout, has_named_library: cupti_library.is_some(), profiler }
    }

    /// If `record` found no CUPTI of its own, it takes the one that the job has.
    fn profiler_for(&self, peer: libc::ucred) -> Result<Arc<Profiler>, String> {
        let mut profiler = lock(&self.profiler);
        if profiler.is_err()
            && !self.has_named_library
            && let Some(library) = setup::cupti_of(peer)
        {
            *profiler = Profiler::open(Some(&library)).map(Arc::new);
        }
        profiler.clone()
    }
}

impl KernelMetrics {
    pub fn new(setup: KernelMetricsSetup, make_sink: SinkMaker) -> Arc<Self> {
        Arc::new(Self {
            setup,
            make_sink,
            gpus: Mutex::default(),
            is_finishing: AtomicBool::new(false),
            outcome: Mutex::default(),
        })
    }

    /// Has the GPU that the process `peer` asks for sampled, until the result is dropped.
    pub(super) fn note_use(
        self: &Arc<Self>,
        request: &CounterRequest,
        peer: libc::ucred,
    ) -> Arc<GpuUse> {
        let mut gpus = lock(&self.gpus);
        if let Some(user) = gpus.get(&request.machine_index).and_then(|gpu| gpu.users.upgrade()) {
            return user;
        }
        let (user, earlier) = (Arc::new(GpuUse), gpus.remove(&request.machine_index));
        let (this, own_request, users) = (self.clone(), request.clone(), Arc::downgrade(&user));
        let _borrowed = Borrowed::this_thread();
        let spawned = thread::Builder::new().name("gpufetto-metrics".to_owned()).spawn(move || {
            // The thread of the GPU's earlier users has to let go of the counters first.
            if let Some(earlier) = earlier {
                let _ = earlier.thread.join();
            }
            if let Err(why) = this.sample(&own_request, peer, &users) {
                this.warn(format!("kernel metrics are left out: {why}"));
            }
        });
        match spawned {
            Ok(thread) => {
                let users = Arc::downgrade(&user);
                gpus.insert(request.machine_index, SampledGpu { users, thread });
            }
            Err(error) => self.warn(format!("kernel metrics are left out: {error}")),
        }
        user
    }

    /// Ends all sampling, and waits until its last samples are in the trace.
    pub fn finish(&self) -> KernelMetricsOutcome {
        self.is_finishing.store(true, Ordering::SeqCst);
        let have_ended = || lock(&self.gpus).values().all(|gpu| gpu.thread.is_finished());
        if !os::poll_until(STOP_WAIT.get(), have_ended) {
            self.warn("the last kernel metrics are missing: CUPTI does not answer".to_owned());
        }
        lock(&self.outcome).clone()
    }

    fn sample(
        &self,
        request: &CounterRequest,
        peer: libc::ucred,
        users: &Weak<GpuUse>,
    ) -> Result<(), String> {
        let is_wanted = || users.strong_count() > 0 && !self.is_finishing.load(Ordering::SeqCst);
        match request.vendor() {
            Vendor::Nvidia => {}
            Vendor::Amd => return Err("they are not supported on AMD's GPUs".to_owned()),
            Vendor::Intel => return Err("they are not supported on Intel's GPUs".to_owned()),
        }
        let profiler = self.setup.profiler_for(peer)?;
        let gpu = profiler.gpu_with_uuid(&request.uuid)?;
        let Some(sink) = (self.make_sink)() else { return Ok(()) };
        let device = Device { machine_index: request.machine_index, ..gpu.clone() };
        let mut writer = MetricWriter::new(sink, self.setup.layout, device, clock::now());
        let result =
            GpuSampling::new(&profiler, gpu, self.setup.interval, &mut writer, &is_wanted).run();

        let subject = format!("kernel metrics of GPU {}", request.machine_index);
        let mut warnings = Vec::from_iter(match result {
            Ok(lacking) if lacking.is_empty() => None,
            Ok(lacking) => {
                let titles = Vec::from_iter(lacking.into_iter().map(GpuCounter::title));
                Some(format!("the {subject} lack what it cannot sample: {}", titles.join(", ")))
            }
            Err(why) if writer.taken == 0 => Some(format!("{subject} are left out: {why}")),
            Err(why) => Some(format!("the {subject} end early: {why}")),
        });
        if writer.most_processes > 1 {
            warnings.push(format!(
                "{} processes shared GPU {}, so its kernel metrics may mix the work of all",
                writer.most_processes, request.machine_index
            ));
        }
        let (samples, lost) = (writer.taken, writer.lost);
        writer.close(&warnings, clock::now());
        warnings.into_iter().for_each(|warning| self.warn(warning));
        let mut outcome = lock(&self.outcome);
        outcome.samples += samples;
        outcome.lost += lost;
        Ok(())
    }

    /// Prints a warning, unless it has been printed before.
    fn warn(&self, warning: String) {
        if lock(&self.outcome).warnings.insert(warning.clone()) {
            os::warn(&warning);
        }
    }
}
