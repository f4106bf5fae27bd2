//! Property tests: the decoder gives back what the encoder was given.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::{DecodeError, Placement, decode};
use crate::activity::{
    Activity, Api, Arg, Args, Call, Callsite, CorrelationId, Dependency, DeviceId, Direction,
    EventId, Frame, HostEvent, Interval, Nanos, Numbers, Place, Process, RangeId, Role, StreamId,
    ThreadId, Value, Work, WorkKind,
};
use crate::correlate::{Anchor, Correlator, Item, RecordingId, Recordings, Timeline};
use crate::encode::{Layout, RowsBy, Style};
use crate::pipeline::Pipeline;
use crate::sink::{Full, Medium, Sink};

const GPU: DeviceId = DeviceId { api: Api::Cuda, ordinal: 0 };
const END: Nanos = 1 << 50;

/// One thing that a program does.
#[derive(Clone, Debug)]
enum Deed {
    /// Several durations make it a graph's launch.
    Launch {
        name: String,
        kind: WorkKind,
        durations: Vec<Nanos>,
    },
    Record,
    Wait,
    Synchronize,
    Push(String),
    Pop,
    Mark(String, Value),
    Count(i32),
}

fn deed() -> impl Strategy<Value = Deed> {
    let name = || prop_oneof![Just("again".to_owned()), "[a-c<\n é]{1,12}"];
    let kind =
        select(vec![WorkKind::Kernel, WorkKind::Copy(Direction::HostToDevice), WorkKind::Fill]);
    let value = prop_oneof![
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<u64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        name().prop_map(Value::from),
    ];
    prop_oneof![
        6 => (name(), kind, vec(1..5_000_000u64, 1..3))
            .prop_map(|(name, kind, durations)| Deed::Launch { name, kind, durations }),
        6 => select(vec![Deed::Record, Deed::Wait, Deed::Synchronize, Deed::Pop]),
        2 => name().prop_map(Deed::Push),
        1 => (name(), value).prop_map(|(name, value)| Deed::Mark(name, value)),
        1 => any::<i32>().prop_map(Deed::Count),
    ]
}

/// The records of two threads that use three streams.
fn program() -> impl Strategy<Value = Vec<Activity>> {
    vec((deed(), 1..3u32, 0..3usize, 10..1_000_000u64), 1..60).prop_map(|deeds| {
        let (mut records, mut now, mut free_at) = (Vec::new(), 1_000_000, [0; 3]);
        let mut event_done_at = 0;
        for (number, (deed, thread, queue, pause)) in (1..).zip(deeds) {
            now += pause;
            let (thread, time) = (ThreadId(thread), now);
            let correlation = Some(CorrelationId::new(Api::Cuda, number));
            let (stream, event) = (StreamId::new(Api::Cuda, queue as u64), EventId(1));
            let call = |name: &str, end, dependency| {
                let call = Call::new(name.into(), Role::of(name), thread, Interval::new(time, end));
                let frame = |line| Frame { file: "a.py".into(), function: name.into(), line };
                let stack = (0..queue as u32)
                    .fold(None, |outer, line| Some(Callsite::new(outer, frame(line))));
                HostEvent::Call(Call { correlation, dependency, stack, ..call })
            };
            let id = RangeId::Nested { domain: None };
            let happening = match deed {
                Deed::Launch { name, kind, durations } => {
                    for &duration in &durations {
                        let start = free_at[queue].max(time + 9);
                        free_at[queue] = start + duration;
                        let time = Interval::new(start, free_at[queue]);
                        let work = Work::new(kind, name.as_str().into(), time, GPU, stream);
                        let bytes = (kind != WorkKind::Kernel).then_some(duration);
                        records.push(Activity::Work(Work { correlation, bytes, ..work }));
                    }
                    call(
                        if durations.len() > 1 { "cudaGraphLaunch" } else { "cudaLaunchKernel" },
                        time + 5,
                        None,
                    )
                }
                Deed::Record => {
                    event_done_at = free_at[queue];
                    call(
                        "cudaEventRecord",
                        time + 5,
                        Some(Dependency::RecordEvent { event, stream }),
                    )
                }
                Deed::Wait => {
                    free_at[queue] = free_at[queue].max(event_done_at);
                    call(
                        "cudaStreamWaitEvent",
                        time + 5,
                        Some(Dependency::StreamWaitEvent { stream, event }),
                    )
                }
                Deed::Synchronize => {
                    now = now.max(free_at[queue]) + 5;
                    call("cudaStreamSynchronize", now, Some(Dependency::SynchronizeStream(stream)))
                }
                Deed::Push(name) => HostEvent::RangeBegin {
                    thread,
                    time,
                    id,
                    name: name.into(),
                    args: Args::default(),
                },
                Deed::Pop => HostEvent::RangeEnd { thread, time, id, args: Args::default() },
                Deed::Mark(name, value) => {
                    let (place, args) =
                        (Place::Thread(thread), vec![Arg::new("payload", value)].into());
                    HostEvent::Mark { place, time, name: name.into(), category: None, args }
                }
                Deed::Count(value) => {
                    HostEvent::Counter { time, name: "loss".into(), value: value.into() }
                }
            };
            records.push(Activity::Host(happening));
        }
        records
    })
}

fn style() -> impl Strategy<Value = Style> {
    (select(vec![Layout::Gpu, Layout::TrackEvent]), select(vec![RowsBy::Streams, RowsBy::Queues]))
        .prop_map(|(layout, rows)| Style { layout, rows })
}

/// Every item in words. Ids differ on the two sides, so an arrow's source is told by its time.
#[derive(Default)]
struct Story(Vec<String>);

impl Timeline for Story {
    fn draw(&mut self, item: Item<'_>) -> Option<Anchor> {
        let time = item.time();
        let words = match item {
            _ if item.is_note() => return None,
            Item::Call(Call { name, thread, stack, .. }, links) => {
                let waits_on = links.waits_on.map(|it| it.stream.map(|stream| stream.number));
                let arrows = (links.launched.is_some(), links.awaited.map(|it| it.time), waits_on);
                format!("{name} {thread:?} {arrows:?} {stack:?}")
            }
            Item::Work(Work { name, kind, stream, bytes, .. }, links) => {
                let awaited = Vec::from_iter(links.awaited.iter().map(|it| it.time));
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
            Item::Slice(_) | Item::GraphPart { .. } | Item::Memory { .. } | Item::Reading(_) => {
                "unexpected".to_owned()
            }
        };
        self.0.push(format!("{time:?} {words}"));
        Some(Anchor { id: self.0.len() as u64, track: 0, time })
    }
}

impl Recordings for Story {
    fn open(&mut self, _: Process) -> RecordingId {
        RecordingId(0)
    }

    fn draw(&mut self, _: RecordingId, item: Item<'_>) -> Option<Anchor> {
        Timeline::draw(self, item)
    }
}

struct Bytes(Vec<u8>);

impl Sink for Bytes {
    fn medium(&self) -> Medium {
        Medium::File
    }

    fn write(&mut self, packets: &[u8], _: u64) -> Result<(), Full> {
        self.0.extend(packets);
        Ok(())
    }

    fn is_full(&mut self) -> bool {
        false
    }
}

fn encoded(records: &[Activity], style: Style) -> Vec<u8> {
    let process = Process { pid: 1, name: "program".to_owned(), ..Process::default() };
    let mut pipeline = Pipeline::new(Bytes(Vec::new()), style, process);
    records.iter().for_each(|record| pipeline.push(record.clone()));
    pipeline.drain(END);
    pipeline.close(END);
    std::mem::take(&mut pipeline.sink().0)
}

/// The story, and whether the file seemed whole.
fn decoded(mut file: &[u8]) -> Result<(Vec<String>, bool), DecodeError> {
    let mut story = Story::default();
    let contents = decode(&mut file, Placement::AsRecorded, &mut Numbers::default(), &mut story)?;
    Ok((story.0, !contents.is_cut_short && contents.unended.is_empty()))
}

proptest! {
    #![proptest_config(crate::seeded_cases(300))]

    #[test]
    fn every_item_comes_back_with_its_arrows(records in program(), style in style()) {
        let (mut correlator, mut told) = (Correlator::default(), Story::default());
        records.iter().for_each(|record| _ = correlator.push(record.clone()));
        correlator.finish(END, &mut told);
        prop_assert_eq!(decoded(&encoded(&records, style))?, (told.0, true));
    }

    #[test]
    fn a_cut_file_gives_the_start_of_its_story(records in program(), style in style(), cut: Index, has_zeros: bool) {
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
        let mut packets = crate::sink::Packets(&file[..at]);
        packets.by_ref().count();
        let sound = (at - packets.0.len()) as u64;
        file[at] = byte;
        if let Err(error) = decoded(&file) {
            let is_placed = matches!(error, DecodeError::Damaged { offset, .. } if offset >= sound);
            prop_assert!(is_placed, "{error}");
        }
    }
}
