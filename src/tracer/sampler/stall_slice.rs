//! Names a whole stall. Its samples are too short to show their names in the UI, unless the user
//! zooms far in, so they are written as the children of one slice that says what most of them show.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use crate::trace::activity::{
    Args, CodeOwner, HostSample, Name, Nanos, Obstacle, Place, Slice, category,
};

/// Python gives this name to a file's top level, which says nothing about what the file does.
const TOP_LEVEL: &str = "<module>";

/// Returns the slice that lies around `samples`, which are those of one thread in order of time.
pub fn stall_slice(samples: &[HostSample]) -> Option<Slice> {
    let (first, last) = (samples.first()?, samples.last()?);
    let time = first.time.union(last.time);
    let half = time.duration() / 2;
    let longest = samples.iter().max_by_key(|sample| sample.time.duration())?;
    let name = main_obstacle(samples, half)
        .map(|obstacle| obstacle.title().into())
        .or_else(|| main_function(samples, half))
        .unwrap_or_else(|| longest.title().into());
    let slice = Slice::new(Place::Samples(first.thread), time, name, Args::default());
    Some(Slice { category: Some(category::HOST_STALL.into()), ..slice })
}

fn main_obstacle(samples: &[HostSample], half: Nanos) -> Option<Obstacle> {
    Obstacle::ALL.into_iter().find(|&obstacle| {
        let held_up = samples.iter().filter(|sample| sample.status.obstacle() == Some(obstacle));
        held_up.map(|sample| sample.time.duration()).sum::<Nanos>() > half
    })
}

/// Among the functions that were on the stack for over `half`, returns the innermost one of the
/// user's, or else of a library's.
fn main_function(samples: &[HostSample], half: Nanos) -> Option<Name> {
    let mut times = FxHashMap::<(usize, &Name, &Name), Nanos>::default();
    for sample in samples {
        let Some(stack) = &sample.stack else { continue };
        for (depth, frame) in (0..stack.depth).rev().zip(stack.frames()) {
            *times.entry((depth, &frame.file, &frame.function)).or_default() +=
                sample.time.duration();
        }
    }
    times.retain(|&(_, _, function), &mut time| time > half && **function != *TOP_LEVEL);
    let best =
        times.into_keys().min_by_key(|&(depth, file, _)| (CodeOwner::of(file), Reverse(depth)));
    best.map(|(_, _, function)| function.clone())
}
