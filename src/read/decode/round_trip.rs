//! Property tests: the decoder gives back what the encoder was given.

use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::error::DecodeError;
use super::file::Placement;
use super::trace::decode;
use crate::trace::activity::{Activity, Call, Numbers, Process, Work};
use crate::trace::correlate::programs::{END, Tick, late_program, program, replay_live};
use crate::trace::correlate::{
    Anchor, Correlator, Horizon, Item, RecordingId, Recordings, Timeline,
};
use crate::trace::encode::{Layout, RowsBy, Style};
use crate::trace::pipeline::Pipeline;

fn style() -> impl Strategy<Value = Style> {
    (select(vec![Layout::Gpu, Layout::TrackEvent]), select(vec![RowsBy::Streams, RowsBy::Queues]))
        .prop_map(|(layout, rows)| Style { layout, rows })
}

/// Describes every item in a line of text. Ids differ before and after a round trip, so an arrow's
/// source is described by its time.
#[derive(Default)]
struct Descriptions(Vec<String>);

impl Timeline for Descriptions {
    fn emit(&mut self, item: Item<'_>) -> Option<Anchor> {
        let time = item.time();
        let words = match item {
            _ if item.is_note() => return None,
            Item::Call(Call { name, thread, stack, .. }, links) => {
                let waits_on =
                    links.waits_on.map(|record| record.stream.map(|stream| stream.number));
                let arrows =
                    (links.launched.is_some(), links.awaited.map(|source| source.time), waits_on);
                format!("{name} {thread:?} {arrows:?} {stack:?}")
            }
            Item::Work(Work { name, kind, stream, bytes, .. }, links) => {
                let awaited = Vec::from_iter(links.awaited.iter().map(|source| source.time));
                let links = (links.with_launch, links.range, awaited);
                format!("{name} {kind:?} {} {bytes:?} {links:?}", stream.number)
            }
            Item::RangeBegin { track, name, .. } | Item::RangeEnd { track, name, .. } => {
                format!(
                    "range {name} {:?}",
                    track.over.map(|over| over.1.number).ok_or(track.thread)
                )
            }
            Item::Mark { place, name, args, .. } => format!("{name} {place:?} {:?}", args.own),
            Item::Counter { name, value, .. } => format!("{name} {value}"),
            Item::LateWork { thread, last, stack, .. } => {
                format!("late work {thread:?} {:?} {stack:?}", last.map(|last| last.index))
            }
            Item::Resumed { thread, awaited, .. } => {
                format!("resumed {thread:?} {:?}", awaited.time)
            }
            Item::Slice(_)
            | Item::GraphPart { .. }
            | Item::Memory { .. }
            | Item::MemoryProfile(_)
            | Item::HostSample(_)
            | Item::Snapshot(_)
            | Item::CounterSample(_) => "unexpected".to_owned(),
        };
        self.0.push(format!("{time:?} {words}"));
        Some(Anchor { id: self.0.len() as u64, track: 0, time })
    }
}

impl Recordings for Descriptions {
    fn open(&mut self, _: Process) -> RecordingId {
        RecordingId(0)
    }

    fn emit(&mut self, _: RecordingId, item: Item<'_>) -> Option<Anchor> {
        Timeline::emit(self, item)
    }
}

pub fn encoded(records: &[Activity], style: Style) -> Vec<u8> {
    encoded_live(&[(records.to_vec(), Horizon::new(0, None))], style)
}

fn encoded_live(ticks: &[Tick], style: Style) -> Vec<u8> {
    let process = Process { pid: 1, name: "program".to_owned(), ..Process::default() };
    let mut pipeline = Pipeline::new(Vec::new(), style, process);
    for (records, horizon) in ticks {
        records.iter().for_each(|record| pipeline.push(record.clone()));
        pipeline.advance(*horizon);
    }
    pipeline.drain(END);
    pipeline.close(END);
    std::mem::take(pipeline.sink())
}

/// Returns the descriptions of a file's items, and whether the file seemed whole.
fn decoded(mut file: &[u8]) -> Result<(Vec<String>, bool), DecodeError> {
    let mut descriptions = Descriptions::default();
    let contents =
        decode(&mut file, Placement::AsRecorded, &mut Numbers::default(), &mut descriptions)?;
    Ok((descriptions.0, !contents.is_cut_short && contents.unended.is_empty()))
}

proptest! {
    #![proptest_config(crate::seeded_cases(300))]

    #[test]
    fn every_item_comes_back_with_its_arrows(records in program(), style in style()) {
        let (mut correlator, mut expected) = (Correlator::default(), Descriptions::default());
        records.iter().for_each(|record| _ = correlator.push(record.clone()));
        correlator.finish(END, &mut expected);
        prop_assert_eq!(decoded(&encoded(&records, style))?, (expected.0, true));
    }

    #[test]
    fn late_work_comes_back_with_its_arrows(ticks in late_program(), style in style()) {
        let mut expected = Descriptions::default();
        replay_live(&ticks, &mut expected);
        prop_assert_eq!(decoded(&encoded_live(&ticks, style))?, (expected.0, true));
    }

    #[test]
    fn a_cut_file_gives_the_start_of_its_items(records in program(), style in style(), cut: Index, has_zeros: bool) {
        let mut file = encoded(&records, style);
        let (whole, _) = decoded(&file)?;
        file.truncate(cut.index(file.len()));
        file.extend([0].repeat(usize::from(has_zeros) << 12));
        let (start, seems_whole) = decoded(&file)?;
        prop_assert!(whole.starts_with(&start) && (start.is_empty() || !seems_whole));
    }

    #[test]
    fn damage_is_placed_no_earlier_than_its_packet(records in program(), style in style(), at: Index, byte: u8) {
        let mut file = encoded(&records, style);
        let at = at.index(file.len());
        let mut packets = crate::trace::sink::Packets(&file[..at]);
        packets.by_ref().count();
        let sound = (at - packets.0.len()) as u64;
        file[at] = byte;
        if let Err(error) = decoded(&file) {
            let is_placed = matches!(error, DecodeError::Unreadable { offset, .. } if offset >= sound);
            prop_assert!(is_placed, "{error}");
        }
    }
}
