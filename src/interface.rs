//! All that the rest of this package may use of the library, beyond its public API.
//!
//! Every item is listed by name. None of them is promised to other crates, and any may change.

/// What the `gpufetto` executable uses.
pub mod command_line {
    /// The commands that read files, and their results.
    pub mod reading {
        pub use crate::analysis::{
            Bound, BoundChange, Change, ChangeKind, ChangeStatus, ClockCorrection, CounterMeans,
            Destination, Diagnosis, Diff, Figure, Finding, FirstView, FlameBox, FlameKind,
            GraphSampling, IdleLine, IdleTotal, KernelClass, KernelMetrics, Level, LineTotal,
            Measure, MemoryPicture, MemoryUsage, PeakChange, Phase, PhaseTime, ProcessListing,
            RangeTotal, Report, ReportOptions, Row, RowSubject, SamplingCost, Scope,
            SequenceListing, ShortNames, SourceLine, StackGroup, StepChange, StepPicture,
            StepTimes, ThreadListing, Totals, Trend, TrendWindow, Verdict, Warning, WorkerId,
        };
        pub use crate::commands::convert::{ConvertOptions, convert};
        pub use crate::commands::diff::diff;
        pub use crate::commands::open::{Presentation, ServedTrace, present};
        pub use crate::commands::overview::TraceOverview;
        pub use crate::commands::report::{name_of_reason, report};
        pub use crate::commands::stacks::{SnapshotPackets, diagnose};
        pub use crate::read::ReadDiagnostics;
    }

    /// The parts of the trace model that appear in flags and in results.
    pub mod model {
        pub use crate::trace::activity::notes::ATTACHED;
        pub use crate::trace::activity::{
            Activity, CodeOwner, Count, Counts, GpuCounter, GraphNames, HostEvent, Interval, Nanos,
            PciAddress, Process, SECOND, Unit,
        };
        pub use crate::trace::encode::{Layout, RowsBy};
        pub use crate::trace::pipeline::PROFILER_API;
    }

    /// The recorder's side of a recording: the sockets that jobs write to, and the output file.
    pub mod recorder {
        pub use crate::commands::record::excerpt::{Save, begin_excerpt};
        pub use crate::commands::record::file_store::{CollectedTrace, FileStore};
        pub use crate::commands::record::ring::Ring;
        pub use crate::commands::record::slow_steps::{SlowStepSearch, Slowness};
        pub use crate::commands::record::symbolize::{append_packets, append_symbols};
        pub use crate::trace::proto::GpufettoExcerpt;
        pub use crate::trace::proto::collector::{Order, SnapshotOrder, Summary};
        pub use crate::trace::proto::gpufetto_excerpt::Reason as SaveReason;
        pub use crate::trace::sink::Sink;
        pub use crate::trace::sink::collector::{
            CollectedRecordings, CollectorMonitor, CollectorServer,
        };
        pub use crate::trace::sink::control::{ControlConnection, name_prefix};
        pub use crate::trace::sink::file::{
            FileOptions, OutputFile, PreviousTrace, StopCause, TraceFile, TraceOrigin,
            expand as expand_output_name, is_stdout,
        };
        pub use crate::trace::sink::traced::{
            Address, DATA_SOURCE_NAME, ServiceEvent, TraceWriter, producer_name, spawn_producer,
        };
        pub use crate::tracer::counters::kernel_metrics::{
            KernelMetrics, KernelMetricsSetup, SinkMaker,
        };
        pub use crate::tracer::counters::serve as serve_counters;
    }

    /// How a job is prepared for each vendor's GPUs, and what `demo` needs to play one.
    pub mod vendors {
        pub use crate::tracer::backend::cuda::capture::SavedRecords;
        pub use crate::tracer::backend::cuda::start_cuda;
        pub use crate::tracer::backend::vendor::{DoctorCheck, Injection, VENDORS, Vendor};
        pub use crate::tracer::session::runtime::Runtime;
    }

    /// The variables through which the recorder talks to a job that it starts.
    pub mod environment {
        pub use crate::tracer::session::environment::{
            COLLECTOR, COMMAND, LIBRARY, ParentRequest, SETTINGS, settings,
        };
    }

    /// The settings of `--set`.
    pub mod settings {
        pub use crate::tracer::session::settings::{Author, SettingError, Settings, quote, size};
    }

    /// Formatting for people.
    pub mod text {
        pub use crate::text::{
            aligned, controls_terminal, count, duration, file, files, kinds, list, moment, name,
            nanos, number, percent, printable, process, shell_word, signed_duration, size,
            thousands, verdict,
        };
    }

    /// The calls into the operating system that both the job and the recorder make.
    pub mod os {
        pub use crate::os::clock::{now, wall};
        pub use crate::os::gpu_numbering::GpuNumbering;
        pub use crate::os::library::{Library, check_trusted};
        pub use crate::os::process::host_name;
        pub use crate::os::rank::of_process as rank_of_process;
        pub use crate::os::thread::current as current_thread;
        pub use crate::os::{TimeLimit, lock, poll_until, random, warn};

        pub mod log {
            pub use crate::os::log::{Level, VARIABLE, filter, log, set_level};
        }

        pub mod nvidia {
            pub use crate::os::nvidia::{address_of_minor, mig_parts_in_use};
        }

        pub mod pci {
            pub use crate::os::pci::gpus;
        }

        pub mod stderr {
            pub use crate::os::stderr::{VARIABLE, claim, identity};
        }
    }
}

/// What the Rust tests, the benchmarks and the fuzzer use as well, to drive one stage by itself.
pub mod test_support {
    pub mod records {
        pub use crate::trace::activity::memory::{
            CacheTotals, MemoryChange, MemoryCounter, MemoryEvent,
        };
        pub use crate::trace::activity::{
            Api, Args, Call, Callsite, CorrelationId, CounterSample, Device, DeviceId, Fact,
            GraphNode, HostSample, Numbers, Place, Queue, Role, SECOND, SampleStatus, Slice, Stack,
            StreamId, ThreadId, ThreadState, Value, Work, WorkKind, category,
        };
    }

    pub mod snapshots {
        pub use crate::trace::activity::snapshot::{
            CallSequence, CommunicatorSnapshot, EnteredCall, Motion, SequenceKind, Snapshot,
            ThreadSnapshot,
        };
        pub use crate::trace::activity::{Frame, Operation};
        pub use crate::trace::encode::encode_snapshot;
    }

    pub mod stages {
        pub use crate::trace::correlate::{
            Anchor, Correlator, Horizon, Item, RangeTrack, RecordingId, Recordings, Timeline,
            WorkId, WorkLinks, parse_python_call,
        };
        pub use crate::trace::encode::{Encoder, Style};
        pub use crate::trace::pipeline::Pipeline;
    }

    pub mod sinks {
        pub use crate::trace::proto::collector::Bundle;
        pub use crate::trace::proto::{IpcFrame, Trace, TracePacket, gpufetto_track};
        pub use crate::trace::sink::frame::FrameReader;
        pub use crate::trace::sink::traced::{
            ServiceEvent, StartDataSource, TraceWriter, spawn_producer,
        };
        pub use crate::trace::sink::{Full, Medium, Packets, Sink};
    }

    pub mod readers {
        pub use crate::analysis::overlay_tracks;
        pub use crate::commands::convert::write_trace;
        pub use crate::commands::diff::diff_of;
        pub use crate::commands::report::report_on;
        pub use crate::read::decode::{Placement, decode, for_each_packet};
        pub use crate::read::{Catalog, Plan, ReadOptions, Reader};
        pub use crate::trace::activity::overlay::OverlayContent;
    }

    pub mod backends {
        pub use crate::tracer::backend::cuda::cupti::Version;
        pub use crate::tracer::backend::cuda::decode::Decoder as CudaDecoder;
        pub use crate::tracer::backend::cuda::layout::WHOLE_RECORDS;
        pub use crate::tracer::backend::registry::FunctionRegistry;
        pub use crate::tracer::backend::rocm::agent::Agent;
        pub use crate::tracer::backend::rocm::decode::Decoder as RocmDecoder;
        pub use crate::tracer::backend::xpu::decode::Decoder as XpuDecoder;
        pub use crate::tracer::backend::{CollectionSettings, HostCalls};
    }

    pub mod python {
        pub use crate::trace::activity::Stack;
        pub use crate::tracer::annotate::python::Interpreter;
        pub use crate::tracer::sampler::python::{PythonThreads, Torn};
    }

    pub mod sessions {
        pub use crate::tracer::annotate::native::{Loader, OwnFrames, stack as native_stack};
        pub use crate::tracer::backend::ranges::{pop as pop_range, push as push_range};
        pub use crate::tracer::intake::{
            CalledFunction, Intake, JournalEntry, Payload, install as install_intake,
        };
        pub use crate::tracer::session::backends::Backends;
        pub use crate::tracer::session::request::{SessionOwner, SessionRequest};
        pub use crate::tracer::session::sessions::Sessions;
    }
}
