//! Draws a Rust program's `tracing` spans over its CUDA kernels. This needs an NVIDIA GPU.
//!
//!     cargo run --example tracing_cuda --features tracing -- spans.pftrace

use cudarc::driver::{CudaContext, LaunchConfig};
use tracing::{info, info_span};
use tracing_subscriber::prelude::*;

const PTX: &str = ".version 7.0\n.target sm_70\n.address_size 64
    .visible .entry nap() { nanosleep.u32 200000; ret; }";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::registry().with(gpufetto::Layer::new()).init();
    let context = CudaContext::new(0)?;
    let stream = context.new_stream()?;
    let nap = context.load_module(PTX.into())?.load_function("nap")?;

    let path = std::env::args().nth(1).unwrap_or_else(|| "spans.pftrace".to_owned());
    let recording = gpufetto::record(path, "")?;
    for step in 0..3 {
        let _step = info_span!("step", step).entered();
        for layer in ["encoder", "decoder"] {
            let _layer = info_span!("layer", layer).entered();
            // SAFETY: the kernel takes no arguments and touches no memory.
            #[allow(unsafe_code)]
            unsafe { stream.launch_builder(&nap).launch(LaunchConfig::for_num_elems(1)) }?;
        }
        stream.synchronize()?;
        info!(loss = 1.0 / f64::from(step + 1), "step done");
    }
    Ok(recording.finish()?)
}
