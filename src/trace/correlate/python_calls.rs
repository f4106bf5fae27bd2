//! Builds stacks for converted files, in which PyTorch's profiler gives each Python call a slice.

use super::forward_stacks::ForwardStacks;
use super::recent::Recent;
use crate::trace::activity::{
    AutogradNode, Callsites, Frame, Name, NameCache, Nanos, Place, Slice, Stack, ThreadId, Value,
    category, operator,
};

/// The Python calls that are open on each thread.
#[derive(Default)]
pub struct PythonCalls {
    /// The end and the stack of each open call, from the outermost to the innermost.
    open: Recent<ThreadId, Vec<(Nanos, Stack)>, 4096>,
    frames: NameCache<Option<Frame>>,
    names: NameCache,
    callsites: Callsites,
}

impl PythonCalls {
    pub fn follow(&mut self, slice: &Slice, forward_stacks: &mut ForwardStacks) {
        let (&Place::Thread(thread), Some(category)) = (&slice.place, &slice.category) else {
            return;
        };
        if **category == *category::PYTHON_CALL {
            self.on_call(thread, slice);
        } else if category::is_operator(category) && !self.open.is_empty() {
            self.on_operator(thread, slice, forward_stacks);
        }
    }

    #[inline]
    pub fn stack_at(&mut self, thread: ThreadId, time: Nanos) -> Option<&Stack> {
        let open = self.open.get_mut(&thread)?;
        while open.pop_if(|(end, _)| *end <= time).is_some() {}
        open.last().map(|(_, stack)| stack)
    }

    fn on_call(&mut self, thread: ThreadId, slice: &Slice) {
        let name = &slice.name;
        let Some(frame) = self.frames.get_or_make(name.as_bytes(), |_| parse_python_call(name))
        else {
            return;
        };
        let caller = self.stack_at(thread, slice.time.start).cloned();
        let stack = self.callsites.inside(caller.as_ref(), &frame);
        self.open.get_or_default(thread).push((slice.time.end, stack));
    }

    /// Links forward operators to backward ones. Every operator carries the sequence number of the
    /// next autograd node to be made, so the last operator with a number is the one that made that
    /// node.
    fn on_operator(&mut self, thread: ThreadId, slice: &Slice, forward_stacks: &mut ForwardStacks) {
        let number = |name| match slice.args.get(name) {
            Some(&Value::Uint(number)) => Some(number),
            _ => None,
        };
        // A file does not say which of its threads autograd knows by which number.
        let node = number("Sequence number").map(|sequence| AutogradNode { thread: 0, sequence });
        let name: Option<Name> = slice
            .name
            .strip_prefix(operator::EVALUATION)
            .map(|name| self.names.get(name.as_bytes()));
        match (name, node, self.stack_at(thread, slice.time.start)) {
            (Some(name), node, _) => {
                forward_stacks.on_backward(thread, slice.time.end, &name, node)
            }
            (None, Some(node), Some(stack)) if number("Fwd thread id").unwrap_or(0) == 0 => {
                forward_stacks.on_forward(thread, slice.time.start, node, stack);
            }
            _ => {}
        }
    }
}

/// Parses a name such as "model.py(12): forward", whose line is that of the `def`. XLA writes
/// "$model.py:12 forward". Built-in functions have no frame.
pub fn parse_python_call(name: &str) -> Option<Frame> {
    let (name, after_line, before_line) =
        name.strip_prefix('$').map_or((name, "): ", '('), |name| (name, " ", ':'));
    let (place, function) = name.rsplit_once(after_line)?;
    let (file, line) = place.rsplit_once(before_line)?;
    Some(Frame { file: file.into(), function: function.into(), line: line.parse().ok()? })
}
