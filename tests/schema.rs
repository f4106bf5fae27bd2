//! Checks our subset of Perfetto's schema against upstream's, as `perfetto_protos` has it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use protox::prost_reflect::{DescriptorPool, FieldDescriptor};

const NEWER_FIELDS: &str = "tests/data/newer_fields.txt";
const PACKAGE: &str = "perfetto.protos.";

/// The crate has no Rust types for the producer protocol, so its sources are read instead.
/// Cargo downloads them the first time.
fn upstream_folder() -> PathBuf {
    let arguments = ["metadata", "--locked", "--format-version=1"];
    let output = Command::new(env!("CARGO")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let mut packages = metadata["packages"].as_array().unwrap().iter();
    let package = packages.find(|package| package["name"] == "perfetto_protos").unwrap();
    Path::new(package["manifest_path"].as_str().unwrap()).parent().unwrap().to_owned()
}

/// Returns a line for each field and each enum value, with all that decides how it is encoded.
fn declarations(folder: &Path, files: &[&str]) -> BTreeSet<String> {
    let files = protox::compile(files, [folder]).unwrap();
    let pool = DescriptorPool::from_file_descriptor_set(files).unwrap();
    let mut lines = Vec::new();
    for message in pool.all_messages() {
        lines.extend(message.fields().map(|field| declaration(&field)));
    }
    for enumeration in pool.all_enums() {
        let name = enumeration.full_name();
        lines.extend(enumeration.values().map(|v| format!("{name}.{} = {}", v.name(), v.number())));
    }
    lines.iter().map(|line| line.replace(PACKAGE, "")).collect()
}

fn declaration(field: &FieldDescriptor) -> String {
    let form = match (field.is_packed(), field.is_list()) {
        (true, _) => "packed",
        (false, true) => "repeated",
        (false, false) => "optional",
    };
    format!("{} = {} {form} {:?}", field.full_name(), field.number(), field.kind())
}

/// Returns whether a line declares a field that we add to one of Perfetto's messages.
/// tests/test_schema.py checks that upstream does not use its number.
fn is_own_field(declaration: &str) -> bool {
    declaration.contains(".gpufetto_")
        && (2044..=2047).any(|number| declaration.contains(&format!(" = {number} ")))
}

#[test]
fn every_field_is_upstreams_or_is_listed_as_newer_or_is_our_own() {
    let mut ours = declarations(Path::new("protos"), &["trace.proto", "ipc.proto"]);
    ours.retain(|line| !line.starts_with("Gpufetto") && !is_own_field(line));
    let upstream_files = [
        "protos/perfetto/trace/trace.proto",
        "protos/perfetto/ipc/wire_protocol.proto",
        "protos/perfetto/ipc/producer_port.proto",
    ];
    let theirs = declarations(&upstream_folder(), &upstream_files);
    let newer = BTreeSet::from_iter(ours.difference(&theirs).map(String::as_str));

    let list = std::fs::read_to_string(NEWER_FIELDS).unwrap();
    let listed = BTreeSet::from_iter(list.lines().filter(|line| !line.starts_with('#')));
    let missing = Vec::from_iter(newer.difference(&listed).copied()).join("\n");
    assert!(missing.is_empty(), "not in Perfetto v51; if newer, add to {NEWER_FIELDS}:\n{missing}");
    let stale = Vec::from_iter(listed.difference(&newer).copied()).join("\n");
    assert!(stale.is_empty(), "remove from {NEWER_FIELDS}:\n{stale}");
}
