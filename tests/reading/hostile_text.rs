//! Names come from other people's programs and files, so no output may pass their controls on.

use serde_json::json;

use crate::support::*;

/// This has DEL, C1's CSI, a line separator, two bidirectional controls, and text that must stay.
const NAME: &str = "a\x1b]0;title\x07\x1b[2J\r\x7f\u{9b}2J\u{2028}\u{202e}\u{2066}\\u00e9 é😀z";

#[track_caller]
fn assert_harmless(text: &str) {
    let is_harmful = |character: char| match character {
        '\n' => false,
        '\u{2028}' | '\u{202e}' | '\u{2066}' => true,
        _ => character.is_control(),
    };
    assert_has(text, "é😀z");
    assert!(!text.contains(is_harmful), "{text:?}");
}

/// Writes `quiet.json`, and a file called NAME in which everything is called so.
fn lab_with_names() -> Lab {
    let job = Job::with_steps(12, |job, step| {
        job.range(NAME, |job| {
            job.python(&format!("{NAME}.py(1): {NAME}"), |job| {
                job.host(if step == 8 { 80_000 } else { 10_000 });
                job.launch(NAME, 1000);
            });
        });
    });
    let lab = Lab::new();
    lab.write(NAME, job.to_json());
    lab.write("quiet.json", Job::with_steps(12, |job, _| compute(job)).to_json());
    lab
}

#[test]
fn names_stay_text_on_a_terminal() {
    let lab = lab_with_names();
    for arguments in [&["report", NAME][..], &["diff", "quiet.json", NAME]] {
        assert_harmless(&Output::of(&mut lab.command(arguments.to_vec())).with_status(0).stdout);
    }
    let failure = Output::of(&mut lab.command(["report", NAME, "--range", "x"])).with_status(1);
    assert_harmless(&failure.stderr);
}

#[test]
fn json_escapes_them_and_parses_to_the_same_name() {
    let lab = lab_with_names();
    for (arguments, table) in
        [(&["report", NAME][..], "kernels"), (&["diff", "quiet.json", NAME], "changes")]
    {
        let output = Output::of(lab.command(arguments.to_vec()).arg("--json")).with_status(0);
        assert_harmless(&output.stdout);
        assert!(output.json()[table].column("name").contains(&json!(NAME)));
    }
}

#[test]
fn the_page_the_folded_stacks_and_their_warnings_have_none() {
    let lab = lab_with_names();
    let whole = lab.read(NAME);
    lab.write(NAME, &whole[..whole.len() - 20]);
    for flag in ["--html", "--folded", "--folded-idle"] {
        let output = Output::of(&mut lab.command(["report", NAME, flag, "/dev/stdout"]));
        let output = output.with_status(0);
        assert_has(&output.stdout, "cut short");
        assert_harmless(&(output.stdout + &output.stderr));
    }
}

#[test]
fn the_names_in_samples_stay_text_in_every_output() {
    let name = format!("<script>;{NAME}");
    let job = |duration| {
        Job::with_steps(12, |job, _| {
            let stack = format!("{name}.py(1): {name} > /site-packages/{name}.py(2): {name}");
            job.sampled(duration, [Sample::running(&stack).asleep_in(&name)]);
            job.launch("gemm", 1000);
        })
    };
    let lab = Lab::new();
    lab.write("fast", job(3000).to_trace());
    lab.write("slow", job(9000).to_trace());
    for command in ["report slow --html page --folded-idle folded", "diff fast slow"] {
        assert_harmless(&lab.succeed(command).stdout);
        assert_harmless(&lab.succeed(&format!("{command} --json")).stdout);
    }
    let [page, folded] = ["page", "folded"].map(|file| lab.read_text(file));
    assert_harmless(&page);
    assert_lacks(&page, "<script>");
    assert_harmless(&folded);
    assert_eq!(folded.lines().next().unwrap().split(';').count(), 2);
}

#[test]
fn no_text_from_a_file_or_its_name_reaches_the_terminal_raw_or_whole() {
    let hostile = format!("\x1b[2J\nforged{}", "x".repeat(230));
    let (lab, folder) = (Lab::new(), format!("logs/{hostile}"));
    let good = kineto::plain_file(kineto::launch("k", 1, 0));
    let bad_base_time = json!({"baseTimeNanoseconds": hostile.repeat(100)});
    let mut inputs = vec![folder.clone(), format!("{folder}/missing")];
    for (name, content) in [
        ("cut", &good[..good.len() - 1]),
        ("sidecar", "{}"),
        ("report.nsys-rep", "NVIDIA Tegra Profiler Report"),
        ("../../base", &kineto::file(kineto::launch("k", 1, 0), bad_base_time)),
    ] {
        let path = format!("{folder}/{name}");
        lab.write(&path, content);
        inputs.push(path);
    }
    let trace = format!("{folder}.out");
    for input in &inputs {
        for command in [&["convert", "-o", &trace][..], &["report"]] {
            let output = Output::of(lab.command(command.to_vec()).arg(input));
            let said = format!("\n{}{}", output.stdout, output.stderr);
            assert!(said.len() > 1);
            for forbidden in ["\x1b", &"x".repeat(200), "\nforged", "\ngpufetto: forged"] {
                assert_lacks(&said, forbidden);
            }
        }
    }
}
