//! Compiles `protos/` and sets the version string. For the command line, it also prepares the two
//! shared libraries that the executable embeds.

use std::error::Error;
use std::fmt::Write as _;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use heck::{ToShoutySnakeCase, ToSnakeCase};
use protox::prost_reflect::DescriptorPool;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    println!("cargo::rustc-check-cfg=cfg(prebuilt_library)");
    set_version()?;
    compile_protos(&out)?;
    if env::var_os("CARGO_FEATURE_CLI").is_some() {
        let xplane = protox::compile(["xplane.proto"], ["protos"])?;
        prost_build::Config::new().bytes(["."]).compile_fds(xplane)?;
        if copy_prebuilt("GPUFETTO_PREBUILT_LIBRARY", &out.join("libgpufetto.so"))? {
            println!("cargo::rustc-cfg=prebuilt_library");
        } else {
            compile_embedding_macro(&out.join("macro"))?;
        }
        compile_interposer(&out.join("libgpufetto_level_zero.so"))?;
    }
    Ok(())
}

/// Sets `GPUFETTO_VERSION` to the package's version, followed by the commit if there is one.
fn set_version() -> Result {
    let mut version = env::var("CARGO_PKG_VERSION")?;
    if let Some(commit) = git(&["describe", "--always", "--dirty", "--abbrev=10", "--exclude=*"]) {
        version += &format!(" ({commit})");
        // An edit makes the tree dirty, and every commit or checkout is written to HEAD's log.
        println!("cargo::rerun-if-changed=src");
        for name in ["HEAD", "logs/HEAD"] {
            // Cargo would run this script on every build for a path that does not exist.
            if let Some(path) = git(&["rev-parse", "--git-path", name])
                && Path::new(&path).exists()
            {
                println!("cargo::rerun-if-changed={path}");
            }
        }
    }
    println!("cargo::rustc-env=GPUFETTO_VERSION={version}");
    Ok(())
}

/// Runs Git on this package's own repository, and never on one that contains a vendored copy.
fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").arg("--git-dir=.git").args(arguments).output().ok()?;
    if !output.status.success() {
        return None;
    }
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn compile_protos(out: &Path) -> Result {
    println!("cargo::rerun-if-changed=protos");
    let files = protox::compile(["trace.proto", "ipc.proto", "collector.proto"], ["protos"])?;
    let pool = DescriptorPool::from_file_descriptor_set(files.clone())?;
    // With the type `Bytes`, the arguments of an IPC call can share a buffer that is reused.
    prost_build::Config::new().bytes(["InvokeMethod.args_proto"]).compile_fds(files)?;

    // The most frequent packets are encoded by hand, and need the schema's field numbers.
    let mut fields = String::new();
    for message in pool.all_messages() {
        // A nested message takes its parent's name too if a top-level message has its own.
        let top_level = format!("{}.{}", message.package_name(), message.name());
        let name = match message.parent_message() {
            Some(parent) if pool.get_message_by_name(&top_level).is_some() => {
                format!("{}{}", parent.name(), message.name())
            }
            _ => message.name().to_owned(),
        };
        writeln!(fields, "pub mod {} {{", name.to_snake_case())?;
        for field in message.fields() {
            let name = field.name().to_shouty_snake_case();
            writeln!(fields, "    pub const {name}: u32 = {};", field.number())?;
        }
        writeln!(fields, "}}")?;
    }
    Ok(fs::write(out.join("fields.rs"), fields)?)
}

/// Copies the file that `variable` names to `copy`. Returns false if the variable is not set.
fn copy_prebuilt(variable: &str, copy: &Path) -> Result<bool> {
    println!("cargo::rerun-if-env-changed={variable}");
    let Some(path) = env::var_os(variable).map(PathBuf::from) else { return Ok(false) };
    println!("cargo::rerun-if-changed={}", path.display());
    // `fs::copy` would keep the mode of a read-only file, and the next build could not replace it.
    let contents =
        fs::read(&path).map_err(|error| format!("{variable} names {}: {error}", path.display()))?;
    fs::write(copy, contents)?;
    Ok(true)
}

/// Compiles the macro that embeds `libgpufetto.so`. If the macro were a package of its own, it
/// would have to be in a registry before this one could be packaged.
fn compile_embedding_macro(folder: &Path) -> Result {
    const SOURCE: &str = "tools/embed_library.rs";
    println!("cargo::rerun-if-changed={SOURCE}");
    println!("cargo::rustc-link-search=crate={}", folder.display());
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args([SOURCE, "--crate-type=proc-macro", "--edition=2024", "--out-dir"]).arg(folder);
    // A macro runs on the host, so the target's linker can link it only if the target is the host.
    if let Ok(linker) = env::var("RUSTC_LINKER")
        && env::var("HOST")? == env::var("TARGET")?
    {
        rustc.arg(format!("-Clinker={linker}"));
    }
    compile(rustc, SOURCE)
}

/// Compiles the library that is preloaded for Intel GPUs. A package can have only one library, so
/// Cargo cannot build it. On a target that Intel's libraries do not support, the file is empty.
fn compile_interposer(output: &Path) -> Result {
    const SOURCE: &str = "src/tracer/inject/interposer/lib.rs";
    if env::var("CARGO_CFG_TARGET_ARCH")? != "x86_64" || env::var("CARGO_CFG_TARGET_ENV")? != "gnu"
    {
        return Ok(fs::write(output, [])?);
    }
    println!("cargo::rerun-if-changed=src/tracer/inject/interposer");
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args([SOURCE, "--crate-type=cdylib", "--edition=2024", "-o"]).arg(output);
    rustc.args(["--crate-name=gpufetto_level_zero", "--target", &env::var("TARGET")?]);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    // The user's flags may be needed to link for the target. Ours come later, and so override them.
    // The flags of a fuzzer or a sanitizer would need its runtime, which this library does not have.
    if env::var_os("CARGO_CFG_FUZZING").or(env::var_os("CARGO_CFG_SANITIZE")).is_none() {
        rustc.args(env::var("CARGO_ENCODED_RUSTFLAGS")?.split_terminator('\x1f'));
    }
    rustc.args(["-Copt-level=2", "-Cdebug-assertions=off", "-Coverflow-checks=off"]);
    rustc.args(["-Cpanic=abort", "-Cstrip=debuginfo"]);
    // An undefined symbol must fail this build, and not every program that gets the preload.
    rustc.arg("-Clink-arg=-Wl,-z,defs");
    compile(rustc, SOURCE)
}

fn compile(mut rustc: Command, source: &str) -> Result {
    if !rustc.status()?.success() {
        return Err(format!("{source} did not compile").into());
    }
    Ok(())
}
