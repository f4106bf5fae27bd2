//! What the command line does for Intel GPUs: it sets a program's variables, and runs the checks of
//! `gpufetto doctor`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::locate::{self, CORE, DISPATCHER, INSTALL_ADVICE};
use super::{loader, subscriber};
use crate::os::library::{self, Library};
use crate::tracer::backend::vendor::{DoctorCheck, Injection, Vendor, with_version};

pub const VENDOR: Vendor =
    Vendor { name: "Intel", library_setting: "pti_library", inject, run_checks };

const TRACING_LAYER: &str = "libze_tracing_layer.so.1";
const UPDATE_LEVEL_ZERO: &str = "install a recent Level Zero (libze1)";

/// The files of a PTI installation that has been checked to load.
struct PtiInstallation {
    view: PathBuf,
    core: PathBuf,
    dispatcher: PathBuf,
}

fn inject(injection: &mut Injection, setting: Option<&Path>) -> Result<(), String> {
    let program = injection.program.as_deref();
    // Without a Level Zero loader there is nothing to preload for, and no process need carry us.
    let Some(loader) = find_loader(program) else { return Ok(()) };
    let not_traced = |why| format!("Level Zero is not traced: {why}");
    let Some(interposer) = injection.interposer.clone() else {
        return Err(not_traced("gpufetto supports it only on x86-64 with glibc".to_owned()));
    };
    check_tracing_layer(&loader).map_err(not_traced)?;
    let pti = find_pti(setting, program, Some(&loader)).map_err(not_traced)?;

    // PTI opens two files by name alone, so they must be on the library path. We add a folder of
    // links to them. Their own folder, often a Python environment's, could change which other
    // libraries the program gets.
    let links = (injection.link)(&[
        (CORE, pti.core),
        (DISPATCHER, pti.dispatcher),
        (subscriber::LINK_NAME, PathBuf::from(&injection.library)),
    ])?;
    injection.preload();
    injection.append("LD_PRELOAD", &interposer);
    injection.append("LD_LIBRARY_PATH", &links.to_string_lossy());
    injection.set(locate::VARIABLE, pti.view.to_string_lossy().into_owned());
    subscriber::subscribe(injection, &links);
    Ok(())
}

fn run_checks(setting: Option<&Path>) -> Vec<DoctorCheck> {
    let loader = find_loader(None);
    let level_zero = match &loader {
        Some(loader) => start_level_zero(loader),
        None => Err(format!("{} was not found; install Level Zero (libze1)", loader::LIBRARY_NAME)),
    };
    let pti = find_pti(setting, None, loader.as_deref()).map(|pti| with_version(&pti.view));
    vec![("Level Zero", level_zero), ("PTI", pti)]
}

fn start_level_zero(loader: &Path) -> Result<String, String> {
    check_tracing_layer(loader)?;
    match loader::init(&Library::load(loader)?)? {
        loader::SUCCESS => Ok(with_version(loader)),
        code => Err(format!(
            "the loader has no GPU driver (zeInit gave {code:#x}); install libze-intel-gpu1"
        )),
    }
}

fn find_loader(program: Option<&Path>) -> Option<PathBuf> {
    let folders = locate::default_folders().chain(locate::environment_folders(program));
    locate::file(folders, &[loader::LIBRARY_NAME])
}

fn check_tracing_layer(loader: &Path) -> Result<(), String> {
    match locate::file(near(loader), &[TRACING_LAYER]) {
        Some(_) => Ok(()),
        None => Err(format!("{TRACING_LAYER} was not found; {UPDATE_LEVEL_ZERO}")),
    }
}

/// Finds and checks PTI without running its code. If there is no driver, any call into PTI aborts
/// the process.
fn find_pti(
    setting: Option<&Path>,
    program: Option<&Path>,
    loader: Option<&Path>,
) -> Result<PtiInstallation, String> {
    let with_remedy = |why| format!("{why}; {INSTALL_ADVICE}");
    let view = locate::view(setting, program).map_err(with_remedy)?;
    library::check_trusted(&view).map_err(with_remedy)?;
    let find_part = |name: &str, names: &[&str]| {
        let missing = || with_remedy(format!("{} needs {name}", view.display()));
        let path = locate::file(near(&view), names).ok_or_else(missing)?;
        library::check_trusted(&path).map(|()| path)
    };
    let core = find_part(CORE, &["pti/libpti.so", CORE])?;
    let dispatcher = find_part(DISPATCHER, &[DISPATCHER])?;
    if let Some(loader) = loader {
        let neighbours = [&view, &dispatcher, loader].into_iter().filter_map(Path::parent);
        let folders = library::search_path().chain(neighbours.map(Path::to_owned));
        let folders = Vec::from_iter(folders);
        check_linking(&view, &folders)?;
        check_linking(&core, &folders)?;
    }
    Ok(PtiInstallation { view, core, dispatcher })
}

/// Returns the folder of `library`, and then those that the dynamic loader searches.
fn near(library: &Path) -> impl Iterator<Item = PathBuf> {
    library.parent().map(Path::to_owned).into_iter().chain(locate::default_folders())
}

/// Asks the dynamic loader whether `library` has all the libraries and symbols that it needs.
fn check_linking(library: &Path, folders: &[PathBuf]) -> Result<(), String> {
    let mut ldd = Command::new("ldd");
    ldd.arg("-r").arg(library).env_remove("LD_PRELOAD").env("LC_ALL", "C");
    ldd.env("LD_LIBRARY_PATH", env::join_paths(folders).unwrap_or_default());
    // Without `ldd` the check is skipped, and a failure to load is reported inside the program.
    let Ok(output) = ldd.output() else { return Ok(()) };
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let problems = ["not found", "undefined symbol", "not a dynamic executable", "error while"];
    let is_problem = |line: &&str| problems.iter().any(|problem| line.contains(problem));
    let Some(line) = report.lines().find(is_problem) else { return Ok(()) };
    let problem = line.trim().split('\t').next().unwrap_or(line);
    let remedy = if problem.contains("symbol: ze") { UPDATE_LEVEL_ZERO } else { INSTALL_ADVICE };
    Err(format!("{} will not load ({problem}); {remedy}", library.display()))
}
