//! `gpufetto report`: runs our PerfettoSQL on a trace processor.

use std::env;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::child::find_program;
use crate::cli::ReportArgs;
use crate::text;

pub const TABLES: &str = include_str!("../../../sql/gpufetto.sql");
const QUERY: &str = include_str!("../../../sql/report.sql");

pub const NO_PROCESSOR: &str = "`report` needs a trace processor: `pip install perfetto`, or put \
    https://get.perfetto.dev/trace_processor on PATH, or name one in TRACE_PROCESSOR";

pub fn run(args: &ReportArgs) -> Result<()> {
    let Some(file) = &args.file else { return Ok(text::print(TABLES)?) };
    File::open(file).with_context(|| format!("cannot read {}", file.display()))?;
    let report =
        query(&installed_processor().or_else(processor_from_pypi).context(NO_PROCESSOR)?, file)?;
    if report["unnamed_gpu_slices"].as_u64() > Some(0) && list(&report["gpus"]).is_empty() {
        bail!(
            "this trace processor is too old for the gpu layout; use v55 or later, or record with --layout track-event"
        );
    }
    ensure!(!list(&report["gpus"]).is_empty(), "{} has no GPU work from gpufetto", file.display());
    let Value::Object(mut sections) = report else { bail!("the report is not an object") };
    sections.shift_remove("unnamed_gpu_slices");
    let report = Value::Object(sections);
    Ok(text::print(&if args.json { format!("{report:#}\n") } else { render(&report) })?)
}

pub fn installed_processor() -> Option<PathBuf> {
    let named = env::var_os("TRACE_PROCESSOR").filter(|path| !path.is_empty()).map(PathBuf::from);
    named
        .or_else(|| ["trace_processor_shell", "trace_processor"].into_iter().find_map(find_program))
}

/// The package downloads its processor on first use.
fn processor_from_pypi() -> Option<PathBuf> {
    const SCRIPT: &str = "from perfetto.trace_processor.platform import PlatformDelegate as D; print(D().get_shell_path(None))";
    // Not from the current folder, where `perfetto` could be anybody's.
    let output = Command::new(find_program("python3")?)
        .args(["-c", SCRIPT])
        .current_dir("/")
        .output()
        .ok()?;
    Some(PathBuf::from(String::from_utf8(output.stdout).ok()?.lines().last()?))
        .filter(|path| path.is_file())
}

fn query(processor: &Path, trace: &Path) -> Result<Value> {
    let mut script = tempfile::NamedTempFile::new()?;
    write!(script, "{TABLES}\n{QUERY}")?;
    let mut command = Command::new(processor);
    // Without a full sort, long slices of a long system trace are discarded as late.
    command
        .args(["--full-sort", "-q"])
        .arg(script.path())
        .arg(std::path::absolute(trace)?)
        .stdin(Stdio::null());
    let output = command.output().with_context(|| format!("cannot run {}", processor.display()))?;
    let log = String::from_utf8_lossy(&output.stderr);
    let complaint =
        log.rsplit(['\n', '\r']).find(|line| !line.trim().is_empty()).unwrap_or_default();
    ensure!(
        output.status.success(),
        "the trace processor failed on {}: {complaint}",
        trace.display()
    );

    // In hexadecimal, because the processor's CSV does not escape what is in names.
    let cell = output.stdout.trim_ascii().rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
    let digits = Vec::from_iter(cell.iter().filter_map(|&byte| char::from(byte).to_digit(16)));
    let bytes = Vec::from_iter(digits.chunks_exact(2).map(|pair| (pair[0] << 4 | pair[1]) as u8));
    serde_json::from_str(&String::from_utf8_lossy(&bytes))
        .context("the trace processor gave no report")
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn render(report: &Value) -> String {
    let number = |value: &Value| value.as_f64().unwrap_or(0.0);
    let time = |value: &Value| text::duration(number(value));
    let name = |value: &Value| text::name(value.as_str().unwrap_or_default());
    let section = |title: &str,
                   header: &[&str],
                   rows: &Value,
                   cells: &dyn Fn(&Value) -> Vec<String>| {
        let header = Vec::from_iter(header.iter().map(|&title| title.to_owned()));
        let rows = Vec::from_iter([header].into_iter().chain(list(rows).iter().map(cells)));
        if rows.len() == 1 { String::new() } else { format!("{title}\n{}\n", text::table(&rows)) }
    };
    let idle = |title: String, lane: &Value| {
        let share = text::percent(number(&lane["idle_ns"]), number(&lane["span_ns"]));
        let title = format!(
            "{title}: no kernel ran for {} of {} ({share})",
            time(&lane["idle_ns"]),
            time(&lane["span_ns"])
        );
        let cells = |row: &Value| {
            vec![
                time(&row["ns"]),
                text::percent(number(&row["ns"]), number(&lane["idle_ns"])),
                name(&row["cause"]),
            ]
        };
        Some(section(&title, &["time", "share", "cause"], &lane["idle"], &cells))
            .filter(|table| !table.is_empty())
            .unwrap_or(title + "\n\n")
    };

    let mut out =
        section("Top kernels", &["total", "count", "mean", "name"], &report["kernels"], &|row| {
            vec![
                time(&row["total_ns"]),
                row["count"].to_string(),
                time(&row["mean_ns"]),
                name(&row["name"]),
            ]
        });
    out += &section(
        "Copies",
        &["total", "count", "size", "GB/s", "direction"],
        &report["copies"],
        &|row| {
            let rate = format!("{:.1}", number(&row["bytes"]) / number(&row["total_ns"]).max(1.0));
            vec![
                time(&row["total_ns"]),
                row["count"].to_string(),
                text::size(number(&row["bytes"]) as u64),
                rate,
                name(&row["direction"]),
            ]
        },
    );
    out += &section(
        "From launch to start",
        &["median", "p99", "longest", "GPU"],
        &report["launch_delay"],
        &|row| {
            vec![
                time(&row["median_ns"]),
                time(&row["p99_ns"]),
                time(&row["max_ns"]),
                row["gpu"].to_string(),
            ]
        },
    );
    out += &section(
        "Communication",
        &["total", "beside compute", "share", "GPU"],
        &report["communication"],
        &|row| {
            let share = text::percent(number(&row["overlapped_ns"]), number(&row["total_ns"]));
            vec![time(&row["total_ns"]), time(&row["overlapped_ns"]), share, row["gpu"].to_string()]
        },
    );
    out.extend(list(&report["gpus"]).iter().map(|gpu| idle(format!("GPU {}", gpu["gpu"]), gpu)));
    // One stream on a GPU would only repeat the GPU's figures.
    let streams = list(&report["streams"]);
    let shares_gpu =
        |stream: &&Value| streams.iter().filter(|other| other["gpu"] == stream["gpu"]).count() > 1;
    out.extend(streams.iter().filter(shares_gpu).take(8).map(|stream| {
        idle(
            format!("GPU {}, stream {} of pid {}", stream["gpu"], stream["stream"], stream["pid"]),
            stream,
        )
    }));
    out.trim_end().to_owned() + "\n"
}
