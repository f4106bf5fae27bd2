//! Packets that are compressed with zstd, and packets that cannot be read.
//!
//! The files follow `ZstdPacketCompressor` in Perfetto v58's src/tracing/service/zstd_compressor.cc.
//! Its reader is `ProtoTraceTokenizer::Decompress` in
//! src/trace_processor/importers/proto/proto_trace_tokenizer.cc.

use std::io::Write;

use flate2::Compression;
use flate2::write::ZlibEncoder;
use gpufetto::command_line::reading::{self, Destination, ReportOptions};
use gpufetto::test_support::readers::for_each_packet;
use gpufetto::test_support::sinks::Trace;
use prost::Message;
use prost::encoding::bytes;
use serde_json::json;

use crate::support::*;

/// These are fields of `TracePacket`. Perfetto has given no meaning to the last one yet.
const DEFLATE: u32 = 50;
const ZSTD: u32 = 133;
const FUTURE: u32 = 170;
const SYSTEM_TRACE: &str = "culprits/loader-system.pftrace";

fn field(number: u32, content: &[u8]) -> Vec<u8> {
    let mut encoded = Vec::new();
    bytes::encode(number, &content.to_vec(), &mut encoded);
    encoded
}

/// Puts the key of `Trace.packet` and the length in front of a packet.
fn framed(packet: &[u8]) -> Vec<u8> {
    field(1, packet)
}

/// Returns the framed packets of a stored trace, with no compression.
fn packets_of(name: &str) -> Vec<Vec<u8>> {
    let mut packets = Vec::new();
    for_each_packet(&mut &data(name)[..], |packet| {
        packets.push(framed(packet));
        Ok(())
    })
    .unwrap();
    packets
}

/// As in `traced`, zstd writes one frame of a stream, with no size and no checksum.
fn compress(codec: u32, packets: &[u8]) -> Vec<u8> {
    if codec == ZSTD {
        return zstd::encode_all(packets, 0).unwrap();
    }
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(packets).unwrap();
    encoder.finish().unwrap()
}

fn bundle(codec: u32, packets: &[u8]) -> Vec<u8> {
    framed(&field(codec, &compress(codec, packets)))
}

/// `traced` compresses all that it writes, from the first packet on.
fn in_zstd(name: &str) -> Vec<u8> {
    packets_of(name).chunks(10_000).flat_map(|packets| bundle(ZSTD, &packets.concat())).collect()
}

#[test]
fn a_trace_in_zstd_has_the_same_report_and_no_difference() {
    for name in [DEMO_TRACE, SYSTEM_TRACE] {
        let lab = Lab::new();
        lab.write("trace.pftrace", data(name));
        let expected = lab.report("trace.pftrace");
        let no_difference = lab.succeed("diff trace.pftrace trace.pftrace").stdout;
        lab.write("trace.pftrace", in_zstd(name));
        assert!(expected["kernels"].sum("count") > 0);
        assert_eq!(lab.report("trace.pftrace"), expected, "{name}");
        assert_eq!(lab.succeed("diff trace.pftrace trace.pftrace").stdout, no_difference);
    }
}

/// zstd gives no packet before the end of its first block, which here lies far into the file.
#[test]
fn a_system_trace_in_zstd_is_recognised_in_a_folder_and_converted_whole() {
    let (lab, trace) = (Lab::new(), in_zstd(SYSTEM_TRACE));
    let first_bundle = compress(ZSTD, &packets_of(SYSTEM_TRACE).concat()[..128 << 10]);
    assert!(first_bundle.len() > 16 << 10);
    lab.write("job/host.perfetto-trace", trace);
    let expected = Records::read(&data(SYSTEM_TRACE));
    for flags in ["", "--annotate"] {
        let (records, said) = lab.convert(&format!("job {flags}"));
        assert_eq!(records.work_names(), expected.work_names());
        assert_lacks(&said, "warning");
    }
}

#[test]
fn a_trace_in_zstd_that_is_cut_short_gives_its_whole_bundles() {
    let (lab, packets) = (Lab::new(), packets_of(DEMO_TRACE).concat());
    let last = bundle(ZSTD, &packets);
    lab.write("cut.pftrace", [&last, &last[..last.len() / 2]].concat());
    let (records, said) = lab.convert("cut.pftrace");
    assert_eq!(records.work_names(), Records::read(&data(DEMO_TRACE)).work_names());
    assert_has(&said, "cut short");
}

#[test]
fn a_bundle_that_cannot_be_read_is_an_error_with_its_cause_and_place() {
    let (lab, packets) = (Lab::new(), packets_of(DEMO_TRACE).concat());
    for (codec, corrupt) in [(DEFLATE, "deflate data is corrupt"), (ZSTD, "zstd data is corrupt")] {
        let (sound, stream) = (bundle(codec, &packets), compress(codec, &packets));
        let with_stream = |stream: &[u8]| framed(&field(codec, stream));
        for (damaged, cause) in [
            (with_stream(b"not compressed"), corrupt),
            (with_stream(b""), corrupt),
            (with_stream(&stream[..stream.len() - 9]), corrupt),
            (with_stream(&stream.repeat(2)), "after the end of its compressed data"),
            (framed(&field(codec, &stream).repeat(2)), "more than one field of compressed"),
            (bundle(DEFLATE, &sound), "inside a compressed packet"),
            (bundle(ZSTD, &sound), "inside a compressed packet"),
            (bundle(codec, &packets[..packets.len() - 1]), "ends within one of the packets"),
            (bundle(codec, &framed(b"\x5a\x7f")), "runs past the end of its message"),
        ] {
            for before in [&sound[..], &[]] {
                lab.write("bad.pftrace", [before, &damaged, &sound].concat());
                let error = lab.fail("report bad.pftrace");
                assert_has(&error, &format!("the packet at byte {} cannot be read", before.len()));
                assert_has(&error, cause);
            }
        }
    }
}

#[test]
fn a_trace_with_a_damaged_head_is_not_taken_for_some_other_file_of_its_folder() {
    let lab = Lab::new();
    lab.write("job/sound.pftrace", data(DEMO_TRACE));
    lab.write("job/damaged.perfetto-trace", framed(&field(ZSTD, b"not compressed")));
    let (_, said) = lab.convert("job");
    assert_has(&said, "zstd data is corrupt");
    assert_has(&said, "records may be missing");
}

#[test]
fn zstd_may_inflate_to_no_more_than_deflate_can() {
    let lab = Lab::new();
    let filler = framed(&field(36, &vec![1; 1 << 20]));
    for (bomb, cause) in [
        (bundle(ZSTD, &filler.repeat(65)), "it inflates to over 64 MiB"),
        (bundle(ZSTD, &filler.repeat(8)).repeat(1000), "1,100 bytes for each byte of the file"),
    ] {
        lab.write("bomb.pftrace", bomb);
        assert_has(&lab.fail("report bomb.pftrace"), cause);
    }
}

#[test]
fn a_trace_in_a_future_compression_is_not_said_to_have_no_work() {
    let lab = Lab::new();
    let unknown = field(FUTURE, b"compressed in some new way");
    let header = packets_of(SYSTEM_TRACE).remove(0);
    let on_a_sequence = framed(&[&unknown[..], b"\x50\x01"].concat());
    lab.write("job/sound.pftrace", data(DEMO_TRACE));
    for trace in [framed(&unknown).repeat(3), [header, framed(&unknown)].concat(), on_a_sequence] {
        lab.write("job/new.pftrace", trace);
        for command in ["report", "convert -o out.pftrace", "diff job/sound.pftrace"] {
            let error = lab.fail(&format!("{command} job/new.pftrace"));
            assert_has(&error, "cannot read (field 170 of `TracePacket`)");
            assert_lacks(&error, "no GPU work");
        }
        let (_, said) = lab.convert("job");
        assert_has(&said, "field 170");
        assert_has(&said, "records may be missing");
        assert_has(&lab.report("job")["warnings"].to_string(), "field 170");
    }
}

#[test]
fn unknown_packets_beside_a_recording_get_a_warning_unless_they_are_another_writers() {
    let lab = Lab::new();
    let warnings_with = |packet: &[u8]| {
        lab.write("trace.pftrace", [data(SYSTEM_TRACE), framed(packet)].concat());
        lab.report("trace.pftrace")["warnings"].take()
    };
    let unknown = field(FUTURE, b"new");
    assert_has(&warnings_with(&unknown).to_string(), "field 170");
    let on_sequence_99 = [&unknown[..], b"\x50\x63"].concat();
    assert_eq!(warnings_with(&on_sequence_99), json!([]));
}

/// Perfetto refuses a trace that has both deflate and zstd.
#[test]
fn open_serves_a_trace_in_zstd_with_no_deflate_in_front_of_it() {
    let lab = Lab::new();
    lab.write("trace.pftrace", in_zstd(SYSTEM_TRACE));
    let inputs = [lab.path("trace.pftrace")];
    let options = ReportOptions { with_overlay: true, ..ReportOptions::default() };
    let report = reading::report(&inputs, &[], &options).unwrap();
    let served = reading::present(&inputs, &report, Destination::Answer, u64::MAX).unwrap().trace;
    assert_eq!(served.file.as_ref(), Some(&inputs[0]));
    let overlay = Trace::decode(&served.head[..]).unwrap().packet;
    assert!(!overlay.is_empty());
    assert!(overlay.iter().all(|packet| packet.compressed_packets.is_none()));
}
