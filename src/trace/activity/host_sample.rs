//! What a thread of the host was doing while it launched nothing.

use super::{Arg, Interval, Name, Stack, ThreadId, ThreadState, Value};

/// One look at a thread, or several in a row that found the same.
#[derive(Clone, Debug)]
pub struct HostSample {
    pub thread: ThreadId,
    /// The time that the sample stands for.
    pub time: Interval,
    pub stack: Option<Stack>,
    pub status: SampleStatus,
}

/// All that a sample says about a thread, beside its stack.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SampleStatus {
    /// This is `None` if the source cannot tell.
    pub state: Option<ThreadState>,
    /// The system call in which the thread is blocked.
    pub system_call: Option<Name>,
    /// The thread that holds Python's global interpreter lock, which may be the sampled one.
    pub gil_holder: Option<ThreadId>,
    pub waits_for_gil: bool,
    /// Whether Python's garbage collector runs on this thread, or on the one that it waits for.
    pub is_collecting: bool,
    /// Whether the thread waits for a CPU because its cgroup has used up its quota.
    pub is_throttled: bool,
}

/// Something that holds a thread up, whatever its own code is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Obstacle {
    GarbageCollection,
    Gil,
    NoCpu,
}

impl Obstacle {
    pub const ALL: [Self; 3] = [Self::GarbageCollection, Self::Gil, Self::NoCpu];

    /// Returns the name of a slice or of a flame graph's frame in which the thread was held up.
    pub fn title(self) -> &'static str {
        match self {
            Self::GarbageCollection => "garbage collection",
            Self::Gil => "waiting for the GIL",
            Self::NoCpu => "waiting for a CPU",
        }
    }
}

/// These are the names of a sample's args, and the values of its `state`. Stored traces rely on
/// them.
const STATE: &str = "state";
const SYSTEM_CALL: &str = "system_call";
const GIL_HOLDER: &str = "gil_holder";
const WAITS_FOR_GIL: &str = "waits_for_gil";
const COLLECTING: &str = "collecting";
const THROTTLED: &str = "throttled";
const STATES: [(ThreadState, &str); 4] = [
    (ThreadState::Running, "running"),
    (ThreadState::Runnable, "runnable"),
    (ThreadState::Sleeping, "sleeping"),
    (ThreadState::InIo, "io"),
];

impl HostSample {
    /// Returns the name of the sample's slice, which is the most telling thing that it shows.
    pub fn title(&self) -> &str {
        let function = self.stack.as_ref().map(|stack| &*stack.frame.function);
        let obstacle = self.status.obstacle().map(Obstacle::title);
        let state = self.status.state.map(state_name);
        obstacle.or(function).or(self.status.system_call.as_deref()).or(state).unwrap_or("sample")
    }
}

impl SampleStatus {
    pub fn obstacle(&self) -> Option<Obstacle> {
        if self.state == Some(ThreadState::Runnable) {
            Some(Obstacle::NoCpu)
        } else if self.is_collecting {
            Some(Obstacle::GarbageCollection)
        } else if self.waits_for_gil {
            Some(Obstacle::Gil)
        } else {
            None
        }
    }

    /// Returns the args of a sample's slice. What is unknown or false is left out.
    pub fn to_args(&self) -> Vec<Arg> {
        let flag = |is_set: bool| if is_set { Some(Value::Bool(true)) } else { None };
        let values = [
            (STATE, self.state.map(|state| state_name(state).into())),
            (SYSTEM_CALL, self.system_call.clone().map(Value::from)),
            (GIL_HOLDER, self.gil_holder.map(|thread| thread.0.into())),
            (WAITS_FOR_GIL, flag(self.waits_for_gil)),
            (COLLECTING, flag(self.is_collecting)),
            (THROTTLED, flag(self.is_throttled)),
        ];
        values.into_iter().filter_map(|(name, value)| Some(Arg::new(name, value?))).collect()
    }

    /// Reads what [`Self::to_args`] wrote, and skips the args that a later release has added.
    pub fn from_args(args: &[Arg]) -> Self {
        let mut status = Self::default();
        for Arg { name, value } in args {
            match (&**name, value) {
                (STATE, Value::Text(text)) => status.state = state_named(text),
                (SYSTEM_CALL, Value::Text(call)) => status.system_call = Some(call.clone()),
                (GIL_HOLDER, &Value::Uint(tid)) => status.gil_holder = Some(ThreadId(tid as u32)),
                (WAITS_FOR_GIL, &Value::Bool(flag)) => status.waits_for_gil = flag,
                (COLLECTING, &Value::Bool(flag)) => status.is_collecting = flag,
                (THROTTLED, &Value::Bool(flag)) => status.is_throttled = flag,
                _ => {}
            }
        }
        status
    }
}

/// Returns the value of a sample's arg `state`.
pub fn state_name(state: ThreadState) -> &'static str {
    STATES.into_iter().find(|&(known, _)| known == state).map_or("", |(_, name)| name)
}

/// Returns the state that [`state_name`] gives this name.
pub fn state_named(name: &str) -> Option<ThreadState> {
    STATES.into_iter().find(|&(_, known)| known == name).map(|(state, _)| state)
}
