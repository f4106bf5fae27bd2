//! Single events of Kineto's JSON, for tests of the file itself. Times are in microseconds.

use serde_json::{Value, json};

/// Adds the keys of the object `more` to `object`, or replaces them.
pub fn with(mut object: Value, more: Value) -> Value {
    let Value::Object(more) = more else { panic!("{more} is not an object") };
    object.as_object_mut().unwrap().extend(more);
    object
}

pub fn call(name: &str, correlation: u64, ts: u64, pid: u32) -> Value {
    json!({
        "ph": "X", "cat": "cuda_runtime", "name": name, "pid": pid, "tid": pid, "ts": ts, "dur": 5,
        "args": {"correlation": correlation},
    })
}

pub fn kernel(name: &str, correlation: u64, ts: u64, gpu: u32) -> Value {
    json!({
        "ph": "X", "cat": "kernel", "name": name, "pid": gpu, "tid": 7, "ts": ts, "dur": 20,
        "args": {"device": gpu, "stream": 7, "correlation": correlation},
    })
}

/// Returns a call in process 100, and its kernel on GPU 0.
pub fn launch(name: &str, correlation: u64, ts: u64) -> [Value; 2] {
    [call("cudaLaunchKernel", correlation, ts, 100), kernel(name, correlation, ts + 10, 0)]
}

pub fn file(events: impl IntoIterator<Item = Value>, metadata: Value) -> String {
    let header = with(json!({"baseTimeNanoseconds": 1_700_000_000_000_000_000_u64}), metadata);
    with(header, json!({"traceEvents": Value::from_iter(events)})).to_string()
}

pub fn plain_file(events: impl IntoIterator<Item = Value>) -> String {
    file(events, json!({}))
}

/// Returns the file of a rank that launches one kernel, named `k` and its number, at `ts`.
pub fn rank_file(rank: u32, ts: u64, metadata: Value) -> String {
    let events = [
        call("cudaLaunchKernel", 1, ts, 100 + rank),
        kernel(&format!("k{rank}"), 1, ts + 10, rank),
    ];
    file(events, with(json!({"distributedInfo": {"rank": rank}}), metadata))
}

/// Returns the events in `file`.
pub fn events(file: &str) -> Vec<Value> {
    serde_json::from_value(serde_json::from_str::<Value>(file).unwrap()["traceEvents"].take())
        .unwrap()
}
