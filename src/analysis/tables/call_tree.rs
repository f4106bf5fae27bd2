//! The stacks of a trace, each frame under those that called it.

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::text;
use crate::trace::activity::{ByAddress, Callsite, Frame, Name, Owner, Stack};

const MAX_KNOWN_ADDRESSES: usize = 64 << 10;

/// One stack. The default is the root, which stands for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Site(u32);

impl Site {
    pub const ROOT: Self = Self(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One frame, in whichever stacks it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Line(u32);

/// The fields' names are keys of `--json`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Source {
    pub file: Name,
    pub line: u32,
    pub function: Name,
}

#[derive(Clone, Copy)]
pub struct SiteRow {
    pub caller: Site,
    pub innermost: Line,
    /// As [`Callsite::user_frame`].
    pub users: Line,
    /// The same among the frames inside that one.
    pub inside: Option<Line>,
    pub is_backward: bool,
}

#[derive(Default)]
pub struct CallTree {
    /// Without the root. A caller comes before what it calls.
    sites: Vec<SiteRow>,
    lines: Vec<(Source, Owner)>,
    site_ids: FxHashMap<(Site, Line), Site>,
    line_ids: FxHashMap<Frame, Line>,
    by_address: FxHashMap<ByAddress<Callsite>, Site>,
}

impl CallTree {
    #[inline]
    pub fn add(&mut self, stack: Option<&Stack>) -> Site {
        let Some(stack) = stack else { return Site::ROOT };
        let key = ByAddress(stack.clone());
        self.by_address.get(&key).copied().unwrap_or_else(|| self.add_new(key))
    }

    #[cold]
    fn add_new(&mut self, stack: ByAddress<Callsite>) -> Site {
        let frames = Vec::from_iter(stack.0.frames());
        let site = frames.into_iter().rfold(Site::ROOT, |caller, frame| self.child(caller, frame));
        if self.by_address.len() == MAX_KNOWN_ADDRESSES {
            self.by_address.clear();
        }
        self.by_address.insert(stack, site);
        site
    }

    fn child(&mut self, caller: Site, frame: &Frame) -> Site {
        let line = *self.line_ids.entry(frame.clone()).or_insert_with(|| {
            let Frame { file, function, line } = frame.clone();
            self.lines.push((Source { file, line, function }, Owner::of(&frame.file)));
            Line(self.lines.len() as u32 - 1)
        });
        if let Some(&site) = self.site_ids.get(&(caller, line)) {
            return site;
        }
        let is_preferred_to = |other| self.owner(line) <= self.owner(other);
        let mut row =
            SiteRow { caller, innermost: line, users: line, inside: None, is_backward: false };
        if let Some(outer) = self.get(caller) {
            let is_node = self.owner(line) == Owner::Nobody;
            row.is_backward = outer.is_backward || is_node;
            if !is_preferred_to(outer.users) {
                let is_better = !is_node && outer.inside.is_none_or(is_preferred_to);
                (row.users, row.inside) =
                    (outer.users, if is_better { Some(line) } else { outer.inside });
            }
        }
        self.sites.push(row);
        *self.site_ids.entry((caller, line)).or_insert(Site(self.sites.len() as u32))
    }

    /// Adds all of `other`. Returns what each of its sites has become.
    pub fn adopt(&mut self, other: &Self) -> Vec<Site> {
        let mut adopted = vec![Site::ROOT];
        for row in &other.sites {
            let Source { file, line, function } = other.source(row.innermost).clone();
            adopted.push(self.child(adopted[row.caller.index()], &Frame { file, function, line }));
        }
        adopted
    }

    /// The user's line of a stack.
    pub fn users_source(&self, site: Site) -> Option<&Source> {
        Some(self.source(self.users_line(site)?))
    }

    pub fn is_empty(&self) -> bool {
        self.sites.is_empty()
    }

    /// Every site, callers first.
    pub fn sites(&self) -> impl DoubleEndedIterator<Item = Site> + ExactSizeIterator + use<> {
        (0..self.sites.len() as u32 + 1).map(Site)
    }

    /// None for the root.
    #[inline]
    pub fn get(&self, site: Site) -> Option<&SiteRow> {
        self.sites.get(site.index().checked_sub(1)?)
    }

    #[inline]
    pub fn users_line(&self, site: Site) -> Option<Line> {
        Some(self.get(site)?.users)
    }

    pub fn source(&self, line: Line) -> &Source {
        &self.lines[line.0 as usize].0
    }

    pub fn owner(&self, line: Line) -> Owner {
        self.lines[line.0 as usize].1
    }
}

impl Source {
    /// As in "models/llama.py:31 (forward)": printable, and with one folder of the path.
    pub fn in_words(&self) -> String {
        let function = text::name(&self.function);
        let start = self.file.rmatch_indices('/').nth(1).map_or(0, |(slash, _)| slash + 1);
        match &self.file[start..] {
            "" => function,
            file => format!("{}:{} ({function})", text::name(file), self.line),
        }
    }
}
