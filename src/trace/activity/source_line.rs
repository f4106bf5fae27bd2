//! The words with which a piece of work names the line that launched it.

use super::{Callsite, CodeOwner, Frame};

/// This is the name of the arg that has those words.
pub const ARG: &str = "source_line";

/// Returns the words for a stack of Python's. A native stack gets none, since its lines are known
/// only once the recording has ended.
pub fn of_stack(stack: &Callsite) -> Option<String> {
    let user = stack.user_frame();
    if user.line == 0 || stack.address.is_some() {
        return None;
    }
    let mut called = stack.frames().take_while(|&frame| !std::ptr::eq(frame, user));
    let library = called.find(|frame| CodeOwner::of(&frame.file) == CodeOwner::Library);
    // Only autograd's nodes, and an unknown outer part of the stack, have no file.
    let is_backward =
        stack.callsites().any(|site| site.frame.file.is_empty() && site.caller.is_some());
    let in_words = |Frame { file, function, line }: &Frame| {
        format!("{}:{line} ({function})", with_one_folder(file))
    };
    Some(join(in_words(user), library.map(in_words), is_backward))
}

/// Adds to the user's line the line of a library that it called, such as `transformers`. A kernel
/// of the backward pass has the lines of its forward pass, and says so.
pub fn join(user: String, library: Option<String>, is_backward: bool) -> String {
    let library = library.map(|line| format!(", in {line}")).unwrap_or_default();
    format!("{user}{library}{}", if is_backward { ", backward pass" } else { "" })
}

/// Returns the end of a path, as in "models/llama.py".
pub fn with_one_folder(path: &str) -> &str {
    &path[path.rmatch_indices('/').nth(1).map_or(0, |(slash, _)| slash + 1)..]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(frames: &[(&str, u32)]) -> Option<String> {
        let stack = frames.iter().fold(None, |caller, &(file, line)| {
            Some(Callsite::new(caller, Frame { file: file.into(), function: "f".into(), line }))
        });
        of_stack(&stack.unwrap())
    }

    #[test]
    fn the_users_line_comes_first_and_a_framework_is_left_out() {
        let (user, torch) = (("/home/me/train.py", 7), ("torch/nn/linear.py", 9));
        let [trainer, model] = [("transformers/trainer.py", 1), ("transformers/llama/model.py", 2)];
        assert_eq!(words(&[trainer, user, torch]).unwrap(), "me/train.py:7 (f)");
        assert_eq!(
            words(&[user, trainer, model, torch, ("", 0)]).unwrap(),
            "me/train.py:7 (f), in llama/model.py:2 (f), backward pass"
        );
        assert_eq!(words(&[("", 0), user]).unwrap(), "me/train.py:7 (f)");
        assert_eq!(words(&[("/usr/lib/libcuda.so", 0)]), None);
    }
}
