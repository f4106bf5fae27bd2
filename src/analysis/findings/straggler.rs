//! Stragglers and absent ranks, in sentences.

use crate::analysis::findings::wasted_time::Finding;
use crate::analysis::ranks::absences::Absence;
use crate::analysis::ranks::stragglers::{Doing, Straggler};
use crate::analysis::tables::call_tree::Source;
use crate::analysis::timeline::attribution::Waste;
use crate::analysis::timeline::suspect::phrases;
use crate::analysis::timeline::worker::WorkerId;
use crate::text::{self, count, duration};

/// `findings` are in order of cost.
pub fn add_findings(findings: &mut Vec<Finding>, stragglers: &[Straggler], absences: &[Absence]) {
    if let Some((worst, others)) = stragglers.split_first() {
        // Findings of about its size are mostly its own effects, on it and on those that wait.
        let place = findings.partition_point(|it| it.cost_ns / 2 > worst.cost_ns);
        findings.insert(place, straggling(worst, others));
    }
    findings.splice(..0, absences.first().map(absence));
}

fn straggling(it: &Straggler, others: &[Straggler]) -> Finding {
    let [late, cost, step] = [it.late_ns, it.cost_ns, it.step_ns].map(|ns| duration(ns as f64));
    let each = if it.has_steps { format!("each {step} step") } else { step };
    let mut evidence = format!(
        "That holds up {} of communicator {} for {cost} of {each}. {}",
        count(it.others as f64, "other rank", "other ranks"),
        text::name(&it.communicator),
        it.evidence()
    );
    if !others.is_empty() {
        let names = Vec::from_iter(others.iter().map(|other| name(other.worker)));
        evidence += &format!(" Also late: {}.", text::list(&names));
    }
    Finding {
        kind: "straggler",
        summary: format!(
            "{} arrives {late} late {}; {}.",
            capitalized(&name(it.worker)),
            it.how_often(),
            it.doing_in_words()
        ),
        evidence,
        advice: match it.doing.as_ref().map(|doing| doing.waste) {
            Some(Some(waste)) => phrases(waste).2,
            Some(None) => {
                "Give the ranks equal work. If they have it, compare this GPU's clock and temperature with the others'."
            }
            None => "Look at it beside another rank, with `gpufetto convert --ranks`.",
        },
        source: it.source.clone(),
        cost_ns: it.cost_ns,
        step_ns: it.step_ns,
        place: it.place,
        worker: it.worker,
    }
}

impl Straggler {
    /// Of a step's many collectives, the first takes up all the delay.
    pub fn how_often(&self) -> String {
        let operations = plural(self.operation);
        match self.has_steps && self.share < self.share_of_steps {
            true => format!("at {operations} in {:.0}% of steps", 100.0 * self.share_of_steps),
            false => format!("at {:.0}% of {operations}", 100.0 * self.share),
        }
    }

    pub fn doing_in_words(&self) -> &'static str {
        let Some(Doing { waste, suspect, .. }) = &self.doing else {
            return "its own trace does not say why";
        };
        match waste {
            None => "its GPU was still computing",
            Some(Waste::InputStall) if suspect.contains("DataLoader") => {
                "it was waiting for its DataLoader"
            }
            Some(Waste::InputStall) => "it was waiting for its input",
            Some(Waste::HostStall) => "it was in host code",
            Some(Waste::LaunchBound | Waste::Synchronization) => "its host was slower to launch",
            Some(Waste::PageableCopy | Waste::ExposedCopy) => "it was copying",
            Some(Waste::Allocation) => "it was allocating or freeing memory",
            Some(Waste::ModuleLoad) => "it was loading modules or graphs",
            Some(Waste::OtherProcess) => "another process had its GPU",
            Some(Waste::HeldBack | Waste::ExposedCommunication) => "its kernels could not start",
        }
    }

    fn evidence(&self) -> String {
        let Some(Doing { suspect, suspect_ns, .. }) = &self.doing else {
            return "It has no more of any idle cause, or of compute, than the others.".to_owned();
        };
        let what = match suspect.strip_prefix(" in ") {
            _ if suspect.is_empty() => String::new(),
            Some(_) => suspect.clone(),
            None => format!(" due to {suspect}"),
        };
        let line = match (&self.after, &self.source) {
            (Some(after), Some(line)) if after != line => {
                format!(" between {} and {}", after.in_words(), line.in_words())
            }
            (Some(_), Some(line)) => format!(" before {}", line.in_words()),
            (_, source) => at(source),
        };
        let more = format!(
            "It spends {} more on that than the median rank",
            duration(self.cause_ns as f64)
        );
        match what + &line {
            place if place.is_empty() => more + ".",
            place => {
                let share =
                    text::percent(*suspect_ns.min(&self.cause_ns) as f64, self.cause_ns as f64);
                format!("{more}, {share} of it{place}.")
            }
        }
    }
}

fn absence(it: &Absence) -> Finding {
    let first = &it.absent[0];
    let names = Vec::from_iter(it.absent.iter().map(|absent| name(absent.worker)));
    let number = it.sequence.map(|number| format!(" number {number}")).unwrap_or_default();
    let size = it.bytes.map(|bytes| format!(", of {}", text::size(bytes))).unwrap_or_default();
    let mut evidence = format!(
        "It is on communicator {}{size}, and {} launched it{}.",
        text::name(&it.communicator),
        name(it.worker),
        at(&it.source)
    );
    if !first.last_call.is_empty() {
        let (name, call, line) = (name(first.worker), &first.last_call, at(&first.source));
        evidence += &format!(" The last call of {name} is {call}{line}.");
    }
    Finding {
        kind: "missing_rank",
        summary: format!(
            "{} never reached {}{number}, which {} entered.",
            capitalized(&text::list(&names)),
            it.operation.replace('_', "-"),
            count(it.entered as f64, "other rank", "other ranks")
        ),
        evidence,
        advice: "Read that rank's log for a crash, and look for a branch that only it takes: all \
                 ranks must make the same collectives in the same order.",
        source: first.source.clone(),
        cost_ns: it.place.duration_ns,
        step_ns: it.place.duration_ns,
        place: it.place,
        worker: first.worker,
    }
}

fn name(worker: WorkerId) -> String {
    worker.rank.map_or_else(|| worker.name(), |rank| format!("rank {rank}"))
}

fn at(source: &Option<Source>) -> String {
    source.as_ref().map(|line| format!(" at {}", line.in_words())).unwrap_or_default()
}

fn plural(operation: &str) -> String {
    match operation {
        "mixed" | "other" => "collectives".to_owned(),
        _ => operation.replace('_', "-") + "s",
    }
}

fn capitalized(text: &str) -> String {
    let mut chars = text.chars();
    chars.next().map(|first| first.to_ascii_uppercase()).into_iter().chain(chars).collect()
}
