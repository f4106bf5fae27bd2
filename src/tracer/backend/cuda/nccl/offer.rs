//! Offers our profiler plugin to NCCL, in such a way that any plugin of the site's own wins over
//! it.
//!
//! NCCL loads only one profiler plugin. If we set `NCCL_PROFILER_PLUGIN`, that would win over
//! NCCL's configuration files, and over a script that sets the variable only if it is empty. So we
//! give our library the name that NCCL looks for by default, and put it at the end of the library
//! path.

use std::fs;
use std::path::PathBuf;

use crate::os::library::{search_path, system_folders};
use crate::os::log::log;
use crate::tracer::backend::cuda::driver;
use crate::tracer::backend::vendor::Injection;

const DEFAULT_PLUGIN: &str = "libnccl-profiler.so";

/// Adds our plugin to the program's library path. It does nothing on a machine without NVIDIA's
/// driver, or if that would hide the site's plugin.
pub fn offer_plugin(injection: &mut Injection) {
    let folders = Vec::from_iter(search_path().chain(system_folders()));
    if !folders.iter().any(|folder| folder.join(driver::LIBRARY_NAME).exists()) {
        return;
    }
    if let Some(site) = plugin_behind_ours(&folders, &injection.get("NCCL_NET_PLUGIN")) {
        return log!(DEBUG, "NCCL keeps the site's profiler plugin", site);
    }
    match (injection.link)(&[(DEFAULT_PLUGIN, injection.library.clone().into())]) {
        Ok(folder) => injection.append("LD_LIBRARY_PATH", &folder.to_string_lossy()),
        Err(why) => log!(DEBUG, "NCCL gets no profiler plugin: {why}"),
    }
}

/// Finds a profiler plugin that ours would hide, because NCCL looks for it only after the library
/// path. It may be among the system's libraries, or inside NCCL's network plugin.
fn plugin_behind_ours(folders: &[PathBuf], network_plugins: &str) -> Option<PathBuf> {
    let names = network_plugins.split(',').flat_map(|name| match name {
        "" => vec!["libnccl-net.so".to_owned()],
        _ => vec![name.to_owned(), format!("libnccl-net-{name}.so")],
    });
    let mut networks = names.flat_map(|name| folders.iter().map(move |folder| folder.join(&name)));
    let has_profiler = |path: &PathBuf| {
        fs::read(path).is_ok_and(|code| memchr::memmem::find(&code, b"ncclProfiler_v").is_some())
    };
    let mut installed = system_folders().map(|folder| folder.join(DEFAULT_PLUGIN));
    installed.find(|path| path.exists()).or_else(|| networks.find(has_profiler))
}
