//! Each input is read once, unless a flag needs a second pass.

use std::process::Command;

use crate::support::*;

/// Returns how many bytes the command reads from all files together, by the kernel's count.
fn bytes_read(lab: &Lab, arguments: &str) -> u64 {
    // A shell inherits the counts of each child that it has waited for.
    let script = format!(r#""$0" {arguments} >/dev/null && cat /proc/$$/io"#);
    let mut shell = Command::new("sh");
    shell.args(["-c", &script, env!("CARGO_BIN_EXE_gpufetto")]).current_dir(lab.path(""));
    let counts = Output::of(&mut shell).with_status(0).stdout;
    counts.lines().find_map(|line| line.strip_prefix("rchar: ")).unwrap().parse().unwrap()
}

#[test]
fn report_and_convert_read_each_byte_once() {
    let (lab, cluster) = (Lab::new(), Cluster::new(10).steps(150, |job, _| compute(job)));
    cluster.save(&lab);
    lab.succeed("convert job -o ranks.pftrace");
    for name in lab.list("data/format-1") {
        lab.write(&format!("recordings/{name}"), data(&format!("format-1/{name}")));
    }
    let size_of = |folder: &str| {
        lab.list(folder).iter().map(|name| lab.read(&format!("{folder}/{name}")).len()).sum()
    };
    let first_rank = format!("job/{}", lab.list("job")[0]);
    // The loader and the shell read a little too.
    let overhead = bytes_read(&lab, "report data/faults/annotation-range.json");
    for (arguments, size) in [
        ("report job".to_owned(), size_of("job")),
        ("report recordings".to_owned(), size_of("recordings")),
        (format!("convert {first_rank} -o one.pftrace"), lab.read(&first_rank).len()),
        ("convert ranks.pftrace -o two.pftrace".to_owned(), lab.read("ranks.pftrace").len()),
    ] {
        let share = (bytes_read(&lab, &arguments) - overhead) as f64 / size as f64;
        assert!((0.9..1.1).contains(&share), "{arguments} reads {share} times its input");
    }
}
