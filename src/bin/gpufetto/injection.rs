//! The environment that makes each vendor's runtime load us.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use gpufetto::internal::backend::xpu::{loader, pti};
use gpufetto::internal::os::library;
use gpufetto::internal::os::log::{self, log};
use gpufetto::internal::session::environment;
use gpufetto::internal::session::settings::{self, Author};

use crate::cli::{RunArgs, SettingArgs};
use crate::{child, say, shared_library, text};

pub type Variables = Vec<(&'static str, String)>;

/// `given` settings come after, and so win over, those already in the environment.
pub fn variables(given: &[String]) -> Result<Variables> {
    if let Some(problem) = environment::settings().1.first() {
        bail!("{problem}");
    }
    let path = shared_library::path()?;
    let path = path.to_str().context("the tracing library's path is not UTF-8")?;
    let mut variables = vec![(environment::LIBRARY, path.to_owned())];
    for name in ["CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH"] {
        if let Some(other) =
            env::var(name).ok().filter(|other| !other.is_empty() && !is_ours(other))
        {
            say!("{name} had {other}, which is left out: only one tool can be there");
        }
        variables.push((name, path.to_owned()));
    }
    // ROCm 7.0 drops what comes after the last colon of a list.
    variables.push(("ROCP_TOOL_LIBRARIES", with_others("ROCP_TOOL_LIBRARIES", path, ":")));
    // Without a Level Zero loader there is nothing to preload for, and no process need carry us.
    if has_level_zero() {
        variables.push(("LD_PRELOAD", with_others("LD_PRELOAD", path, "")));
        variables.extend(path_for_pti(given)?.map(|path| ("LD_LIBRARY_PATH", path)));
    }
    let inherited = env::var(environment::SETTINGS).ok();
    let all = Vec::from_iter(
        inherited.into_iter().chain(given.iter().map(|setting| settings::quote(setting))),
    );
    variables.extend((!all.is_empty()).then(|| (environment::SETTINGS, all.join(" "))));
    variables.extend(log::filter().map(|filter| (log::VARIABLE, filter.to_string())));
    for (name, value) in &variables {
        log!(DEBUG, "the program gets {name}={value}");
    }
    Ok(variables)
}

pub fn has_level_zero() -> bool {
    let prefixes = library::python_prefixes().into_iter().map(|prefix| prefix.join("lib"));
    let mut folders = library::search_path().chain(library::system_folders()).chain(prefixes);
    folders.any(|folder| folder.join(loader::LIBRARY_NAME).exists())
}

/// PTI asks for two of its own files by bare name. Their whole folder, often a
/// Python environment's, could change which libraries the program gets.
fn path_for_pti(given: &[String]) -> Result<Option<String>> {
    let mut settings = environment::settings().0;
    given.iter().try_for_each(|setting| settings.set(setting, Author::Owner))?;
    let Some(view) = settings.pti_library.or_else(pti::find) else { return Ok(None) };
    let files = ["libpti.so", "libxptifw.so"].map(|name| view.with_file_name(name));
    let files =
        Vec::from_iter(files.into_iter().filter(|file| library::check_trusted(file).is_ok()));
    if files.is_empty() {
        return Ok(None);
    }
    let folder = shared_library::folder_of_links(&files)?.display().to_string();
    let others = env::var("LD_LIBRARY_PATH").ok().filter(|others| !others.is_empty());
    Ok(Some(others.map_or(folder.clone(), |others| format!("{others}:{folder}"))))
}

fn is_ours(path: &str) -> bool {
    library::is_named(Path::new(path), "libgpufetto")
}

/// The list in the variable `name`, with `path` in place of any earlier copy of ours.
fn with_others(name: &str, path: &str, list_end: &str) -> String {
    let list = env::var(name).unwrap_or_default();
    let others =
        Vec::from_iter(list.split(':').filter(|other| !other.is_empty() && !is_ours(other)));
    if others.is_empty() {
        path.to_owned()
    } else {
        format!("{}:{path}{list_end}", others.join(":"))
    }
}

/// `gpufetto run`: becomes the program, so that its pid, signals and status are its own.
pub fn exec(args: &RunArgs) -> Result<()> {
    let error = child::command(&args.command, variables(&args.settings.set)?).exec();
    Err(child::NotStarted::new(&args.command, error).into())
}

/// `gpufetto env`.
pub fn print(args: &SettingArgs) -> Result<()> {
    let export =
        |(name, value): &(&str, String)| format!("export {name}={}\n", text::shell_word(value));
    Ok(text::print(&String::from_iter(variables(&args.set)?.iter().map(export)))?)
}
