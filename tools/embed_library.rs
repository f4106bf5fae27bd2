//! A macro that puts the shared library inside the executable. `build.rs` compiles it.
//!
//! `cargo install` copies only executables, and stable Cargo gives no target the path of another's
//! output. But it links the shared library beside the `.rlib` before it compiles the executable,
//! and the compiler, in which a macro runs, is told where that `.rlib` is.
//!
//! Cargo does not document that layout. A build that sets `GPUFETTO_PREBUILT_LIBRARY` does not use
//! this macro, and so does not depend on it.

extern crate proc_macro;

use std::path::{Path, PathBuf};
use std::{env, fs};

use proc_macro::TokenStream;

/// Expands to the bytes of the shared library, and leaves a copy in `OUT_DIR` for the wheel.
#[proc_macro]
pub fn bytes(_: TokenStream) -> TokenStream {
    let code = match shared_library() {
        Some(library) => {
            let copy = Path::new(env!("OUT_DIR")).join("libgpufetto.so");
            if let Err(error) = fs::copy(&library, &copy) {
                panic!("cannot copy {} to {}: {error}", library.display(), copy.display());
            }
            format!("include_bytes!({library:?})")
        }
        None => "&[]".to_owned(),
    };
    code.parse().expect("both are expressions")
}

/// Returns the path of the shared library. There is none under `cargo check`, which links nothing
/// and passes only an `.rmeta`.
fn shared_library() -> Option<PathBuf> {
    let given: Vec<PathBuf> =
        env::args().filter_map(|word| Some(word.strip_prefix("gpufetto=")?.into())).collect();
    assert!(!given.is_empty(), "the compiler was not given `--extern gpufetto=PATH`");
    let rlib = given.iter().find(|path| path.extension() == Some("rlib".as_ref()))?;
    Some(rlib.with_extension("so"))
}
