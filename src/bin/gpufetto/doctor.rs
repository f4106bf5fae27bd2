//! Implements `gpufetto doctor`, which checks what tracing needs on this machine, and says how to
//! get whatever is missing.

use std::sync::mpsc;
use std::thread;

use anyhow::Result;
use gpufetto::command_line::environment;
use gpufetto::command_line::os::pci;
use gpufetto::command_line::recorder::{Address, DATA_SOURCE_NAME};
use gpufetto::command_line::settings::Settings;
use gpufetto::command_line::vendors::{DoctorCheck, VENDORS, Vendor};

use crate::child::Ending;
use crate::record::{ANSWER_WAIT, TracedService, TracedUnresponsive, ftrace_problem};
use crate::{shared_library, stdout};

/// Prints all checks. The status is 0 even if some fail, since few machines have all three vendors.
pub fn run() -> Result<Ending> {
    let (settings, problems) = environment::settings();
    let library = shared_library::unpack().map(|unpacked| unpacked.library);
    let mut own = vec![("library", library.map_err(|error| format!("{error:#}")))];
    own.extend(problems.into_iter().map(|problem| ("settings", Err(problem))));
    let build = format!("gpufetto {}", gpufetto::VERSION);
    let mut sections = vec![(build.as_str(), own)];
    sections.extend(VENDORS.map(|vendor| (vendor.name, run_checks(vendor, &settings))));
    sections.push(("Perfetto", check_perfetto()));
    for (title, checks) in sections {
        stdout::print(&format!("{title}\n"))?;
        for (requirement, result) in checks {
            let (status, detail) = match result {
                Ok(found) => ("ok", found),
                Err(advice) => ("missing", advice),
            };
            stdout::print(&format!("  {status:8}{requirement:17}{detail}\n"))?;
        }
    }
    Ok(Ending::Code(0))
}

/// Runs a vendor's checks. If they list no GPU, the vendor's GPUs on the PCI bus are listed first.
fn run_checks(vendor: &Vendor, settings: &Settings) -> Vec<DoctorCheck> {
    let checks = (vendor.run_checks)(settings.library(vendor));
    if checks.iter().any(|&(requirement, _)| requirement == "GPU") {
        return checks;
    }
    let on_bus = pci::gpus().into_iter().filter(|&(_, name)| name == vendor.name);
    on_bus.map(|(address, _)| ("GPU", Ok(format!("at {address}")))).chain(checks).collect()
}

/// Checks what recording through `traced` needs, and lists the programs that are connected to it.
fn check_perfetto() -> Vec<DoctorCheck> {
    let service = TracedService::existing().map_err(|error| error.to_string());
    let (traced, sources) =
        match (listening_traced(), service.as_ref().map(TracedService::data_sources)) {
            (_, Ok(Err(error))) => (Err(format!("{error:#}")), String::new()),
            (traced, Ok(Ok(sources))) => (traced, sources.unwrap_or_default()),
            (traced, Err(_)) => (traced, String::new()),
        };
    let mut checks = vec![
        ("traced", traced),
        ("perfetto", service.map(|service| service.client().get_program().display().to_string())),
    ];
    let prefix = format!("{DATA_SOURCE_NAME}-");
    let producers = sources.lines().filter(|line| line.starts_with(DATA_SOURCE_NAME));
    let pids = producers.filter_map(|line| line.split_once(&prefix)?.1.split([' ', '-']).next());
    checks.extend(pids.map(|pid| ("dormant program", Ok(format!("pid {pid}")))));
    checks.push(("ftrace", ftrace_problem().map_or(Ok("permitted".to_owned()), Err)));
    checks
}

fn listening_traced() -> Result<String, String> {
    let (reply, answer) = mpsc::channel();
    // If a service accepts no connections and its backlog is full, connecting blocks. So a thread
    // connects, and we wait for it only for a limited time.
    let connecting = thread::Builder::new().spawn(move || {
        let address = Address::from_environment();
        let traced = address.connect().map(|_| format!("listening at {address}"));
        reply.send(traced.map_err(|error| {
            format!("not at {address} ({error}); `record --system` starts one of its own")
        }))
    });
    connecting.map_err(|error| format!("cannot start a thread: {error}"))?;
    answer.recv_timeout(ANSWER_WAIT.get()).unwrap_or_else(|_| Err(TracedUnresponsive.to_string()))
}
