//! Made-up snapshots of jobs, and the verdicts that they get.

use super::diagnosis::Diagnosis;
use super::verdict::Verdict;
use super::watched_process::WatchedProcess;
use crate::trace::activity::snapshot::*;
use crate::trace::activity::{
    Callsite, Frame, Interval, Operation, Process, SECOND, ThreadId, ThreadState,
};

const PYTHON: &str = "/usr/lib/python3.12";

/// Returns a thread that has slept in `call` for the whole watch. Each frame is written as
/// `FILE:LINE:FUNCTION`, from the outermost, and `~` stands for Python's own library.
fn sleeping(call: &str, frames: &[&str]) -> ThreadSnapshot {
    let stack = frames.iter().fold(None, |caller, frame| {
        let [file, line, function] = Vec::from_iter(frame.split(':'))[..] else {
            panic!("{frame}")
        };
        let (file, line) = (file.replace('~', PYTHON).into(), line.parse().unwrap());
        Some(Callsite::new(caller, Frame { file, line, function: function.into() }))
    });
    ThreadSnapshot {
        id: ThreadId(7),
        name: "python".into(),
        is_main: false,
        stack,
        state: Some(ThreadState::Sleeping),
        system_call: Some(call.into()),
        file: None,
        holds_gil: false,
        waits_for_gil: false,
        is_in_gpu_driver: false,
        motion: Motion::Still,
    }
}

fn running(motion: Motion, frames: &[&str]) -> ThreadSnapshot {
    let state = Some(ThreadState::Running);
    ThreadSnapshot { state, system_call: None, motion, ..sleeping("", frames) }
}

fn on_gpu() -> ThreadSnapshot {
    ThreadSnapshot { is_in_gpu_driver: true, ..running(Motion::Still, &["train.py:29:<module>"]) }
}

pub fn uploading() -> ThreadSnapshot {
    sleeping("futex", &["train.py:31:<module>", "train.py:19:upload", "~/threading.py:9:wait"])
}

fn serving() -> ThreadSnapshot {
    let frames = ["app.py:5:serve", "~/socketserver.py:1:serve_forever", "~/selectors.py:1:select"];
    ThreadSnapshot { motion: Motion::Busy, ..sleeping("poll", &frames) }
}

/// Returns a process that was watched for a second. Its first thread is the main one.
pub fn process<const N: usize>(rank: u32, mut threads: [ThreadSnapshot; N]) -> WatchedProcess {
    threads[0].is_main = true;
    let (pid, time) = (100 + rank, Interval::new(100 * SECOND, 101 * SECOND));
    WatchedProcess {
        identity: Process { pid, rank: Some(rank), ..Process::default() },
        snapshot: Snapshot { time, pid, threads: threads.into(), ..Snapshot::default() },
        launch_lines: Vec::new(),
    }
}

impl WatchedProcess {
    /// Has the process enter `count` calls on a communicator, the last of them 30 s ago.
    fn entering(mut self, (id, size): (u64, u32), count: u64, operation: Operation) -> Self {
        let rank = self.identity.rank.map(|rank| rank % size);
        let kind = match operation.is_point_to_point() {
            true => SequenceKind::Messages { direction: operation, peer: rank.map(|it| 1 - it) },
            false => SequenceKind::Collectives,
        };
        let call = EnteredCall { operation, bytes: 4096, root: None, age: 30 * SECOND };
        let latest = vec![call; count.min(4) as usize];
        let sequences = vec![CallSequence { kind, entered: count, latest }];
        let member = CommunicatorSnapshot { id, size: Some(size), rank, sequences };
        self.snapshot.communicators.push(member);
        self
    }

    fn reducing(self, communicator: (u64, u32), count: u64) -> Self {
        self.entering(communicator, count, Operation::AllReduce)
    }

    fn last_call(&mut self) -> &mut EnteredCall {
        self.snapshot.communicators[0].sequences[0].latest.last_mut().unwrap()
    }
}

fn said(processes: impl IntoIterator<Item = WatchedProcess>) -> String {
    let diagnosis = Diagnosis::of(processes.into_iter().collect()).unwrap();
    format!("{:?}: {}", diagnosis.verdict, diagnosis.statements.join("\n"))
}

fn verdict<const N: usize>(threads: [ThreadSnapshot; N]) -> Verdict {
    Diagnosis::of(vec![process(0, threads)]).unwrap().verdict
}

#[test]
fn the_rank_that_has_not_entered_a_collective_is_named_with_its_line() {
    let waiting = (0..7).map(|rank| process(rank, [on_gpu()]).reducing((1, 8), 4814));
    let late = process(7, [uploading()]).reducing((1, 8), 4812);
    insta::assert_snapshot!(said(waiting.chain([late])), @r"
    MissingRank: Ranks 0 to 6 wait in all-reduce 4,812. Rank 7 has not entered it, and is in `upload` (train.py:19). The wait has lasted at least 30.0 s.
    ");
}

#[test]
fn a_rank_that_is_still_running_makes_the_job_slow_and_not_stuck() {
    let late = process(1, [running(Motion::Moving, &["train.py:50:evaluate"])]);
    let ranks = [process(0, [on_gpu()]).reducing((1, 2), 6), late.reducing((1, 2), 5)];
    insta::assert_snapshot!(said(ranks), @r"
    Slow: Rank 0 waits in all-reduce 5. Rank 1 has not entered it, and is running, just now in `evaluate` (train.py:50). The wait has lasted at least 30.0 s.
    ");
}

#[test]
fn ranks_that_wait_for_waiting_ranks_lead_to_the_one_that_waits_for_none() {
    // Rank 5 holds up its group of four, and each of those holds up its peer in the other group.
    let ranks = (0..8).map(|rank| {
        let thread = if rank == 5 { uploading() } else { on_gpu() };
        let in_group =
            process(rank, [thread]).reducing((u64::from(rank / 4), 4), 10 - u64::from(rank == 5));
        let mut across = in_group.reducing((10 + u64::from(rank % 4), 2), 3 - u64::from(rank / 4));
        across.snapshot.communicators[1].rank = Some(rank / 4);
        across
    });
    insta::assert_snapshot!(said(ranks), @r"
    MissingRank: Ranks 4, 6 and 7 wait in all-reduce 9. Rank 5 has not entered it, and is in `upload` (train.py:19). The wait has lasted at least 30.0 s. Ranks 0 to 3 wait in other collectives.
    ");
}

#[test]
fn collectives_in_different_orders_are_a_deadlock() {
    let rank = |rank, first, second| {
        process(rank, [on_gpu()]).reducing((0xA, 2), first).reducing((0xB, 2), second)
    };
    insta::assert_snapshot!(said([rank(0, 4, 3), rank(1, 3, 4)]), @r"
    Deadlock: The ranks wait for each other. Rank 0 waits in all-reduce 3 of communicator 0xa, which rank 1 has not entered. Rank 1 waits in all-reduce 3 of communicator 0xb, which rank 0 has not entered.
    ");
}

#[test]
fn a_collective_that_differs_is_named_with_each_form_of_it() {
    let mut ranks = [0, 1, 2].map(|rank| process(rank, [on_gpu()]).reducing((0xA, 3), 13));
    ranks[1].last_call().bytes = 4100;
    insta::assert_snapshot!(said(ranks), @r"
    Mismatch: The ranks differ in collective 12 of communicator 0xa: ranks 0 and 2 entered an all-reduce of 4,096 bytes, but rank 1 entered an all-reduce of 4,100 bytes. Rank 1 waits for the GPU in `<module>` (train.py:29).
    ");
}

#[test]
fn a_receive_waits_for_its_send() {
    let receiver = process(0, [on_gpu()]).entering((1, 2), 9, Operation::Receive);
    let sender = process(1, [uploading()]).entering((1, 2), 8, Operation::Send);
    insta::assert_snapshot!(said([receiver, sender]), @r"
    MissingRank: Rank 0 waits in receive 8. Rank 1 has not entered it, and is in `upload` (train.py:19). The wait has lasted at least 30.0 s.
    ");
}

#[test]
fn ranks_that_gave_no_stacks_are_named_and_nobody_is_blamed() {
    let ranks = (0..2).map(|rank| process(rank, [on_gpu()]).reducing((0xA, 8), 13));
    insta::assert_snapshot!(said(ranks), @r"
    WaitsForGpu: Ranks 0 and 1 have waited for the GPU in `<module>` (train.py:29) throughout a watch of 1.0 s.
    Communicator 0xa has 8 ranks, and there are no stacks of its ranks 2 to 7, which may have died or be on another host.
    ");
}

#[test]
fn a_rank_that_was_asked_before_the_others_entered_is_not_absent() {
    let mut early = process(1, [on_gpu()]).reducing((1, 2), 5);
    early.snapshot.time = Interval::new(50 * SECOND, 51 * SECOND);
    let verdict = said([process(0, [on_gpu()]).reducing((1, 2), 6), early]);
    assert!(verdict.starts_with("WaitsForGpu: Ranks 0 and 1"), "{verdict}");
}

#[test]
fn ranks_that_go_on_entering_collectives_are_running_whatever_their_counts() {
    let mut ranks =
        [0, 1].map(|rank| process(rank, [on_gpu()]).reducing((1, 2), 5 + u64::from(rank)));
    ranks.iter_mut().for_each(|rank| rank.last_call().age = SECOND / 2);
    assert_eq!(said(ranks), "Running: Ranks 0 and 1 are running.");
}

#[test]
fn the_workers_of_an_idle_server_are_idle_too() {
    let worker = process(1, [on_gpu()]).entering((1, 2), 6, Operation::Broadcast);
    let driver = process(0, [serving()]).entering((1, 2), 5, Operation::Broadcast);
    insta::assert_snapshot!(said([driver, worker]), @r"
    Idle: Rank 1 waits in broadcast 5. Rank 0 has not entered it, and waits for input in `serve` (app.py:5). The wait has lasted at least 30.0 s.
    ");
}

#[test]
fn a_server_is_not_called_hung_whichever_thread_serves() {
    let queue = sleeping("futex", &["app.py:3:work", "~/queue.py:1:get", "~/threading.py:9:wait"]);
    let joining = || sleeping("futex", &["app.py:9:<module>", "~/threading.py:1:join"]);
    assert_eq!(verdict([serving()]), Verdict::Idle);
    assert_eq!(verdict([queue.clone()]), Verdict::Idle);
    assert_eq!(verdict([sleeping("epoll_wait", &[])]), Verdict::Idle);
    assert_eq!(verdict([joining(), queue]), Verdict::Idle);
    assert_eq!(verdict([uploading(), serving()]), Verdict::Unclear);
    assert_eq!(verdict([sleeping("poll", &[])]), Verdict::Unclear);
}

#[test]
fn what_only_looks_like_a_server_is_stuck() {
    let torch = "~/site-packages/torch/utils/data/dataloader.py:1:_get_data";
    let loader = sleeping("futex", &["train.py:3:<module>", torch, "~/queue.py:1:get"]);
    let logger =
        sleeping("futex", &["~/site-packages/tensorboard/writer.py:1:run", "~/queue.py:1:get"]);
    assert_eq!(verdict([loader]), Verdict::Blocked);
    assert_eq!(verdict([uploading(), logger]), Verdict::Blocked);
    assert_eq!(verdict([serving(), on_gpu()]), Verdict::WaitsForGpu);
}

#[test]
fn a_main_thread_that_waits_for_another_is_judged_by_that_one() {
    let graph = "~/site-packages/torch/autograd/graph.py:1:_engine_run_backward";
    let backward = || sleeping("futex", &["train.py:27:<module>", graph]);
    let stuck = ThreadSnapshot { stack: None, ..on_gpu() };
    insta::assert_snapshot!(said([process(0, [backward(), stuck])]), @r"
    WaitsForGpu: Rank 0 has waited for the GPU in `<module>` (train.py:27) throughout a watch of 1.0 s.
    ");
    assert_eq!(verdict([backward(), running(Motion::Busy, &[])]), Verdict::Slow);
    let joining = sleeping("futex", &["app.py:9:<module>", "~/threading.py:1:join"]);
    assert_eq!(verdict([joining, running(Motion::Moving, &["app.py:4:train"])]), Verdict::Running);
}

#[test]
fn a_launcher_that_waits_for_its_ranks_is_not_judged() {
    let mut launcher = process(9, [uploading()]);
    launcher.snapshot.is_launcher = true;
    let rank = process(0, [running(Motion::Moving, &["train.py:4:train"])]);
    assert_eq!(said([launcher, rank]), "Running: Rank 0 is running.");
}

#[test]
fn the_holder_of_the_gil_is_named() {
    let main = ThreadSnapshot { waits_for_gil: true, ..sleeping("futex", &["train.py:5:step"]) };
    let holder = ThreadSnapshot { holds_gil: true, ..running(Motion::Busy, &["log.py:8:match"]) };
    insta::assert_snapshot!(said([process(0, [main, holder])]), @r"
    Blocked: Rank 0 has been blocked in `step` (train.py:5) throughout a watch of 1.0 s, waiting for the GIL. Thread 7 holds the GIL in `match` (log.py:8).
    ");
}
