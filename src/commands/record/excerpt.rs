//! Writes the files of which one `record` makes many: the saves of a ring, and periodic windows.

use std::fs::File;
use std::io;

use prost::Message;

use super::ring::{RingContents, chunks_of};
use crate::commands::stacks::SnapshotPackets;
use crate::trace::proto::collector::Bundle;
use crate::trace::proto::{GpufettoExcerpt, Trace, TracePacket};
use crate::trace::sink::collector::FailureCopy;
use crate::trace::sink::file::{TraceFile, TraceOrigin};

/// Writes the header of a file that is one of several.
pub fn begin_excerpt(file: &mut TraceFile, excerpt: GpufettoExcerpt) -> io::Result<()> {
    file.begin(TraceOrigin::here_and_now())?;
    file.append_as_is(&Bundle { packets: excerpt_packet(excerpt), ..Bundle::default() });
    Ok(())
}

pub fn excerpt_packet(excerpt: GpufettoExcerpt) -> Vec<u8> {
    let packet = vec![TracePacket { gpufetto_excerpt: Some(excerpt), ..TracePacket::default() }];
    Trace { packet }.encode_to_vec()
}

/// What goes into one saved file.
pub struct Save {
    pub excerpt: GpufettoExcerpt,
    pub contents: RingContents,
    pub failures: Vec<FailureCopy>,
    pub snapshots: Vec<SnapshotPackets>,
}

impl Save {
    /// Writes all of the save to `file`, and waits until it is on the disk.
    pub fn write(self, file: &mut TraceFile) -> io::Result<()> {
        let Self { excerpt, contents, failures, snapshots } = self;
        let RingContents { recordings, mut symbolizer, .. } = contents;
        begin_excerpt(file, excerpt)?;
        for chunk in recordings.iter().flat_map(|segments| chunks_of(segments)) {
            let (packets, records) = (chunk.packets.to_vec(), chunk.records);
            file.append_as_is(&Bundle { packets, records, ..Bundle::default() });
            chunk.addresses.iter().for_each(|address| symbolizer.add(address));
        }
        let failures = failures.into_iter().map(|copy| (copy.pid, copy.bundle.packets));
        let snapshots = snapshots.into_iter().map(|snapshot| (snapshot.pid, snapshot.packets));
        for (pid, packets) in failures.chain(snapshots) {
            symbolizer.follow(pid, &packets);
            file.append(&mut Bundle { packets, ..Bundle::default() });
        }
        symbolizer.finish(file);
        file.check()?;
        File::from(file.output.fd()?.try_clone_to_owned()?).sync_data()
    }
}
