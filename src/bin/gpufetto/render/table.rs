//! A table of words, which both the terminal and the page can show.

use std::cmp::Reverse;

use gpufetto::command_line::text;

/// A cell has this if its figure is not known.
pub const MISSING: &str = "-";

/// Every cell is safe to print. The last column holds names, and the others hold figures.
pub struct Table {
    pub title: String,
    pub header: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
    /// This has the length of each row's bar, from 0 to 1. It is empty if the table has no bars.
    pub bars: Vec<f64>,
}

impl Table {
    /// Makes a row of each item with `cells`.
    pub fn new<T, const N: usize>(
        title: impl Into<String>,
        header: [&'static str; N],
        items: impl IntoIterator<Item = T>,
        cells: impl Fn(T) -> [String; N],
    ) -> Self {
        let rows = items.into_iter().map(|item| cells(item).into()).collect();
        Self { title: title.into(), header: header.into(), rows, bars: Vec::new() }
    }

    /// Gives each row a bar for its value. The largest value gets the full length.
    pub fn with_bars(self, values: impl Iterator<Item = u64>) -> Self {
        let values = Vec::from_iter(values);
        let largest = values.iter().copied().max().unwrap_or(0).max(1) as f64;
        Self { bars: values.iter().map(|&value| value as f64 / largest).collect(), ..self }
    }
}

pub fn share(part: u64, whole: u64) -> String {
    text::percent(part as f64, whole as f64)
}

/// Returns the `count` largest items, in the order that they have in `items`.
pub fn largest_in_order<T>(items: &[T], count: usize, size: impl Fn(&T) -> u64) -> Vec<&T> {
    let mut indexes = Vec::from_iter(0..items.len());
    indexes.sort_by_key(|&index| Reverse(size(&items[index])));
    indexes.truncate(count);
    indexes.sort();
    indexes.into_iter().map(|index| &items[index]).collect()
}
