//! Writes the `TraceConfig` of `record --system`, in the text format that `perfetto --txt` reads.
//!
//! With no options it equals `configs/long-trace.pbtxt`, whose comments explain the values. A test
//! keeps the two in step.

use gpufetto::command_line::recorder::DATA_SOURCE_NAME;

/// The parts of the config that depend on the command line.
pub struct TraceConfig<'a> {
    /// The settings that gpufetto's data source gets.
    pub settings: &'a str,
    /// Regular expressions for the producers to record. If there are none, all are recorded.
    pub producer_patterns: &'a [String],
    pub compress: bool,
    pub max_file_bytes: Option<u64>,
}

impl TraceConfig<'_> {
    pub fn to_text(&self) -> String {
        let mut file_options = String::new();
        if self.compress {
            file_options += "compression_type: COMPRESSION_TYPE_DEFLATE\n";
        }
        if let Some(bytes) = self.max_file_bytes {
            file_options += &format!("max_file_size_bytes: {bytes}\n");
        }
        let mut producer_filters = String::new();
        for pattern in self.producer_patterns {
            producer_filters += &format!("producer_name_regex_filter: {}\n", quote(pattern));
        }
        let settings = quote(self.settings);
        format!(
            r#"
            write_into_file: true
            file_write_period_ms: 2500
            flush_period_ms: 10000
            {file_options}
            buffers {{ size_kb: 262144 }}
            buffers {{ size_kb: 131072 }}
            data_sources {{
              {producer_filters}
              config {{ name: "{DATA_SOURCE_NAME}" target_buffer: 0 legacy_config: {settings} }}
            }}
            {KERNEL_DATA_SOURCES}"#
        )
    }
}

/// The data sources of `traced_probes` that record scheduling and the names of processes.
const KERNEL_DATA_SOURCES: &str = r#"
    data_sources {
      config {
        name: "linux.ftrace"
        target_buffer: 1
        ftrace_config {
          ftrace_events: "sched/sched_switch"
          ftrace_events: "sched/sched_waking"
          ftrace_events: "sched/sched_process_exit"
          ftrace_events: "sched/sched_process_free"
          ftrace_events: "task/task_newtask"
          ftrace_events: "task/task_rename"
          compact_sched { enabled: false }
        }
      }
    }
    data_sources {
      config {
        name: "linux.process_stats"
        target_buffer: 1
        process_stats_config { scan_all_processes_on_start: true }
      }
    }
"#;

/// Writes `text` as a string literal of protobuf's text format.
fn quote(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEFAULT: TraceConfig =
        TraceConfig { settings: "", producer_patterns: &[], compress: true, max_file_bytes: None };

    /// Drops the comments and the layout of a config.
    fn normalized(config: &str) -> String {
        let lines = config.lines().filter(|line| !line.trim_start().starts_with('#'));
        Vec::from_iter(lines.flat_map(str::split_whitespace)).join(" ")
    }

    #[test]
    fn the_default_is_the_shipped_config() {
        let shipped = include_str!("../../../../configs/long-trace.pbtxt");
        assert_eq!(normalized(&DEFAULT.to_text()), normalized(shipped));
    }

    #[test]
    fn every_option_reaches_the_config() {
        let config = TraceConfig {
            settings: "capture_range=a\"b\\c\n",
            producer_patterns: &["gpufetto-7".to_owned()],
            compress: false,
            max_file_bytes: Some(4096),
        };
        let text = normalized(&config.to_text());
        assert!(text.contains(r#"legacy_config: "capture_range=a\"b\\c\n" }"#), "{text}");
        let filter = r#"producer_name_regex_filter: "gpufetto-7" config { name: "gpufetto""#;
        assert!(text.contains(filter), "{text}");
        assert!(text.contains("max_file_size_bytes: 4096") && !text.contains("compression_type"));
    }
}
