//! A library that tests/test_python_threads.py loads into Python, to drive `PythonThreads` alone.
//!
//! Its thread reads requests and writes answers, each as one line of JSON.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::{FromRawFd, RawFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gpufetto::test_support::python::{Interpreter, PythonThreads, Stack, Torn};
use gpufetto::test_support::records::ThreadId;
use serde_json::{Value, json};

/// The process does not exit while this is held, so that sampling can run into the shutdown. Only
/// the last request takes it, because a forked child would inherit it locked.
static SAMPLING_TO_THE_END: Mutex<()> = Mutex::new(());

/// Sampling goes on until the stacks have changed this often, however little CPU the program gets.
const MIN_CHANGES: u64 = 50;

/// Starts the thread.
///
/// # Safety
/// Both descriptors are open, and the caller gives them up.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn observe(requests: RawFd, answers: RawFd) {
    extern "C" fn wait_for_request() {
        drop(SAMPLING_TO_THE_END.lock());
    }
    // SAFETY: the descriptors are ours, and the library is never unloaded.
    let (requests, mut answers) = unsafe {
        libc::atexit(wait_for_request);
        (File::from_raw_fd(requests), File::from_raw_fd(answers))
    };
    let python = &*Box::leak(Box::new(Interpreter::find(true).unwrap().unwrap()));
    std::thread::spawn(move || {
        // The test has to see a panic, which would otherwise end only this thread.
        std::panic::set_hook(Box::new(|panic| {
            eprintln!("{panic}");
            std::process::abort();
        }));
        let mut threads = None;
        for request in BufReader::new(requests).lines() {
            let request: Value = serde_json::from_str(&request.unwrap()).unwrap();
            let last_file = request["then_until_shutdown"].as_str();
            let _exit_waits = last_file.map(|_| SAMPLING_TO_THE_END.lock());
            let threads = threads.get_or_insert_with(|| PythonThreads::of(python).unwrap());
            let answer = match threads {
                Err(why) => json!({ "error": why }),
                Ok(threads) if request["thread"].is_u64() => look(threads, &request),
                Ok(threads) => sample(threads, python, request["samples"].as_u64()),
            };
            answers.write_all(format!("{answer}\n").as_bytes()).unwrap();
            if let (Some(path), Ok(threads)) = (last_file, threads) {
                fs::write(path, sample(threads, python, None).to_string()).unwrap();
            }
        }
    });
}

/// Describes the interpreter and one thread.
fn look(threads: &mut PythonThreads, request: &Value) -> Value {
    let status = std::iter::repeat_with(|| threads.look()).flatten().next().unwrap();
    let thread = ThreadId(request["thread"].as_u64().unwrap().try_into().unwrap());
    let mut stack = threads.stack_of(thread);
    // The thread that has asked runs on for a moment before it waits for the answer.
    while stack.is_err() {
        std::thread::sleep(Duration::from_millis(1));
        stack = threads.stack_of(thread);
    }
    json!({
        "gil_holder": status.gil_holder.map(|holder| holder.0),
        "is_collecting": status.is_collecting,
        "is_gil_futex": request["futex"].as_u64().map(|at| status.is_gil_futex(at as usize)),
        "stack": stack.unwrap().as_ref().map(frames),
    })
}

/// Samples all threads in a tight loop, until it has tried `limit` stacks or Python shuts down.
fn sample(threads: &mut PythonThreads, python: &Interpreter, limit: Option<u64>) -> Value {
    let (mut counts, mut tried, mut torn, mut spent) = (HashMap::new(), 0, 0, Vec::new());
    let (mut previous, mut repeats, mut changes) = (Vec::new(), 0, 0);
    while limit.is_none_or(|limit| tried < limit || changes < MIN_CHANGES)
        && python.main_state().is_some()
    {
        let began = Instant::now();
        if threads.look().is_none() {
            continue;
        }
        let ids = Vec::from_iter(threads.ids());
        let stacks = Vec::from_iter(ids.into_iter().map(|id| (id, threads.stack_of(id))));
        spent.push(began.elapsed());
        let mut seen = Vec::new();
        for (thread, stack) in stacks {
            match stack {
                Ok(None) => continue,
                Ok(Some(stack)) => {
                    let key = (thread.0 == std::process::id(), Arc::as_ptr(&stack));
                    counts.entry(key).or_insert((stack, 0)).1 += 1;
                    seen.push(key);
                }
                Err(Torn) => torn += 1,
            }
            tried += 1;
        }
        // On a busy machine the program often waits for a CPU, and more samples of it test nothing.
        if seen == previous {
            repeats += 1;
        } else {
            (previous, repeats) = (seen, 0);
            changes += 1;
        }
        if repeats % 16 == 15 {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
    spent.sort_unstable();
    let stacks = counts.iter().map(|((is_main, _), (stack, n))| json!([is_main, frames(stack), n]));
    json!({
        "stacks": Vec::from_iter(stacks),
        "torn": torn,
        "changes": changes,
        "median_ns": spent.get(spent.len() / 2).map(Duration::as_nanos),
    })
}

/// Returns the file, function and line of each frame, outermost first.
fn frames(stack: &Stack) -> Value {
    let frames = stack.frames().map(|frame| json!([&*frame.file, &*frame.function, frame.line]));
    Vec::from_iter(frames).into_iter().rev().collect()
}
