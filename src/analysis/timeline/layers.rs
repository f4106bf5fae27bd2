//! Tells the layers of one pass through a model from the passes of a loop. Both repeat.
//!
//! Wrong steps are worse than none, so what may be a layer counts as one unless something shows
//! that it is a whole pass.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::suspect::Suspect;
use super::view::WorkList;
use crate::analysis::statistics::{quantile, saturating_sum};
use crate::analysis::tables::call_tree::StackId;
use crate::analysis::tables::framework::Framework;
use crate::analysis::tables::meanings::Meaning;
use crate::analysis::tables::rows::{Tables, WorkRow};
use crate::trace::activity::{Direction, Interval, Nanos};

/// No model has more layers than this.
const MAX_LAYERS: usize = 200;
/// A layer of a transformer attends once, or twice if it also looks at an encoder's output.
const MAX_ATTENTIONS_IN_A_LAYER: usize = 2;
const ATTENTION_KERNELS: [&str; 6] = ["attention", "attn", "flash", "fmha", "mha_", "sdpa"];

/// `launched` has the indexes of a worker's work in the order of launch, and each of `repeats` has
/// the positions in it of one repeat. A replay of a sampled graph has only one position.
pub fn are_layers(
    tables: &Tables,
    list: &WorkList,
    launched: &[u32],
    repeats: &[Range<usize>],
) -> bool {
    // The layers of several passes are broken up by the other work of each pass.
    let runs = repeats.chunk_by(|one, next| one.len().abs_diff(next.len()) * 10 <= one.len());
    let Some(run) = runs.max_by_key(|run| run.len()) else { return false };
    if run.len() > MAX_LAYERS {
        return false;
    }
    let works_at =
        |positions: Range<usize>| launched[positions].iter().map(|&index| tables.whole_work(index));
    let mut works = Vec::new();
    for &index in &launched[run[run.len() / 2].clone()] {
        match tables.replay_of(index) {
            Some(replay) => works.extend(tables.sample_of(replay).nodes.iter().map(|(_, it)| it)),
            None => works.push(&tables.works[index as usize]),
        }
    }
    let launches =
        works_at(run[0].start..run[run.len() - 1].end).map(|work| tables.launch_time(work));
    let [first, last] = [0.25, 0.75].map(|share| quantile(launches.clone(), share));
    if list
        .process
        .is_some_and(|process| is_in_one_pass(tables, process, Interval::new(first, last)))
    {
        return true;
    }
    let kernels_at = |positions| works_at(positions).filter(|work| tables.is_kernel(work));
    // A model has other work before its first layer, or after its last.
    let mut others =
        kernels_at(0..run[0].start).chain(kernels_at(run[run.len() - 1].end..launched.len()));
    let embeds = works.iter().any(|work| tables.meanings_of(work).has(Meaning::Embedding));
    if others.next().is_none()
        || embeds
        || trains(tables, &works)
        || leaves_the_model(tables, &works)
    {
        return false;
    }
    match attention_count(tables, &works) {
        1..=MAX_ATTENTIONS_IN_A_LAYER => true,
        0 if tables.framework == Framework::PyTorch => {
            // These two signs are weak, so the repeats must also be most of the GPU's work.
            let reads = |work: &&WorkRow| tables.type_of(work).copies(Direction::DeviceToHost);
            let time_at =
                |positions| saturating_sum(kernels_at(positions).map(|work| work.time.duration()));
            let in_repeats =
                time_at(run[run.len() / 2].clone()).saturating_mul(repeats.len() as Nanos);
            let is_pass = works.iter().any(reads) || has_layers_inside(&works);
            !is_pass || in_repeats < time_at(0..launched.len()) / 2
        }
        _ => false,
    }
}

/// Returns whether one call of a model's `forward`, or one range of that name, holds all of `time`.
fn is_in_one_pass(tables: &Tables, process: usize, time: Interval) -> bool {
    Suspect::host_spans(&tables.processes[process]).any(|(own_time, _, span)| {
        span.own_meanings(tables).has(Meaning::Model) && own_time.union(time) == own_time
    })
}

/// Returns whether the work has both a forward and a backward pass.
fn trains(tables: &Tables, works: &[&WorkRow]) -> bool {
    let launches = || works.iter().filter_map(|work| tables.launch_of(work));
    let backward = launches().filter(|call| tables.thread_of(call).is_autograd).count();
    backward > 0 && backward < launches().count()
}

/// Returns whether the stacks show that the loop itself lies outside any model.
fn leaves_the_model(tables: &Tables, works: &[&WorkRow]) -> bool {
    let tree = &tables.stacks;
    let stacks = works.iter().map(|work| work.stack).filter(|&stack| stack != StackId::ROOT);
    let is_backward = |stack| tree.get(stack).is_some_and(|row| row.is_backward);
    let caller = stacks.clone().reduce(|one, other| tree.common_caller(one, other));
    caller.is_some_and(|caller| !tree.meanings(caller).has(Meaning::Model))
        && !stacks.into_iter().all(is_backward)
}

/// Returns how often the most frequent kernel of attention runs.
fn attention_count(tables: &Tables, works: &[&WorkRow]) -> usize {
    let mut counts = FxHashMap::<u32, usize>::default();
    works.iter().for_each(|work| *counts.entry(work.work_type).or_default() += 1);
    counts.retain(|&work_type, _| {
        let name = tables.work_types[work_type as usize].name.to_ascii_lowercase();
        ATTENTION_KERNELS.iter().any(|part| name.contains(part))
    });
    counts.into_values().max().unwrap_or(0)
}

/// Returns whether most pairs of consecutive work come more than once, as they do in a deep model.
fn has_layers_inside(works: &[&WorkRow]) -> bool {
    let pairs = works.windows(2).map(|pair| (pair[0].work_type, pair[1].work_type));
    FxHashSet::from_iter(pairs).len() * 2 < works.len()
}
