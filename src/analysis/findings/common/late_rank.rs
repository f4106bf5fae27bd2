//! The words for why a rank was late, which the findings about stragglers share.

use super::facts::{DATA_LOADER_ADVICE, WasteGlossary};
use super::finding::{Finding, at_line};
use crate::analysis::ranks::step_breakdown::{TimeSink, TimeUse};
use crate::analysis::timeline::waste::Waste;

/// Findings of up to twice a late rank's cost are mostly its effects, so it goes before them.
pub fn insert_before_effects(finding: Finding, findings: &mut Vec<Finding>) {
    let position = findings.iter().position(|other| other.share / 2.0 <= finding.share);
    findings.insert(position.unwrap_or(findings.len()), finding);
}

pub fn cause_in_words(sink: Option<&TimeSink>) -> String {
    match sink {
        None => "its own trace does not say why".to_owned(),
        Some(TimeSink { activity: Some(activity), .. }) => {
            format!("it was {}", activity.in_words())
        }
        Some(sink) => time_use_in_words(sink).to_owned(),
    }
}

fn time_use_in_words(sink: &TimeSink) -> &'static str {
    let TimeUse::Waste(waste) = sink.time_use else { return "its GPU was still computing" };
    match waste {
        Waste::InputStall if sink.suspect.is_data_loader => "it was waiting for its DataLoader",
        Waste::InputStall => "it was waiting for its input",
        Waste::HostStall => "it was in host code",
        Waste::GarbageCollection => "it was collecting garbage",
        Waste::Gil => "it was waiting for the GIL",
        Waste::Compilation => "it was compiling",
        Waste::CpuStarved => "it was waiting for a CPU",
        Waste::LaunchBound | Waste::Synchronization => "its host was slower to launch",
        Waste::PageableCopy | Waste::ExposedCopy => "it was copying",
        Waste::Allocation => "it was allocating or freeing memory",
        Waste::ModuleLoad => "it was loading modules or graphs",
        Waste::OtherProcess => "another process had its GPU",
        Waste::HeldBack | Waste::ExposedCommunication | Waste::ShortGaps => {
            "its kernels could not start"
        }
        Waste::SlowCall => "it was in a slow call to the driver",
        Waste::UnknownLaunch => "its GPU was idle, and its trace does not say why",
        Waste::Tracer => "the tracer held it up",
    }
}

pub fn advice(sink: Option<&TimeSink>, glossary: &WasteGlossary) -> &'static str {
    let Some(sink) = sink else {
        return "Look at it beside another rank, with `gpufetto convert --ranks`.";
    };
    match sink.time_use {
        TimeUse::Waste(Waste::InputStall) if sink.suspect.is_data_loader => DATA_LOADER_ADVICE,
        TimeUse::Waste(Waste::InputStall) => {
            "Prepare that rank's next input while its GPU works on the current one."
        }
        TimeUse::Waste(waste) => glossary.get(waste).advice,
        TimeUse::Compute => {
            "Give the ranks equal work. If they have it, compare this GPU's clock and temperature \
             with the others'."
        }
    }
}

/// Returns words that begin with a space, or nothing if the place is not known.
pub fn place_in_words(sink: &TimeSink) -> String {
    let suspect = match (&sink.suspect.subject, &sink.suspect.range) {
        (Some(_), _) => format!(" due to {}", sink.suspect.in_words()),
        (None, Some(range)) => format!(" in {range}"),
        (None, None) => String::new(),
    };
    suspect + &lines_in_words(sink)
}

/// Host code that was not sampled has no line of its own, so it is placed by the calls around it.
pub fn lines_in_words(sink: &TimeSink) -> String {
    match (&sink.after, &sink.source) {
        _ if sink.has_own_line => at_line(sink.own_line()),
        (Some(first), Some(second)) if first != second => {
            format!(" between {} and {}", first.in_words(), second.in_words())
        }
        (_, Some(line)) => format!(" before {}", line.in_words()),
        (Some(line), None) => format!(" after {}", line.in_words()),
        (None, None) => String::new(),
    }
}
