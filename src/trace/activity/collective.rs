//! What a kernel does together with other ranks, and the args that say so.

use super::{Arg, Args, Name, Value, Work};

/// The arg that every kernel has of which a [`Collective`] is known.
const OPERATION: &str = "collective";
/// Set by `convert`, which sees all ranks.
pub const LAST_RANK: &str = "last_rank";
pub const WAIT: &str = "wait_ns";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Operation {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    /// With a size for each peer.
    AllToAllV,
    Barrier,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    Send,
    Receive,
    SendReceive,
    /// Different operations, grouped into one kernel.
    Mixed,
    #[default]
    Other,
}

impl Operation {
    /// Stored traces rely on the names. One that contains another comes before it.
    const NAMES: [(Self, &str); 14] = [
        (Self::Barrier, "barrier"),
        (Self::AllReduce, "all_reduce"),
        (Self::AllGather, "all_gather"),
        (Self::ReduceScatter, "reduce_scatter"),
        (Self::AllToAllV, "all_to_allv"),
        (Self::AllToAll, "all_to_all"),
        (Self::Broadcast, "broadcast"),
        (Self::Reduce, "reduce"),
        (Self::Gather, "gather"),
        (Self::Scatter, "scatter"),
        (Self::SendReceive, "send_recv"),
        (Self::Send, "send"),
        (Self::Receive, "recv"),
        (Self::Mixed, "mixed"),
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES.iter().find(|it| it.0 == self).map_or("other", |it| it.1)
    }

    /// The one that a function or a kernel is named after, in any spelling.
    pub fn in_name(name: &str) -> Self {
        if let Some(&(exact, _)) = Self::NAMES.iter().find(|it| it.1 == name) {
            return exact;
        }
        let name = name.replace("(anonymous namespace)", "").to_ascii_lowercase().replace('_', "");
        let name = name.split(['<', '(']).next().unwrap_or_default();
        // vLLM's and SGLang's own all-reduce.
        let name = name.replace("crossdevicereduce", "allreduce");
        let found = Self::NAMES.iter().find(|it| name.contains(&it.1.replace('_', "")));
        found.map_or(Self::Other, |it| it.0)
    }

    pub fn is_point_to_point(self) -> bool {
        matches!(self, Self::Send | Self::Receive | Self::SendReceive)
    }

    /// Whether no rank can finish it before all have begun it.
    pub fn holds_all(self) -> bool {
        use Operation::*;
        matches!(self, AllReduce | AllGather | ReduceScatter | AllToAll | AllToAllV | Barrier)
    }

    /// Whether its buffer has one share for each rank.
    pub fn has_shares(self) -> bool {
        use Operation::*;
        matches!(self, AllGather | ReduceScatter | AllToAll | Gather | Scatter)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Collective {
    pub operation: Operation,
    /// Of the whole buffer, as nccl-tests counts.
    pub bytes: Option<u64>,
    /// Stands in for `bytes` where the number of shares is not known.
    pub bytes_per_rank: Option<u64>,
    pub communicator: Option<Name>,
    pub group_size: Option<u32>,
    /// These three are ranks within the communicator.
    pub group_rank: Option<u32>,
    pub peer: Option<u32>,
    pub root: Option<u32>,
    /// The same on all ranks that take part.
    pub sequence: Option<u64>,
    /// For a graph's node, which keeps the sequence number of its capture: how often it ran before.
    pub replay: Option<u64>,
    /// Set if the kernel serves more than one call.
    pub grouped_calls: Option<u32>,
    pub data_type: Option<Name>,
    pub reduction: Option<Name>,
    pub algorithm: Option<Name>,
    pub protocol: Option<Name>,
}

/// The fields that are args of the same name.
macro_rules! plain_args {
    (numbers: $($number:ident),*; texts: $($text:ident),*) => {
        impl Collective {
            fn plain_args(&self) -> impl Iterator<Item = Arg> {
                let args = [
                    $(self.$number.map(|it| Arg::new(stringify!($number), it)),)*
                    $(self.$text.clone().map(|it| Arg::new(stringify!($text), it)),)*
                ];
                args.into_iter().flatten()
            }

            fn read_plain_arg(&mut self, arg: &Arg) {
                match (&*arg.name, &arg.value) {
                    $((stringify!($number), &Value::Uint(it)) => self.$number = it.try_into().ok(),)*
                    $((stringify!($text), Value::Text(it)) => self.$text = Some(it.clone()),)*
                    _ => {}
                }
            }
        }
    };
}
plain_args! {
    numbers: bytes, bytes_per_rank, group_size, group_rank, peer, root, sequence, replay, grouped_calls;
    texts: communicator, data_type, reduction, algorithm, protocol
}

impl Collective {
    /// For a kernel of which only the name is known.
    pub fn named(kernel: &str) -> Self {
        Self { operation: Operation::in_name(kernel), ..Self::default() }
    }

    /// Replaces any that `args` had.
    pub fn add_to(&self, args: &mut Args) {
        let others = std::mem::take(&mut args.own).into_iter().filter(|it| *it.name != *OPERATION);
        let operation = Arg::new(OPERATION, self.operation.name());
        args.own = others.chain([operation]).chain(self.plain_args()).collect();
    }

    #[inline]
    pub fn is_among(args: &Args) -> bool {
        args.own.iter().any(|it| *it.name == *OPERATION)
    }

    #[inline]
    pub fn among(args: &Args) -> Option<Self> {
        let Value::Text(name) = &args.own.iter().find(|it| *it.name == *OPERATION)?.value else {
            return None;
        };
        let mut collective = Self::named(name);
        args.own.iter().for_each(|arg| collective.read_plain_arg(arg));
        Some(collective)
    }

    /// Work has a field for its size.
    pub fn describe(&self, work: &mut Work) {
        work.bytes = self.bytes;
        Self { bytes: None, ..self.clone() }.add_to(&mut work.args);
    }

    #[inline]
    pub fn of(work: &Work) -> Option<Self> {
        Some(Self { bytes: work.bytes, ..Self::among(&work.args)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_library_spells_operations_its_own_way() {
        for (name, operation) in [
            ("_allgather_base", "all_gather"),
            ("reduce_scatter_tensor_coalesced", "reduce_scatter"),
            ("ncclAllToAllv", "all_to_allv"),
            ("ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t(ncclDevComm*)", "send_recv"),
            (
                "void (anonymous namespace)::multimem_all_reduce_kernel<float, 16>(float*)",
                "all_reduce",
            ),
            ("void vllm::cross_device_reduce_1stage<half, 2>(void*)", "all_reduce"),
            ("void deep_ep::internode::dispatch<8>(int4* recv_x)", "other"),
        ] {
            assert_eq!(Operation::in_name(name).name(), operation);
        }
    }
}
