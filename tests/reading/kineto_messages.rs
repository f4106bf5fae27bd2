//! Sends and receives, with just the args that PyTorch's profiler gives their kernels.
//!
//! These follow `ChromeTraceLogger` in Kineto's libkineto/src/output_json.cpp, which copies `Dst
//! Rank` and `Src Rank` to a kernel and never `Rank`. `saveNcclMeta` in PyTorch's
//! torch/csrc/profiler/util.cpp makes both from `groupRanks`, so they are ranks in the whole job.

use serde_json::json;

use crate::support::kineto::{call, file, kernel, with};
use crate::support::*;

/// Returns the file of one of four ranks, which form the pipelines 0 to 2 and 1 to 3. Each receiver
/// waits for 1 ms for each of five messages, which then take 0.1 ms.
fn stage_file(rank: u32) -> String {
    let (is_sender, peer) = (rank < 2, rank ^ 2);
    let (name, peer_arg, early) =
        if is_sender { ("send", "Dst Rank", 0) } else { ("recv", "Src Rank", 1000) };
    let events = (1..=5).flat_map(|id| {
        let start = 5000 * id - early;
        let mut work =
            with(kernel("ncclDevKernel_SendRecv", id, start, rank), json!({"dur": 100 + early}));
        let args = json!({
            "Collective name": name, "In msg nelems": 1024, "Out msg nelems": 1024,
            "Group size": 2, "dtype": "Float", "Process Group Name": (1 + rank % 2).to_string(),
            "Process Group Ranks": format!("[{}, {}]", rank % 2, rank % 2 + 2), peer_arg: peer,
        });
        work["args"] = with(work["args"].take(), args);
        [call("cudaLaunchKernel", id, start - 10, 100 + rank), work]
    });
    file(events, json!({"distributedInfo": {"backend": "nccl", "rank": rank, "world_size": 4}}))
}

#[test]
fn messages_pair_by_the_ranks_of_their_files_before_and_after_converting() {
    let lab = Lab::new();
    for rank in 0..4 {
        lab.write(&format!("job/rank{rank}.json"), stage_file(rank));
    }
    lab.convert("job");
    for input in ["job", "out.pftrace"] {
        let totals = lab.report(input)["collectives"].columns("operation paired wait_ns");
        let (receives, sends) = (json!(["recv", 5, 5 * MS]), json!(["send", 5, 0]));
        assert_eq!(totals, json!([receives, receives, sends, sends]), "{input}");
    }
}
