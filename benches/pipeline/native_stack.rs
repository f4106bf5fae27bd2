//! What a native stack adds to a launch, once the thread has had that stack.

use std::hint::black_box;

use divan::Bencher;
use gpufetto::test_support::sessions::{Loader, OwnFrames, native_stack};

/// Calls `body` under `depth` more frames. Each is of another function, up to 16 of them.
#[inline(never)]
fn under<const FUNCTION: usize>(depth: usize, body: &mut dyn FnMut()) {
    macro_rules! functions {
        ($($number:literal)*) => { [$(under::<$number> as fn(usize, &mut dyn FnMut())),*] };
    }
    let functions = functions!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    match depth.checked_sub(1) {
        Some(depth) => functions[depth % functions.len()](depth, body),
        None => body(),
    }
    black_box(FUNCTION);
}

/// A launch from a small CUDA program has about 20 frames, including ours and the vendor's.
#[divan::bench(args = [20, 40, 80], sample_size = 1000)]
fn recognized(bencher: Bencher, frames: usize) {
    measure(bencher, frames, || 0);
}

/// A stack that has no shortcut is walked. Another boundary for our own frames rules one out.
#[divan::bench(args = [20, 40, 80], sample_size = 1000)]
fn walked(bencher: Bencher, frames: usize) {
    let mut boundaries = 1..;
    measure(bencher, frames, || boundaries.next().unwrap());
}

fn measure(bencher: Bencher, frames: usize, mut boundary: impl FnMut() -> usize) {
    let loader = Loader::find();
    let mut stack = || native_stack(&loader, OwnFrames::Below(boundary()));
    let depth = stack().map_or(0, |stack| stack.depth);
    // The frames of the harness count too, so there may be a few more than was asked for.
    let mut bencher = Some(bencher);
    under::<0>(frames.saturating_sub(depth), &mut || {
        if let Some(bencher) = bencher.take() {
            bencher.bench_local(&mut stack);
        }
    });
}
