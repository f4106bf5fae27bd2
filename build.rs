//! Compiles `protos/`, and the macro with which the command line embeds the shared library.
//! It also names the build.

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
    name_the_build()?;
    compile_protos(&out)?;
    if env::var_os("CARGO_FEATURE_CLI").is_some() {
        let xplane = protox::compile(["xplane.proto"], ["protos"])?;
        prost_build::Config::new().bytes(["."]).compile_fds(xplane)?;
        compile_embedding_macro(&out.join("macro"))?;
    }
    Ok(())
}

/// Sets `GPUFETTO_VERSION` to the package's version, followed by the commit if there is one.
fn name_the_build() -> Result {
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

/// Asks this package's own repository, and never one that a vendored copy lies in.
fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").arg("--git-dir=.git").args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn compile_protos(out: &Path) -> Result {
    println!("cargo::rerun-if-changed=protos");
    let files = protox::compile(["trace.proto", "ipc.proto", "collector.proto"], ["protos"])?;
    let pool = DescriptorPool::from_file_descriptor_set(files.clone())?;
    // As `Bytes`, a call's arguments can borrow a buffer that is used again.
    prost_build::Config::new().bytes(["InvokeMethod.args_proto"]).compile_fds(files)?;

    // Hot packets are written field by field, with the numbers of the schema.
    let mut fields = String::new();
    for message in pool.all_messages() {
        writeln!(fields, "pub mod {} {{", message.name().to_snake_case())?;
        for field in message.fields() {
            let name = field.name().to_shouty_snake_case();
            writeln!(fields, "    pub const {name}: u32 = {};", field.number())?;
        }
        writeln!(fields, "}}")?;
    }
    Ok(fs::write(out.join("fields.rs"), fields)?)
}

/// As a package of its own, it would have to be in a registry before this one could be packaged.
fn compile_embedding_macro(folder: &Path) -> Result {
    const SOURCE: &str = "tools/embed_library.rs";
    println!("cargo::rerun-if-changed={SOURCE}");
    println!("cargo::rustc-link-search=crate={}", folder.display());
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args([SOURCE, "--crate-type=proc-macro", "--edition=2024", "--out-dir"]).arg(folder);
    // A macro runs on the host, which the target's linker suits only if the two are the same.
    if let Ok(linker) = env::var("RUSTC_LINKER")
        && env::var("HOST")? == env::var("TARGET")?
    {
        rustc.arg(format!("-Clinker={linker}"));
    }
    if !rustc.status()?.success() {
        return Err(format!("{SOURCE} did not compile").into());
    }
    Ok(())
}
