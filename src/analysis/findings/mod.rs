//! The findings: what costs a step most, in sentences.
//!
//! Each finding has one file with its documentation, its words, its check and a snapshot. To add
//! one, write such a file and add its name to the list below.

pub mod common;

use common::rule::Rule;

/// Declares the module of each finding, and lists the `RULE` that each of them defines.
macro_rules! rules {
    ($($module:ident,)*) => {
        $(mod $module;)*

        /// Every finding, in the order of the manual's table.
        pub const RULES: &[Rule] = &[$($module::RULE),*];
    };
}

rules! {
    input_stall,
    host_stall,
    garbage_collection,
    gil,
    compilation,
    cpu_starved,
    launch_bound,
    synchronization,
    pageable_copy,
    exposed_copy,
    allocation,
    module_load,
    exposed_communication,
    other_process,
    held_back,
    slow_call,
    short_gaps,
    unknown_launch,
    tracer,
    checkpoint,
    slow_steps,
    unfused_attention,
    layout_change,
    no_tensor_cores,
    misaligned,
    memory_bound,
    underfilled,
    throttled,
    straggler,
    rotating_straggler,
    missing_rank,
    allocator_retries,
    memory_growth,
    hang,
    out_of_memory,
}

/// The kind of the finding that a trace leads with if it was saved for a slow step.
pub const SLOW_STEPS: &str = slow_steps::RULE.kind;
pub const STRAGGLER: &str = straggler::RULE.kind;
pub const ABOUT_MEMORY: [&str; 3] =
    [allocator_retries::RULE.kind, memory_growth::RULE.kind, out_of_memory::RULE.kind];

#[cfg(test)]
mod tests {
    use std::{env, fs};

    use super::*;
    use crate::analysis::timeline::waste::Waste;

    #[test]
    fn every_kind_of_waste_has_a_finding_of_its_name() {
        for waste in Waste::ALL {
            assert!(RULES.iter().any(|rule| rule.kind == waste.name()), "{waste:?}");
            assert_eq!(common::rule::glossary(RULES).get(waste).waste, waste);
        }
    }

    /// `INSTA_UPDATE=always` rewrites the table, as it does the snapshots.
    #[test]
    fn the_manuals_table_has_every_finding() {
        const HEADER: &str = "| `kind` | what was found |\n|---|---|\n";
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/report.md");
        let manual = fs::read_to_string(path).unwrap();
        let (before, rest) = manual.split_once(HEADER).expect("the manual has the table");
        let (table, after) = rest.split_once("\n\n").expect("a blank line ends the table");
        let rows = RULES.iter().map(|rule| format!("| `{}` | {} |", rule.kind, rule.meaning));
        let expected = Vec::from_iter(rows).join("\n");
        if env::var("INSTA_UPDATE").is_ok_and(|mode| mode == "always") {
            fs::write(path, format!("{before}{HEADER}{expected}\n\n{after}")).unwrap();
        } else {
            assert_eq!(table, expected, "INSTA_UPDATE=always rewrites the table");
        }
    }
}
