//! Chooses the unknowns of the fit: which launches are taken to behave alike, and which parts of
//! them get values of their own.
//!
//! A kernel ramps up at its start, and its last blocks leave most of the GPU idle. With one value
//! for all of it, that shortfall would be blamed on the short kernel beside it. So the edges of a
//! kernel get unknowns too, which say how far they differ from its middle:
//!
//! ```text
//!   │3│ 6 │   18   │                 the middle                 │   18   │ 6 │3│  µs
//! ```

use std::cmp::Reverse;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::least_squares::Prior;
use crate::analysis::statistics::add_saturating;
use crate::analysis::tables::rows::WorkRow;
use crate::trace::activity::{Interval, Nanos};

/// The parts of an edge end at these distances from the kernel's start or end.
const CUTS: [Nanos; 7] = [0, 3_000, 9_000, 27_000, 81_000, 243_000, 729_000];
/// The time of the fit grows with the cube of its unknowns, so only the groups with most time get
/// them. All the others share one.
const MAX_GROUPS: usize = 500;
const MAX_UNKNOWNS: usize = 1200;
const MAIN_GROUPS: usize = 5;
const MIDDLE: Prior = Prior { mean: 30.0, deviation: 35.0 };
const EDGE: Prior = Prior { mean: 0.0, deviation: 25.0 };
/// This is the unknown that all the other work shares.
const REST: usize = 0;

/// Launches of one kernel with one grid and about one length are taken to behave alike.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct GroupKey {
    work_type: u32,
    blocks: u32,
    /// The length's logarithm, to the base 2.
    octave: u32,
}

/// The unknowns of one group. The first is its middle, and pairs of a head and a tail follow.
#[derive(Clone)]
pub struct Profile {
    unknowns: Range<usize>,
    mean_length: Nanos,
}

/// The unknowns of one GPU's fit.
pub struct Profiles {
    pub all: Vec<Profile>,
    pub priors: Vec<Prior>,
    /// This is about how many steps there are: the fewest launches of any group with much time.
    pub repetitions: u64,
    indexes: FxHashMap<GroupKey, usize>,
}

impl GroupKey {
    fn of(work: &WorkRow) -> Self {
        let octave = work.time.duration().max(1).ilog2();
        Self { work_type: work.work_type, blocks: work.blocks, octave }
    }
}

impl Profiles {
    pub fn of<'a>(works: impl Iterator<Item = &'a WorkRow>) -> Self {
        let mut totals = FxHashMap::<GroupKey, (Nanos, u64)>::default();
        for work in works {
            let (time, count) = totals.entry(GroupKey::of(work)).or_default();
            add_saturating(time, work.time.duration());
            *count += 1;
        }
        let mut groups = Vec::from_iter(totals);
        groups.sort_unstable_by_key(|&(key, (time, _))| (Reverse(time), key));
        groups.truncate(MAX_GROUPS);
        let counts = groups.iter().take(MAIN_GROUPS).map(|&(_, (_, count))| count);
        let repetitions = counts.min().unwrap_or(0);

        let mut spare = MAX_UNKNOWNS - groups.len();
        let mut profiles = Self {
            all: Vec::new(),
            priors: vec![MIDDLE],
            repetitions,
            indexes: FxHashMap::default(),
        };
        for (key, (time, count)) in groups {
            let mean_length = time / count;
            let cuts = CUTS[1..].iter().filter(|&&cut| cut < mean_length / 5 * 2).count();
            let edges = 2 * cuts.min(spare / 2);
            spare -= edges;
            let first = profiles.priors.len();
            profiles.priors.push(MIDDLE);
            profiles.priors.resize(first + 1 + edges, EDGE);
            profiles.indexes.insert(key, profiles.all.len());
            profiles.all.push(Profile { unknowns: first..profiles.priors.len(), mean_length });
        }
        profiles
    }

    /// Returns `None` for work that has no unknowns of its own.
    pub fn index_of(&self, work: &WorkRow) -> Option<usize> {
        self.indexes.get(&GroupKey::of(work)).copied()
    }

    /// Adds to `weights` the share of `sample` in which each unknown of one launch applies.
    pub fn weigh(
        &self,
        profile: Option<usize>,
        launch: Interval,
        sample: Interval,
        weights: &mut Vec<(usize, f64)>,
    ) {
        let mut add = |unknown, part: Interval| {
            let overlap = part.intersection(sample).duration();
            if overlap > 0 {
                weights.push((unknown, overlap as f64 / sample.duration() as f64));
            }
        };
        let Some(Profile { unknowns, .. }) = profile.map(|index| &self.all[index]) else {
            return add(REST, launch);
        };
        add(unknowns.start, launch);
        for (head, cuts) in unknowns.clone().skip(1).step_by(2).zip(CUTS.windows(2)) {
            let [near, far] = [cuts[0], cuts[1]].map(|cut| cut.min(launch.duration() / 2));
            add(head, Interval::new(launch.start + near, launch.start + far));
            add(head + 1, Interval::new(launch.end - far, launch.end - near));
        }
    }

    /// Returns the combination of unknowns that is the mean of a profile over a whole launch.
    pub fn mean_of(&self, profile: usize) -> Vec<(usize, f64)> {
        let (whole, mut weights) =
            (Interval::new(0, self.all[profile].mean_length.max(1)), Vec::new());
        self.weigh(Some(profile), whole, whole, &mut weights);
        weights
    }
}
