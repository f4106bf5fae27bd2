//! Reports on the windows of `record --every`, one time after the other.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};

use crate::analysis::{Report, Trend, TrendWindow, Warning};
use crate::read::{Catalog, Entry};
use crate::text;
use crate::trace::activity::{Counts, Nanos};
use crate::trace::proto::gpufetto_excerpt::Reason;

/// Returns when a window of `record --every` began, or `None` for any other input.
fn time_of(entry: &Entry) -> Option<Nanos> {
    let excerpt = entry.excerpt()?;
    if excerpt.reasons().any(|reason| reason == Reason::Schedule) { excerpt.start } else { None }
}

/// Returns whether the inputs are all periodic windows, and were not all taken at the same time.
pub fn is_series(catalog: &Catalog) -> bool {
    let times = Vec::from_iter(catalog.entries.iter().map(time_of));
    !times.contains(&None) && times.iter().any(|&time| time != times[0])
}

/// Returns the report on the latest window that has one, with the trend over all of them.
pub fn report_on_series(
    catalog: Catalog,
    report_on: impl Fn(Catalog, &str) -> Result<Report>,
) -> Result<Report> {
    let mut by_time = BTreeMap::<Nanos, Vec<Entry>>::new();
    for entry in catalog.entries {
        by_time.entry(time_of(&entry).unwrap_or(0)).or_default().push(entry);
    }
    let (mut windows, mut latest, mut errors) = (Vec::new(), None, Vec::new());
    for (time_ns, entries) in by_time {
        let files =
            Vec::from_iter(entries.iter().map(|it| it.path().to_string_lossy().into_owned()));
        let title = text::list(&Vec::from_iter(files.iter().map(text::file)));
        let mut window = TrendWindow { time_ns, files, step_ns: None, finding: None };
        match report_on(Catalog { entries, ..Catalog::default() }, &title) {
            Ok(report) => {
                window.step_ns = report.steps.iter().map(|steps| steps.main.median_ns).max();
                window.finding = report.findings.first().map(|finding| finding.kind);
                latest = Some((windows.len(), report));
            }
            Err(error) => errors.push(format!("{error:#}")),
        }
        windows.push(window);
    }
    let (reported, mut report) =
        latest.ok_or_else(|| anyhow!(errors.last().cloned().unwrap_or_default()))?;
    let messages = [catalog.diagnostics.messages(), errors].concat();
    report.warnings.extend(Warning::from_reading(&messages, &Counts::default()));
    report.trend = Some(Trend::new(windows, reported));
    Ok(report)
}
