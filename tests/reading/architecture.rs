//! Checks the rules of docs/architecture.md on which file may import which.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// Each top-level module, with the modules outside it that it may import.
const LAYERS: [(&str, &[&str]); 7] = [
    ("os", &["trace::activity"]),
    ("trace", &["os"]),
    ("tracer", &["os", "trace"]),
    ("text", &["trace::activity"]),
    ("read", &["text", "trace"]),
    ("analysis", &["text", "trace::activity", "trace::correlate"]),
    ("commands", &["analysis", "os", "read", "text", "trace"]),
];
const WITHOUT_CIRCLES: [&str; 3] = ["read", "analysis", "commands"];

/// The key is a module's path, as in `read::plan`. The value has the modules that it imports.
type Imports = BTreeMap<String, BTreeSet<String>>;

#[test]
fn each_folder_imports_only_what_its_place_allows() {
    let mut offences = Vec::new();
    for (module, imported) in imports() {
        let (layer, allowed) =
            LAYERS.iter().find(|(layer, _)| is_in(&module, layer)).expect(&module);
        for other in imported {
            if !is_in(&other, layer) && !allowed.iter().any(|allowed| is_in(&other, allowed)) {
                offences.push(format!("{module} imports {other}"));
            }
        }
    }
    assert!(offences.is_empty(), "{offences:#?}");
}

#[test]
fn reading_and_analysis_have_no_import_circle() {
    let mut imports = imports();
    // These show that the scan sees imports of each form, so that the check can fail.
    assert!(imports["read::plan"].contains("read::entry"));
    assert!(imports["commands::report"].contains("analysis::report::builder"));
    assert!(imports["commands::report"].contains("read::parallel"));
    imports.retain(|module, _| WITHOUT_CIRCLES.iter().any(|layer| is_in(module, layer)));
    assert_eq!(modules_in_circles(imports), Imports::new());
}

#[test]
fn a_circle_is_found() {
    let edges = [("a", "b"), ("b", "c"), ("c", "b"), ("d", "e")];
    let imports = edges.map(|(from, to)| (from.to_owned(), BTreeSet::from([to.to_owned()])));
    assert_eq!(Vec::from_iter(modules_in_circles(imports.into()).into_keys()), ["b", "c"]);
}

/// Removes each module that imports none of the rest or that none of the rest imports, until only
/// circles are left.
fn modules_in_circles(mut imports: Imports) -> Imports {
    loop {
        let before = imports.clone();
        imports.retain(|module, imported| {
            imported.retain(|other| before.contains_key(other));
            !imported.is_empty() && before.values().any(|others| others.contains(module))
        });
        if imports == before {
            return imports;
        }
    }
}

fn is_in(module: &str, folder: &str) -> bool {
    module == folder || module.starts_with(&format!("{folder}::"))
}

/// What one source file says, without its comments and its unit tests.
struct SourceFile {
    /// This maps each name that a `use` brings in to the path that it was written with.
    names: BTreeMap<String, String>,
    /// These are all the paths that the file uses itself, and does not just re-export.
    paths: Vec<String>,
}

/// Returns what each module imports. An item counts as imported from the file that defines it, even
/// if it was reached through a re-export.
fn imports() -> Imports {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut files = BTreeMap::new();
    for entry in walkdir::WalkDir::new(&src) {
        let path = entry.unwrap().into_path();
        let Some(name) = path.strip_prefix(&src).unwrap().to_str().unwrap().strip_suffix(".rs")
        else {
            continue;
        };
        let module = name.trim_end_matches("/mod").replace('/', "::");
        let is_library = LAYERS.iter().any(|(layer, _)| is_in(&module, layer));
        assert!(
            is_library || is_in(&module, "bin") || ["lib", "interface"].contains(&name),
            "{name} has no layer"
        );
        if is_library {
            files.insert(module, parse(&fs::read_to_string(&path).unwrap()));
        }
    }
    let imported_by = |(module, file): (&String, &SourceFile)| {
        let imported = file.paths.iter().filter_map(|path| resolve(&files, module, path));
        (module.clone(), imported.filter(|other| other != module).collect())
    };
    files.iter().map(imported_by).collect()
}

fn parse(source: &str) -> SourceFile {
    let source = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let lines = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    let mut file = SourceFile { names: BTreeMap::new(), paths: Vec::new() };
    for statement in Vec::from_iter(lines).join("\n").split(';') {
        let Some((before, tree)) = statement
            .rsplit_once("use ")
            .filter(|(before, _)| before.is_empty() || before.ends_with(char::is_whitespace))
        else {
            let words =
                statement.split(|letter: char| !letter.is_alphanumeric() && !"_:".contains(letter));
            file.paths.extend(words.filter(|word| word.contains("::")).map(str::to_owned));
            continue;
        };
        for path in expand(tree) {
            let (path, name) =
                path.split_once(" as ").unwrap_or((&path, path.rsplit("::").next().unwrap()));
            file.names.insert(name.to_owned(), path.to_owned());
            if !before.ends_with("pub ") {
                file.paths.push(path.to_owned());
            }
        }
    }
    file
}

/// Turns `a::{self, b::{c, d}}` into `a`, `a::b::c` and `a::b::d`.
fn expand(tree: &str) -> Vec<String> {
    let (mut paths, mut prefixes) = (Vec::new(), Vec::new());
    for piece in tree.split_inclusive(['{', '}', ',']) {
        let part = piece.trim_end_matches(['{', '}', ',']).trim();
        if piece.ends_with('{') {
            prefixes.push(part);
        } else if !part.is_empty() {
            paths.push((prefixes.concat() + part).replace("::self", ""));
        }
        if piece.ends_with('}') {
            prefixes.pop();
        }
    }
    paths
}

/// Returns the module that defines what `path` names in `module`, or `None` if it is not ours.
fn resolve(files: &BTreeMap<String, SourceFile>, module: &str, path: &str) -> Option<String> {
    let (first, rest) = path.split_once("::").unwrap_or((path, ""));
    let child = if module.is_empty() { first.to_owned() } else { format!("{module}::{first}") };
    if first == "crate" {
        resolve(files, "", rest)
    } else if first == "super" {
        resolve(files, module.rsplit_once("::").map_or("", |(parent, _)| parent), rest)
    } else if files.contains_key(&child) {
        resolve(files, &child, rest)
    } else if let Some(origin) = files.get(module)?.names.get(first)
        && origin.split("::").next() != Some(first)
    {
        resolve(files, module, &format!("{origin}::{rest}"))
    } else {
        // The path ends at an item of this module, or it names something in another crate.
        Some(module.to_owned())
    }
}
