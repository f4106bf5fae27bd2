//! Recorded jobs that reach their GPU's power limit.

use serde_json::json;

use crate::support::*;

#[test]
fn the_power_limit_of_a_healthy_job_is_a_figure_and_no_finding() {
    for job in ["healthy", "recompile"] {
        let (lab, Some(trace)) = (Lab::new(), shared(&format!("jobs/{job}.pftrace"))) else {
            return;
        };
        let report = lab.report(&trace);
        assert!(report["counters"].only()["throttled_by_power_percent"].as_f64() > Some(50.0));
        assert!(!report["findings"].column("kind").contains(&json!("throttled")), "{job}");
        assert_has(&lab.succeed(&format!("report {trace}")).stdout, "% at power limit");
    }
}
