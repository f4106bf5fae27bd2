//! What a kernel does together with other ranks, and the args that say so.

use super::{Arg, Args, Name, Value, Work, WorkKind};

/// This arg names the operation. Every kernel that is known to be a [`Collective`] has it.
const OPERATION: &str = "collective";
/// `convert`, which sees all ranks, sets these two args: the rank that came last, and how long this
/// rank waited for it.
pub const LAST_RANK: &str = "last_rank";
pub const WAIT: &str = "wait_ns";
/// Each part of a collective has the size and the bandwidth of the whole in these two args.
const COLLECTIVE_BYTES: &str = "collective_bytes";
pub const COLLECTIVE_RATE: &str = "collective_gb_per_s";

/// Returns the name by which args and reports call the communicator with this id.
pub fn communicator_name(id: u64) -> Name {
    format!("{id:#x}").into()
}

/// The kind of communication that a kernel does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Operation {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    /// This is an all-to-all with a different size for each peer.
    AllToAllV,
    Barrier,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    Send,
    Receive,
    SendReceive,
    /// Different operations were grouped into one kernel.
    Mixed,
    #[default]
    Other,
}

impl Operation {
    /// Stored traces rely on these names. A name that contains another comes before that one, so
    /// that a search finds the longer first.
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
        Self::NAMES.iter().find(|(known, _)| *known == self).map_or("other", |(_, name)| name)
    }

    /// Returns the operation that a function or a kernel is named after, in any spelling.
    pub fn in_name(name: &str) -> Self {
        if let Some(&(exact, _)) = Self::NAMES.iter().find(|(_, known)| *known == name) {
            return exact;
        }
        let name = name.replace("(anonymous namespace)", "").to_ascii_lowercase().replace('_', "");
        let name = name.split(['<', '(']).next().unwrap_or_default();
        // This is what vLLM and SGLang call their own all-reduce.
        let name = name.replace("crossdevicereduce", "allreduce");
        let found = Self::NAMES.iter().find(|(_, known)| name.contains(&known.replace('_', "")));
        found.map_or(Self::Other, |&(operation, _)| operation)
    }

    /// Returns the operation of a range in which the host itself waits for all ranks, such as
    /// `gloo:all_reduce` or `MPI_Barrier`.
    #[inline]
    pub fn on_host(range: &str) -> Option<Self> {
        let name = range.strip_prefix("gloo:").or_else(|| range.strip_prefix("MPI_"))?;
        // `MPI_Iallreduce` and `MPI_Allreduce_init` return at once, and only neighbours take part
        // in `MPI_Neighbor_alltoall`.
        if name.starts_with('I') || name.ends_with("_init") || name.starts_with("Neighbor") {
            return None;
        }
        let operation = Self::in_name(name);
        if operation.holds_all() { Some(operation) } else { None }
    }

    pub fn is_point_to_point(self) -> bool {
        matches!(self, Self::Send | Self::Receive | Self::SendReceive)
    }

    /// Returns whether no rank can finish the operation before all ranks have begun it.
    pub fn holds_all(self) -> bool {
        use Operation::*;
        matches!(self, AllReduce | AllGather | ReduceScatter | AllToAll | AllToAllV | Barrier)
    }

    /// Returns whether the operation's buffer has one share for each rank.
    pub fn has_shares(self) -> bool {
        use Operation::*;
        matches!(self, AllGather | ReduceScatter | AllToAll | Gather | Scatter)
    }
}

/// One rank's part in an operation among ranks. A trace stores it as the args of the kernels or
/// the copies that carry it out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Collective {
    pub operation: Operation,
    /// The size of the whole buffer, counted as nccl-tests counts it.
    pub bytes: Option<u64>,
    /// The size of one share. It stands in for `bytes` where the number of shares is not known.
    pub bytes_per_rank: Option<u64>,
    pub communicator: Option<Name>,
    pub group_size: Option<u32>,
    /// This field, `peer` and `root` are ranks within the communicator.
    pub group_rank: Option<u32>,
    pub peer: Option<u32>,
    pub root: Option<u32>,
    /// The operation's number, which is the same on all ranks that take part.
    pub sequence: Option<u64>,
    /// How often this node of a graph ran before. A node keeps the sequence number of its capture,
    /// so this tells its replays apart.
    pub replay: Option<u64>,
    /// How many calls the kernel serves, if it serves more than one.
    pub grouped_calls: Option<u32>,
    /// These two are set if the collective runs as several kernels, or as copies. They say which of
    /// those this is, counting from 1, and how many there are. The other fields describe the whole.
    pub part: Option<u32>,
    pub parts: Option<u32>,
    pub data_type: Option<Name>,
    pub reduction: Option<Name>,
    pub algorithm: Option<Name>,
    pub protocol: Option<Name>,
}

/// Generates the code that writes and reads the fields that are stored as args of the same name.
macro_rules! plain_args {
    (numbers: $($number:ident),*; texts: $($text:ident),*) => {
        impl Collective {
            fn plain_args(&self) -> impl Iterator<Item = Arg> {
                let args = [
                    $(self.$number.map(|value| Arg::new(stringify!($number), value)),)*
                    $(self.$text.clone().map(|value| Arg::new(stringify!($text), value)),)*
                ];
                args.into_iter().flatten()
            }

            fn read_plain_arg(&mut self, arg: &Arg) {
                match (&*arg.name, &arg.value) {
                    $((stringify!($number), &Value::Uint(value)) => self.$number = value.try_into().ok(),)*
                    $((stringify!($text), Value::Text(value)) => self.$text = Some(value.clone()),)*
                    _ => {}
                }
            }
        }
    };
}
plain_args! {
    numbers: bytes, bytes_per_rank, group_size, group_rank, peer, root, sequence, replay,
        grouped_calls, part, parts;
    texts: communicator, data_type, reduction, algorithm, protocol
}

impl Collective {
    /// Returns what can be told about a kernel from its name alone.
    pub fn named(kernel: &str) -> Self {
        Self { operation: Operation::in_name(kernel), ..Self::default() }
    }

    /// Returns whether the operations and the sizes allow two ranks' parts to be one collective.
    pub fn can_pair_with(&self, other: &Self) -> bool {
        use Operation::*;
        let have_one_size = self.bytes.zip(other.bytes).is_none_or(|(own, other)| own == other);
        match (self.operation, other.operation) {
            (Send, Receive) | (Receive, Send) => have_one_size,
            (own, other) if own != other => false,
            (AllReduce | Broadcast | Reduce | Send | Receive, _) => have_one_size,
            // The ranks' shares may differ.
            _ => true,
        }
    }

    /// Adds the collective to `args`, in place of any operation that they named before.
    pub fn add_to(&self, args: &mut Args) {
        let others =
            std::mem::take(&mut args.own).into_iter().filter(|arg| *arg.name != *OPERATION);
        let operation = Arg::new(OPERATION, self.operation.name());
        args.own = others.chain([operation]).chain(self.plain_args()).collect();
    }

    /// Returns whether `args` describe a collective.
    #[inline]
    pub fn is_among(args: &Args) -> bool {
        args.own.iter().any(|arg| *arg.name == *OPERATION)
    }

    /// Returns the collective that `args` describe, if they describe one.
    #[inline]
    pub fn among(args: &Args) -> Option<Self> {
        let Value::Text(name) = &args.own.iter().find(|arg| *arg.name == *OPERATION)?.value else {
            return None;
        };
        let mut collective = Self::named(name);
        args.own.iter().for_each(|arg| collective.read_plain_arg(arg));
        Some(collective)
    }

    /// Adds the collective to `work`. If the work is the whole of it, the size goes in the work's
    /// `bytes`. All else goes in its args.
    pub fn describe(&self, work: &mut Work) {
        Self { bytes: None, ..self.clone() }.add_to(&mut work.args);
        if self.is_all_in(work) {
            work.bytes = self.bytes;
        } else if let Some(bytes) = self.bytes {
            work.args.push(Arg::new(COLLECTIVE_BYTES, bytes));
        }
    }

    /// Returns the collective that [`Self::describe`] added to `work`, if it added one.
    #[inline]
    pub fn of(work: &Work) -> Option<Self> {
        let collective = Self::among(&work.args)?;
        if collective.is_all_in(work) {
            return Some(Self { bytes: work.bytes, ..collective });
        }
        match work.args.get(COLLECTIVE_BYTES) {
            Some(&Value::Uint(bytes)) => Some(Self { bytes: Some(bytes), ..collective }),
            _ => Some(collective),
        }
    }

    fn is_all_in(&self, work: &Work) -> bool {
        self.parts.is_none() && work.kind == WorkKind::Kernel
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
