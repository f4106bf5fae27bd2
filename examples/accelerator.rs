//! Traces a kind of device that gpufetto has no backend for. A thread stands in for the device.
//!
//!     cargo run --example accelerator --features tracing -- npu.pftrace

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use gpufetto::{Accelerator, Work};
use tracing_subscriber::prelude::*;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::registry().with(gpufetto::Layer::new()).init();
    let path = std::env::args().nth(1).unwrap_or_else(|| "npu.pftrace".to_owned());
    let recording = gpufetto::record(path, "")?;
    let npu = Accelerator::new("NPU 9000", "Example");

    let (queue, jobs) = mpsc::channel();
    let device = thread::spawn(move || {
        for launch in jobs {
            let start = gpufetto::now();
            thread::sleep(Duration::from_millis(2));
            npu.submit(
                Work::kernel("matmul", start..gpufetto::now()).launched_by(launch).arg("tiles", 64),
            );
        }
    });
    for batch in 0..3 {
        let _span = tracing::info_span!("inference", batch, model = "tiny").entered();
        let _range = gpufetto::range("enqueue");
        let (launch, ()) = npu.launch("npuEnqueue", || thread::sleep(Duration::from_micros(50)));
        queue.send(launch)?;
        gpufetto::counter("batches", f64::from(batch + 1));
        tracing::info!(batch, "queued");
    }
    drop(queue);
    device.join().map_err(|_| "the device failed")?;
    Ok(recording.finish()?)
}
