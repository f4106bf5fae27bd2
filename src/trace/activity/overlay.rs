//! The overlay: the tracks that the analysis adds to a trace. They are no records of the program's,
//! so they are written but never read back.

use super::{Arg, Interval, Nanos};

/// One row of the overlay.
pub struct OverlayTrack {
    pub title: String,
    /// The UI shows this behind the row's help button.
    pub description: &'static str,
    pub content: OverlayContent,
}

pub enum OverlayContent {
    /// The slices are in order of time, and do not overlap.
    Slices(Vec<OverlaySlice>),
    /// Each percentage holds from its time until the next.
    Percentages(Vec<(Nanos, f64)>),
}

pub struct OverlaySlice {
    pub time: Interval,
    pub name: String,
    pub category: &'static str,
    pub args: Vec<Arg>,
    /// This slice lies within the other, and is drawn below it.
    pub child: Option<Box<OverlaySlice>>,
}

impl OverlayTrack {
    /// Keeps only what lies in `window`.
    pub fn cut_to(&mut self, window: Interval) {
        match &mut self.content {
            OverlayContent::Slices(slices) => slices.retain_mut(|slice| slice.cut_to(window)),
            OverlayContent::Percentages(values) => {
                values.retain(|&(time, _)| time <= window.end);
                let begun = values.partition_point(|&(time, _)| time <= window.start);
                values.drain(..begun.saturating_sub(1));
                if let Some((time, _)) = values.first_mut() {
                    *time = window.start.max(*time);
                }
            }
        }
    }
}

impl OverlaySlice {
    /// Returns whether anything of the slice is left.
    fn cut_to(&mut self, window: Interval) -> bool {
        let is_left = self.time.touches(window);
        self.time = self.time.intersection(window);
        self.child.take_if(|child| !child.cut_to(window));
        is_left
    }
}
