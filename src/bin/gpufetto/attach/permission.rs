//! Explains why the kernel denies us access to a process, and what the user can do about it.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::process::OsProcess;

const WITHOUT_PTRACE: &str = "A job started with `gpufetto run -- CMD` needs no ptrace";

/// Returns the likeliest reason for which access to `process` was just refused, with its fix.
pub fn why_forbidden(process: &OsProcess) -> String {
    let is_root = rustix::process::geteuid().is_root();
    if !process.is_running() {
        return "it has ended".to_owned();
    }
    if !process.is_ours() && !is_root {
        return "only its own user and root may record it".to_owned();
    }
    let tracer = process.status("TracerPid").pop().filter(|pid| pid != "0");
    // The kernel shows the files of a process that is not dumpable as root's.
    let is_protected =
        !is_root && fs::metadata(process.path("mem")).is_ok_and(|file| file.uid() == 0);
    let yama = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let why = match (tracer, yama.trim()) {
        (Some(pid), _) => &format!("process {pid} is debugging it; detach that first"),
        (_, "3") => "ptrace is off until the next boot, since kernel.yama.ptrace_scope is 3",
        _ if is_protected => "ptrace is forbidden, since it is not dumpable; run this with sudo",
        (_, "1" | "2") if !is_root => {
            "Yama forbids ptrace; run this with sudo, or `sysctl kernel.yama.ptrace_scope=0`"
        }
        _ => {
            "ptrace is forbidden here; a container needs CAP_SYS_PTRACE (docker run --cap-add \
             SYS_PTRACE)"
        }
    };
    format!("{why}. {WITHOUT_PTRACE}")
}
