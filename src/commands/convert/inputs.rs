//! The inputs of a conversion, which may have to be looked at before they are converted.

use anyhow::{Result, ensure};
use indicatif::ProgressBar;

use crate::commands::look_ahead::LookAhead;
use crate::read::{LoadedFile, Plan, Reader};
use crate::text;
use crate::trace::correlate::Recordings;

/// A Perfetto trace is held in memory only if it is smaller than this.
const MAX_HELD_BYTES: u64 = 512 << 20;

/// The files of a plan, on disk or in memory.
pub struct ConvertInputs<'a> {
    plan: &'a Plan,
    /// This has the files of each group, if they are held in memory.
    held: Option<Vec<Vec<LoadedFile<'a>>>>,
}

impl<'a> ConvertInputs<'a> {
    pub fn on_disk(plan: &'a Plan) -> Self {
        Self { plan, held: None }
    }

    /// Reads all the files now, so that looking ahead does not have to read them again.
    pub fn in_memory(plan: &'a Plan, progress: &ProgressBar) -> Result<Self> {
        let hold = |&index: &usize| {
            LoadedFile::load(&plan.entries, index, progress)?.hold_in_memory(MAX_HELD_BYTES)
        };
        let held = plan.groups().map(|group| group.iter().map(hold).collect());
        Ok(Self { plan, held: Some(held.collect::<Result<_>>()?) })
    }

    fn all_in_memory(&self) -> Option<&[Vec<LoadedFile<'a>>]> {
        self.held
            .as_deref()
            .filter(|groups| groups.iter().flatten().all(LoadedFile::can_be_read_again))
    }

    /// Returns whether looking ahead is possible, and could find collectives of different ranks.
    pub fn can_match_ranks(&self) -> bool {
        match self.all_in_memory() {
            Some([group]) if group.len() == 1 => group[0].may_have_several_ranks(),
            Some(_) => true,
            None => !self.plan.has_pipes(),
        }
    }

    pub fn look_ahead(&self) -> Result<LookAhead> {
        if let Some(groups) = self.all_in_memory() {
            return LookAhead::from_memory(self.plan, groups);
        }
        ensure!(
            !self.plan.has_pipes(),
            "--from, --to and --align-clocks go through their inputs twice, and the limit for a \
             trace from a pipe is {}; save it to a file first",
            text::size(MAX_HELD_BYTES)
        );
        LookAhead::from_disk(self.plan)
    }

    /// Reads the entries whose indexes `is_wanted` accepts.
    pub fn read(
        &self,
        is_wanted: impl Fn(usize) -> bool,
        reader: &mut Reader<'_>,
        out: &mut dyn Recordings,
    ) -> Result<()> {
        if let Some(groups) = &self.held {
            for group in groups {
                reader
                    .read_loaded(group.iter().filter(|file| is_wanted(file.index)).map(Ok), out)?;
            }
        } else {
            for group in self.plan.groups() {
                let wanted =
                    Vec::from_iter(group.iter().copied().filter(|&index| is_wanted(index)));
                reader.read_group(&self.plan.entries, &wanted, out)?;
            }
        }
        Ok(())
    }
}
