//! The sentences and the mark for a trace in which only some replays of graphs were sampled.

use gpufetto::command_line::model::Nanos;
use gpufetto::command_line::reading::{Diff, GraphSampling, Report, SamplingCost};
use gpufetto::command_line::text;

pub const TITLE: &str = "Sampled graph replays";

/// Puts the mark of an estimate before `figure`, if it is one.
pub fn marked(is_estimate: bool, figure: impl ToString) -> String {
    format!("{}{}", if is_estimate { "~" } else { "" }, figure.to_string())
}

/// Returns words such as "5 of 416 replays".
fn share_of_replays(workers: &[GraphSampling]) -> String {
    let sampled: usize = workers.iter().map(|worker| worker.sampled_replays).sum();
    let all: usize = workers.iter().map(|worker| worker.replays).sum();
    format!("{} of {}", text::number(sampled as f64), text::count(all as f64, "replay", "replays"))
}

/// Returns the lines that say what was sampled, and what that cost. A trace without sampling has none.
pub fn report_lines(report: &Report) -> Vec<String> {
    let workers = &report.graph_sampling;
    let main = workers.iter().find(|sampling| Some(sampling.worker) == report.main_worker());
    let Some(main) = main.or(workers.first()) else { return Vec::new() };
    let mut lines = vec![
        format!(
            "The trace has the kernels of {}. Figures with a ~ are estimates for all of them.",
            share_of_replays(workers)
        ),
        "Step times leave out the steps with a sample. The GPU counts as busy throughout the other \
         replays."
            .to_owned(),
    ];
    let place =
        if workers.len() > 1 { format!(" on {}", main.worker.name()) } else { String::new() };
    let costs = [(main.step, "step", "steps"), (main.launch, "launch", "launches")];
    let costs = costs.into_iter().filter_map(|(cost, one, many)| Some(in_words(cost?, one, many)));
    let costs = Vec::from_iter(costs).join(", and ");
    if !costs.is_empty() {
        lines.push(format!("As measured{place}, recording a replay's nodes adds {costs}."));
    }
    lines
}

/// Returns the lines that say what was sampled in two traces, if anything was.
pub fn diff_lines(diff: &Diff) -> Vec<String> {
    let sides = [("earlier", &diff.before_graph_sampling), ("later", &diff.after_graph_sampling)];
    let sampled = sides.into_iter().filter(|(_, workers)| !workers.is_empty());
    let mut lines = Vec::from_iter(sampled.map(|(trace, workers)| {
        format!("The {trace} trace has the kernels of {}.", share_of_replays(workers))
    }));
    if lines.len() == 1 {
        lines.push(
            "The other was not sampled, so the step and its idle time may differ by the tracer's \
             own cost."
                .to_owned(),
        );
    }
    if !lines.is_empty() {
        lines.push("Rows with a ~ are estimates. The steps with a sample are left out.".to_owned());
    }
    lines
}

/// Returns a paragraph for the terminal, unless there are no lines.
pub fn paragraph(lines: &[String]) -> Option<String> {
    let indented = String::from_iter(lines.iter().map(|line| format!("  {line}\n")));
    if lines.is_empty() { None } else { Some(format!("{TITLE}\n{indented}")) }
}

fn in_words(cost: SamplingCost, one: &str, many: &str) -> String {
    let added = Nanos::try_from(cost.cost_ns).map_or("no measurable time".to_owned(), text::nanos);
    format!(
        "{added} to a {one} of {} (over {})",
        text::nanos(cost.unsampled_ns),
        text::count(cost.count as f64, one, many)
    )
}
