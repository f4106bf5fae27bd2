//! The CUDA workload of `gpufetto demo`, which imitates a training loop.
//!
//! Each step uploads a batch, computes on it and updates the weights, on three streams. Every other
//! step downloads the weights. At the end a CUDA graph is replayed three times.
#![allow(unsafe_code)]

use std::sync::Arc;

use anyhow::{Context, Result};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg,
};

const VALUES: usize = 1 << 20;
const STEPS: usize = 12;
/// Each kernel's name, and the number of rounds of its loop, which sets how long it runs.
const KERNELS: [(&str, u32); 4] =
    [("embed", 2000), ("attention", 9000), ("feed_forward", 5000), ("optimizer", 3000)];

/// Returns the kernels as PTX. The driver compiles that, so the demo needs no CUDA toolkit.
fn ptx() -> String {
    let kernel = |(name, rounds): (&str, u32)| {
        format!(
            ".visible .entry {name}(.param .u64 values) {{
                .reg .pred %more; .reg .u32 %block, %size, %thread, %round; .reg .u64 %address; .reg .f32 %value;
                mov.u32 %block, %ctaid.x; mov.u32 %size, %ntid.x; mov.u32 %thread, %tid.x;
                mad.lo.u32 %thread, %block, %size, %thread;
                ld.param.u64 %address, [values];
                mad.wide.u32 %address, %thread, 4, %address;
                ld.f32 %value, [%address];
                mov.u32 %round, 0;
            again:
                fma.rn.f32 %value, %value, 0f3F000000, 0f3F800000;
                add.u32 %round, %round, 1;
                setp.lt.u32 %more, %round, {rounds};
                @%more bra again;
                st.f32 [%address], %value;
                ret;
            }}\n"
        )
    };
    format!(".version 7.0\n.target sm_50\n.address_size 64\n{}", KERNELS.map(kernel).concat())
}

fn launch(
    stream: &Arc<CudaStream>,
    kernel: &CudaFunction,
    values: &mut CudaSlice<f32>,
) -> Result<()> {
    // SAFETY: each kernel takes one pointer, and each thread touches one of the values.
    unsafe {
        stream.launch_builder(kernel).arg(values).launch(LaunchConfig::for_num_elems(VALUES as u32))
    }?;
    Ok(())
}

pub fn run() -> Result<()> {
    let context = CudaContext::new(0)?;
    // SAFETY: the code below orders the streams' uses of each buffer with events of its own.
    unsafe { context.disable_event_tracking() };
    let module = context.load_module(ptx().into())?;
    let [embed, attention, feed_forward, optimizer] =
        KERNELS.map(|(name, _)| module.load_function(name));
    let embed = embed?;
    let attention = attention?;
    let feed_forward = feed_forward?;
    let optimizer = optimizer?;
    let upload = context.new_stream()?;
    let compute = context.new_stream()?;
    let update = context.new_stream()?;
    let mut host = vec![1.0_f32; VALUES];
    let mut batches = [upload.alloc_zeros::<f32>(VALUES)?, upload.alloc_zeros(VALUES)?];
    let mut weights = update.alloc_zeros::<f32>(VALUES)?;

    for step in 0..STEPS {
        let _step = gpufetto::range("step");
        let batch = &mut batches[step % 2];
        upload.memcpy_htod(&host, batch)?;
        compute.wait(&upload.record_event(None)?)?;
        {
            let _forward = gpufetto::range("forward");
            [&embed, &attention, &feed_forward]
                .into_iter()
                .try_for_each(|kernel| launch(&compute, kernel, batch))?;
        }
        update.wait(&compute.record_event(None)?)?;
        launch(&update, &optimizer, &mut weights)?;
        if step % 2 == 1 {
            update.memcpy_dtoh(&weights, &mut host)?;
            update.synchronize()?;
        }
    }

    compute.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    [&embed, &attention, &feed_forward]
        .into_iter()
        .try_for_each(|kernel| launch(&compute, kernel, &mut weights))?;
    let graph = compute
        .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?;
    let graph = graph.context("no graph was captured")?;
    let _replay = gpufetto::range("graph replay");
    (0..3).try_for_each(|_| graph.launch())?;
    Ok(context.synchronize()?)
}
