//! Tells from a thread's stack and system call what kind of thing it waits for.

use crate::trace::activity::snapshot::{STANDARD_INPUT, ThreadSnapshot};
use crate::trace::activity::{CodeOwner, Frame, ThreadState};

/// What a thread that is not running waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    Gpu,
    Gil,
    /// It waits for something to be handed to it, as an idle server does.
    Input,
    /// It waits for another thread to finish.
    OtherThread,
    /// It sleeps, or waits for an event. A server's main thread may do so while others serve.
    Event,
    /// It waits for something that may be a server's socket, and may as well be a GPU.
    Unknown,
    Other,
}

/// Each entry is the end of a file's path and a function in it. An empty name stands for any.
type Functions = [(&'static str, &'static str)];

const FOR_GPU: &Functions = &[
    ("/torch/cuda/__init__.py", "synchronize"),
    ("/torch/cuda/streams.py", "synchronize"),
    ("/torch/accelerator/__init__.py", "synchronize"),
    ("/torch/xpu/__init__.py", "synchronize"),
    ("/jax/_src/api.py", "try_to_block"),
    ("/jax/_src/api.py", "block_until_ready"),
];
const FOR_INPUT: &Functions = &[
    ("/grpc/_server.py", "wait_for_termination"),
    ("/multiprocessing/connection.py", ""),
    ("/multiprocessing/queues.py", "get"),
    ("/queue.py", "get"),
    ("/selectors.py", "select"),
    ("/socket.py", "accept"),
    ("/zmq/sugar/poll.py", ""),
    ("/zmq/sugar/socket.py", ""),
];
const RAY_LOOP: &Functions = &[("/ray/_private/worker.py", "main_loop")];
const FOR_OTHER_THREAD: &Functions = &[
    ("/concurrent/futures/_base.py", ""),
    ("/threading.py", "_shutdown"),
    ("/threading.py", "join"),
    ("/torch/autograd/__init__.py", "backward"),
    ("/torch/autograd/graph.py", "_engine_run_backward"),
];
/// These wait as a server does, but for something that they have asked for themselves. The last is
/// a helper thread that any job may have.
const NEVER_SERVING: [&str; 5] = [
    "/subprocess.py",
    "/torch/distributed/",
    "/torch/utils/data/",
    "/multiprocessing/popen_fork.py",
    "/multiprocessing/resource_sharer.py",
];

impl Wait {
    pub fn of(thread: &ThreadSnapshot) -> Self {
        if thread.waits_for_gil {
            return Self::Gil;
        }
        // Only the frames that the program's own innermost frame has called say what it waits for.
        let frames = thread.stack.iter().flat_map(|stack| stack.frames());
        let called =
            Vec::from_iter(frames.take_while(|it| CodeOwner::of(&it.file) != CodeOwner::User));
        let is_in = |functions: &Functions| called.iter().any(|frame| is_among(frame, functions));
        let may_serve = !called.iter().any(|frame| is_never_serving(frame));
        let is_sleeping = thread.state == Some(ThreadState::Sleeping);
        match thread.system_call.as_deref().unwrap_or_default() {
            _ if thread.is_in_gpu_driver || is_in(FOR_GPU) => Self::Gpu,
            _ if !is_sleeping || !may_serve => Self::Other,
            // A sandbox may not say which system call it is.
            "" if thread.stack.is_none() => Self::Unknown,
            "futex" | "" if is_in(FOR_OTHER_THREAD) => Self::OtherThread,
            "accept" | "accept4" | "epoll_wait" | "epoll_pwait" => Self::Input,
            "read" if thread.file.as_deref() == Some(STANDARD_INPUT) => Self::Input,
            _ if is_in(FOR_INPUT) => Self::Input,
            // Ray runs its tasks inside this function too, so it counts only as the innermost.
            _ if called.first().is_some_and(|frame| is_among(frame, RAY_LOOP)) => Self::Input,
            "poll" | "ppoll" | "select" | "pselect6" if called.is_empty() => Self::Unknown,
            "" | "futex" | "nanosleep" | "clock_nanosleep" | "pause" | "rt_sigtimedwait" => {
                Self::Event
            }
            _ => Self::Other,
        }
    }
}

fn is_among(frame: &Frame, functions: &Functions) -> bool {
    let name = frame.function.rsplit('.').next().unwrap_or_default();
    let matches = |&(file, function): &(&str, &str)| {
        frame.file.ends_with(file) && (function.is_empty() || function == name)
    };
    functions.iter().any(matches)
}

fn is_never_serving(frame: &Frame) -> bool {
    NEVER_SERVING.iter().any(|path| frame.file.contains(path))
}
