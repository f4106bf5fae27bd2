//! Demangles the names of C++ and Rust functions.

use crate::trace::activity::{Name, demangle_function, name_from_bytes};

/// Returns a function's name as its source has it, without its parameters.
pub fn readable_name(symbol: &[u8]) -> Name {
    let symbol = name_from_bytes(symbol);
    // A compiler adds a suffix such as `.cold` or `.constprop.0` to a copy of a function.
    let original = symbol.split('.').next().unwrap_or_default();
    match rustc_demangle::try_demangle(&symbol) {
        Ok(rust) => name_from_bytes(format!("{rust:#}").as_bytes()),
        Err(_) => demangle_function(original).unwrap_or_else(|| original.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_symbol_is_named_as_in_its_source() {
        for (symbol, name) in [
            ("main", "main"),
            ("relax.part.0", "relax"),
            ("_Z12check_errorsPKc", "check_errors"),
            ("_Z12check_errorsPKc.cold", "check_errors"),
            ("_ZN4grid5relaxIfEEvPT_", "grid::relax<float>"),
            ("_ZN6solver4step17h0123456789abcdefE", "solver::step"),
            ("_ZN6solver4step17h0123456789abcdefE.llvm.123", "solver::step"),
            ("_RNvCs1234_6solver4step", "solver::step"),
        ] {
            assert_eq!(&*readable_name(symbol.as_bytes()), name);
        }
    }
}
