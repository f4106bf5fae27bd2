//! `gpufetto doctor`: what is here, and the fix for what is not.

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;

use anyhow::Result;
use gpufetto::internal::activity::Device;
use gpufetto::internal::backend::cuda::cupti::Cupti;
use gpufetto::internal::backend::cuda::driver::{self, Driver};
use gpufetto::internal::backend::cuda::locate;
use gpufetto::internal::backend::xpu::{loader, pti};
use gpufetto::internal::os::library::{self, Library};
use gpufetto::internal::os::pci;
use gpufetto::internal::session::environment;
use gpufetto::internal::session::settings::Settings;
use gpufetto::internal::sink::traced::{Address, DATA_SOURCE_NAME};

use crate::child::Ending;
use crate::record::{ANSWER_WAIT, Frozen, Service, ftrace_problem};
use crate::{injection, report, shared_library, text};

/// What was looked for, and what was found or how to get it.
type Finding = (&'static str, Result<String, String>);

/// Exits with 0 whatever it finds: few machines have all three vendors.
pub fn run() -> Result<Ending> {
    let (settings, problems) = environment::settings();
    let mut own =
        vec![("library", shared_library::path().map(shown).map_err(|error| format!("{error:#}")))];
    own.extend(problems.into_iter().map(|problem| ("settings", Err(problem))));
    let sections = [
        (concat!("gpufetto ", env!("CARGO_PKG_VERSION")), own),
        ("NVIDIA", nvidia(&settings)),
        ("AMD", amd()),
        ("Intel", intel(&settings)),
        ("Perfetto", perfetto()),
    ];
    for (title, findings) in sections {
        text::print(&format!("{title}\n"))?;
        for (what, finding) in findings {
            let (status, detail) =
                finding.map_or_else(|fix| ("missing", fix), |found| ("ok", found));
            text::print(&format!("  {status:8}{what:17}{detail}\n"))?;
        }
    }
    Ok(Ending::Code(0))
}

/// Starts CUDA in this process, and returns the driver with its GPUs.
pub fn cuda_gpus() -> Result<(Library, Driver, Vec<Device>), String> {
    let library = Library::system(driver::LIBRARY_NAME)?;
    let driver = Driver::from_library(&library)?;
    driver.initialize().map_err(|code| format!("cuInit failed with error {code}"))?;
    let gpus = Vec::from_iter(driver.gpus().into_iter().flatten().map(|gpu| gpu.device));
    if gpus.is_empty() {
        Err("the driver sees none".to_owned())
    } else {
        Ok((library, driver, gpus))
    }
}

fn nvidia(settings: &Settings) -> Vec<Finding> {
    let (library, driver, gpus) = match cuda_gpus() {
        Ok(found) => found,
        Err(why) => {
            let fix = format!(
                "{why}; install NVIDIA's driver, or give the container its GPUs (--gpus all)"
            );
            return on_bus("NVIDIA").chain([("driver", Err(fix))]).collect();
        }
    };
    let (major, minor) = driver.version().unwrap_or_default();
    let mut findings =
        vec![("driver", Ok(format!("{}, for CUDA {major}.{minor}", library.path.display())))];
    findings.extend(gpus.iter().map(|gpu| {
        let address = gpu.pci.map(|address| address.to_string()).unwrap_or_default();
        (
            "GPU",
            Ok(format!(
                "{}, {}, at {address}",
                gpu.name,
                gpu.architecture.as_deref().unwrap_or_default()
            )),
        )
    }));
    let cupti = locate::cupti(settings.cupti_library.as_deref(), Some(major)).and_then(Cupti::new);
    let describe = |cupti: Cupti| {
        format!(
            "{}, version {}; a program's own copy comes first",
            cupti.path().display(),
            cupti.version
        )
    };
    findings.push(("CUPTI", cupti.map(describe)));
    findings
}

fn amd() -> Vec<Finding> {
    let root = std::env::var_os("ROCM_PATH").map_or("/opt/rocm".into(), PathBuf::from);
    let folders = library::search_path().chain([root.join("lib")]).chain(library::system_folders());
    let names = ["librocprofiler-sdk.so.1", "librocprofiler-sdk.so.0"];
    let sdk =
        folders.flat_map(|folder| names.map(|name| folder.join(name))).find(|path| path.exists());
    let driver = Path::new("/dev/kfd");
    let no_driver = "/dev/kfd is not there; install amdgpu, or give the container --device /dev/kfd --device /dev/dri";
    let no_sdk = "librocprofiler-sdk was not found; install rocprofiler-sdk from ROCm 6.2 or later";
    let findings = [
        ("driver", driver.exists().then(|| shown(driver)).ok_or(no_driver.to_owned())),
        ("rocprofiler-sdk", sdk.map(with_version).ok_or(no_sdk.to_owned())),
    ];
    on_bus("AMD").chain(findings).collect()
}

fn intel(settings: &Settings) -> Vec<Finding> {
    let driver = match injection::has_level_zero().then(|| loader::init(loader::GPUS_ONLY)) {
        None => Err(format!("{} was not found; install Level Zero (libze1)", loader::LIBRARY_NAME)),
        Some(loader::SUCCESS) => {
            Library::system(loader::LIBRARY_NAME).map(|library| with_version(library.path))
        }
        Some(code) => Err(format!(
            "the loader has no GPU driver (zeInit gave {code:#x}); install libze-intel-gpu1"
        )),
    };
    let path = settings.pti_library.clone().or_else(pti::find).ok_or(pti::NOT_FOUND.to_owned());
    let pti = path.and_then(|path| pti::check_installation(&path).map(|()| with_version(path)));
    on_bus("Intel").chain([("Level Zero", driver), ("PTI", pti)]).collect()
}

fn perfetto() -> Vec<Finding> {
    let service = Service::existing().map_err(|error| error.to_string());
    let (traced, sources) = match (listening_traced(), service.as_ref().map(Service::data_sources))
    {
        (_, Ok(Err(error))) => (Err(format!("{error:#}")), String::new()),
        (traced, Ok(Ok(sources))) => (traced, sources.unwrap_or_default()),
        (traced, Err(_)) => (traced, String::new()),
    };
    let mut findings = vec![
        ("traced", traced),
        ("perfetto", service.map(|service| shown(service.client().get_program()))),
    ];
    let prefix = format!("{DATA_SOURCE_NAME}-");
    let producers = sources.lines().filter(|line| line.starts_with(DATA_SOURCE_NAME));
    let pids = producers.filter_map(|line| line.split_once(&prefix)?.1.split_whitespace().next());
    findings.extend(pids.map(|pid| ("dormant program", Ok(format!("pid {pid}")))));
    findings.push(("ftrace", ftrace_problem().map_or(Ok("permitted".to_owned()), Err)));
    findings.push((
        "trace processor",
        report::installed_processor().map(shown).ok_or(report::NO_PROCESSOR.to_owned()),
    ));
    findings
}

fn listening_traced() -> Result<String, String> {
    let (reply, answer) = mpsc::channel();
    // Connecting blocks once a service that takes no connections has a full backlog.
    thread::spawn(move || {
        let address = Address::from_environment();
        let traced = address.connect().map(|_| format!("listening at {address}"));
        reply.send(traced.map_err(|error| {
            format!("not at {address} ({error}); `record --system` starts one of its own")
        }))
    });
    answer.recv_timeout(ANSWER_WAIT).unwrap_or_else(|_| Err(Frozen.to_string()))
}

fn on_bus(vendor: &'static str) -> impl Iterator<Item = Finding> {
    let gpus = pci::gpus().into_iter().filter(move |&(_, other)| other == vendor);
    gpus.map(|(address, _)| ("GPU", Ok(format!("at {address}"))))
}

fn shown(path: impl AsRef<Path>) -> String {
    path.as_ref().display().to_string()
}

/// A library's real file has its whole version in its name.
fn with_version(path: PathBuf) -> String {
    shown(path.canonicalize().unwrap_or(path))
}
