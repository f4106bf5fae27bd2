//! Shortens a kernel's name to the part that says what the kernel does.

/// These words in a template's arguments say how a kernel was built, and not what it does.
const BOILERPLATE: [&str; 25] = [
    "void",
    "bool",
    "char",
    "short",
    "int",
    "long",
    "signed",
    "unsigned",
    "float",
    "double",
    "true",
    "false",
    "const",
    "lambda",
    "operator",
    "array",
    "anonymous",
    "namespace",
    "BFloat16",
    "Half",
    "ReduceOp",
    "func_wrapper_t",
    "TensorListMetadata",
    "TensorIteratorBase",
    "TensorIterator",
];
const BOILERPLATE_PREFIXES: [&str; 5] =
    ["gpu_kernel_impl", "BinaryFunctor", "AUnaryFunctor", "BUnaryFunctor", "__"];

/// Returns a C++ function's own name, with the first template argument that says what it does.
/// Any other name is returned as it is.
pub fn short_name(name: &str) -> String {
    if let Some(function) = function_in_symbol(name) {
        return function.to_owned();
    }
    let name = name.replace("(anonymous namespace)::", "");
    let Some(end) = name.find(['<', '(']).filter(|&end| end > 0 && !name[..end].ends_with(' '))
    else {
        return name;
    };
    let (qualified, arguments) = name.split_at(end);
    let function = qualified.rsplit([' ', ':']).next().unwrap_or(qualified);
    let mut depth = 0;
    let template_end = arguments.find(|character| {
        depth += i32::from(character == '<') - i32::from(character == '>');
        depth == 0
    });
    let template = &arguments[..template_end.unwrap_or(arguments.len())];
    let is_meaningful = |word: &&str| {
        word.len() > 2
            && word.starts_with(|character: char| !character.is_ascii_digit())
            && !word.ends_with("::")
            && !BOILERPLATE.contains(word)
            && !BOILERPLATE_PREFIXES.iter().any(|prefix| word.starts_with(prefix))
    };
    match template.split_inclusive("::").flat_map(split_words).find(is_meaningful) {
        Some(word) => format!("{function}<{word}>"),
        None => function.to_owned(),
    }
}

/// Splits C++ into identifiers and numbers. A namespace keeps the `::` after it.
pub fn split_words(text: &str) -> impl Iterator<Item = &str> {
    let is_separator = |character: char| !character.is_alphanumeric() && !"_:".contains(character);
    text.split(is_separator).filter(|word| !word.is_empty())
}

/// Returns the function's own name from a symbol that is still mangled. Symbols stay so if they have
/// a type that demanglers do not know, as AMD's often do. Their names come first, each after its
/// length.
fn function_in_symbol(symbol: &str) -> Option<&str> {
    let mut rest = symbol.strip_prefix("_Z")?;
    let is_nested = rest.starts_with('N');
    rest = &rest[usize::from(is_nested)..];
    let mut function = None;
    loop {
        // An L marks a function that is local to its file.
        rest = rest.strip_prefix('L').unwrap_or(rest);
        let (length, after) = rest.split_at(rest.find(|digit: char| !digit.is_ascii_digit())?);
        let Ok(length) = length.parse() else { return function };
        let (name, after) = after.split_at_checked(length).filter(|_| length > 0)?;
        if !is_nested {
            return Some(name);
        }
        (function, rest) = (Some(name), after);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mangled_symbol_gives_its_function_or_stays_whole() {
        for (symbol, function) in [
            ("_ZN5aiter24add_rmsnorm_quant_kernelIDF16bLi256EEEvPT0_", "add_rmsnorm_quant_kernel"),
            ("_Z23ncclDevKernel_Generic_124ncclDevKernelArgsStorage.kd", "ncclDevKernel_Generic_1"),
            ("_ZN2atL4fillEv", "fill"),
        ] {
            assert_eq!(short_name(symbol), function);
        }
        for odd in ["_Z", "_ZN", "_Z99short", "_ZN3é", "_Z0v", "_ZZ4mainENKUlvE_clEv"] {
            assert_eq!(short_name(odd), odd);
        }
    }
}
