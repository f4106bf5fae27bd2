//! Compiles `protos/`, and builds the shared library that a release build of
//! the command line carries inside itself.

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
    compile_protos(&out)?;

    let embedded = out.join("libgpufetto.so");
    if env::var("CARGO_FEATURE_CLI").is_ok() && env::var("PROFILE")? == "release" {
        fs::copy(build_shared_library(&out)?, embedded)?;
    } else {
        // A debug build uses the library that Cargo puts beside the executable.
        fs::write(embedded, [])?;
    }
    Ok(())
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

/// `cargo install` copies executables only, and stable Cargo cannot make one
/// target depend on another's artifact, so this runs Cargo a second time.
fn build_shared_library(out: &Path) -> Result<PathBuf> {
    println!("cargo::rerun-if-changed=src");
    let target = env::var("TARGET")?;
    let target_dir = out.join("shared-library");
    let status = Command::new(env::var("CARGO")?)
        .args(["rustc", "--lib", "--crate-type=cdylib", "--release", "--no-default-features"])
        .args(["--locked", "--target", &target, "--target-dir"])
        .arg(&target_dir)
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env_remove("CARGO_FEATURE_CLI")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .stdout(std::io::stderr())
        .status()?;
    if !status.success() {
        return Err("the shared library did not build".into());
    }
    Ok(target_dir.join(target).join("release/libgpufetto.so"))
}
