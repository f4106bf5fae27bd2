//! `gpufetto doctor`: what is here, and the fix for what is not.

use std::path::Path;
use std::sync::mpsc;
use std::thread;

use anyhow::Result;
use gpufetto::internal::backend::vendor::{Finding, VENDORS, Vendor};
use gpufetto::internal::os::pci;
use gpufetto::internal::session::environment;
use gpufetto::internal::session::settings::Settings;
use gpufetto::internal::sink::traced::{Address, DATA_SOURCE_NAME};

use crate::child::Ending;
use crate::record::{ANSWER_WAIT, Frozen, Service, ftrace_problem};
use crate::{shared_library, stdout};

/// Exits with 0 whatever it finds: few machines have all three vendors.
pub fn run() -> Result<Ending> {
    let (settings, problems) = environment::settings();
    let library = shared_library::unpack().map(|unpacked| unpacked.library);
    let mut own = vec![("library", library.map_err(|error| format!("{error:#}")))];
    own.extend(problems.into_iter().map(|problem| ("settings", Err(problem))));
    let build = format!("gpufetto {}", gpufetto::VERSION);
    let mut sections = vec![(build.as_str(), own)];
    sections.extend(VENDORS.map(|vendor| (vendor.name, examine(vendor, &settings))));
    sections.push(("Perfetto", perfetto()));
    for (title, findings) in sections {
        stdout::print(&format!("{title}\n"))?;
        for (what, finding) in findings {
            let (status, detail) =
                finding.map_or_else(|fix| ("missing", fix), |found| ("ok", found));
            stdout::print(&format!("  {status:8}{what:17}{detail}\n"))?;
        }
    }
    Ok(Ending::Code(0))
}

/// Where the vendor lists no GPUs, those on the bus stand in.
fn examine(vendor: &Vendor, settings: &Settings) -> Vec<Finding> {
    let findings = (vendor.examine)(settings.library(vendor));
    if findings.iter().any(|&(what, _)| what == "GPU") {
        return findings;
    }
    let on_bus = pci::gpus().into_iter().filter(|&(_, name)| name == vendor.name);
    on_bus.map(|(address, _)| ("GPU", Ok(format!("at {address}")))).chain(findings).collect()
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
    let pids = producers.filter_map(|line| line.split_once(&prefix)?.1.split([' ', '-']).next());
    findings.extend(pids.map(|pid| ("dormant program", Ok(format!("pid {pid}")))));
    findings.push(("ftrace", ftrace_problem().map_or(Ok("permitted".to_owned()), Err)));
    findings
}

fn listening_traced() -> Result<String, String> {
    let (reply, answer) = mpsc::channel();
    // Connecting blocks once a service that takes no connections has a full backlog.
    let connecting = thread::Builder::new().spawn(move || {
        let address = Address::from_environment();
        let traced = address.connect().map(|_| format!("listening at {address}"));
        reply.send(traced.map_err(|error| {
            format!("not at {address} ({error}); `record --system` starts one of its own")
        }))
    });
    connecting.map_err(|error| format!("cannot start a thread: {error}"))?;
    answer.recv_timeout(ANSWER_WAIT.get()).unwrap_or_else(|_| Err(Frozen.to_string()))
}

fn shown(path: impl AsRef<Path>) -> String {
    path.as_ref().display().to_string()
}
