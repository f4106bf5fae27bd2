//! Offers our profiler plugin to NCCL, behind every plugin that the site may have.
//!
//! NCCL has room for one. `NCCL_PROFILER_PLUGIN` would win over its configuration files, and over
//! a script that sets the variable only if it is empty. So ours is the library that NCCL looks for
//! when none is named, at the end of the library path.

use std::fs;
use std::path::PathBuf;

use crate::os::library::{search_path, system_folders};
use crate::os::log::log;
use crate::tracer::backend::cuda::driver;
use crate::tracer::backend::vendor::Injection;

const DEFAULT_PLUGIN: &str = "libnccl-profiler.so";

/// A machine without NVIDIA's driver keeps its library path as it is.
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

/// One that NCCL would come to only after the library path: among the system's libraries, or
/// inside its network plugin.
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
