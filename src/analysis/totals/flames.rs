//! GPU time by whole stack, with each kernel's name on top: the boxes of a flame graph.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use crate::analysis::short_names::ShortNames;
use crate::analysis::tables::call_tree::{Site, Source};
use crate::analysis::totals::sums::Digest;
use crate::trace::activity::{Nanos, Owner};

#[derive(Debug)]
pub struct Flame {
    /// Work has only a name, as its `function`.
    pub source: Source,
    /// None for work, which has nothing above it.
    pub owner: Option<Owner>,
    pub depth: usize,
    /// The time of all to its left.
    pub offset: Nanos,
    pub gpu_ns: Nanos,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Content {
    Frame(Site),
    Work(u32),
}

/// Each is followed by those above it, the widest first. Empty if the trace has no stacks.
pub fn flames(digest: &Digest) -> Vec<Flame> {
    let tree = &digest.stacks;
    let names = ShortNames::new(digest.work_types.iter().map(|it| &it.name));
    let mut works = FxHashMap::<(Site, u32), Nanos>::default();
    for (key, sum) in digest.sums.works.iter().take_while(|_| !tree.is_empty()) {
        let time = works.entry((key.stack, key.work_type)).or_default();
        *time = time.saturating_add(sum.time);
    }
    let mut above = vec![Vec::new(); tree.sites().len()];
    for ((site, work_type), time) in works {
        above[site.index()].push((time, Content::Work(work_type)));
    }
    for (site, row) in tree.sites().rev().filter_map(|site| Some((site, tree.get(site)?))) {
        let time = above[site.index()].iter().map(|it| it.0).fold(0, Nanos::saturating_add);
        above[row.caller.index()].extend((time > 0).then_some((time, Content::Frame(site))));
    }

    let (mut flames, mut offset) = (Vec::new(), 0);
    let mut pending = vec![(0, (0, Content::Frame(Site::ROOT)))];
    while let Some((depth, (gpu_ns, content))) = pending.pop() {
        match content {
            Content::Work(work_type) => {
                let function = names.get(&digest.work_types[work_type as usize].name).into();
                let source = Source { file: "".into(), line: 0, function };
                flames.push(Flame { source, owner: None, depth, offset, gpu_ns });
                offset = offset.saturating_add(gpu_ns);
            }
            Content::Frame(site) => {
                let line = tree.get(site).map(|row| row.innermost);
                flames.extend(line.map(|line| {
                    let (source, owner) = (tree.source(line).clone(), Some(tree.owner(line)));
                    Flame { source, owner, depth, offset, gpu_ns }
                }));
                let (boxes, depth) =
                    (&mut above[site.index()], depth + usize::from(line.is_some()));
                boxes.sort_by_key(|&(time, content)| (time, Reverse(content)));
                pending.extend(boxes.iter().map(|&it| (depth, it)));
            }
        }
    }
    flames
}
