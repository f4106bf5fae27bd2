//! Reads the members that a file has beside its events: the clock, the host, the rank and the GPUs.

use crate::read::import::document::model::{DocumentHeader, GpuDescription};
use crate::read::import::document::store::Store;
use crate::read::import::interface::ReadError;
use crate::read::import::json::numbers;
use crate::read::import::json::scanner::{ScanResult, Scanner};
use crate::read::import::limits::{self, bounded_text};
use crate::trace::activity::PciAddress;

/// A GPU's properties may be written once for each process, so only this many bytes are kept.
const MAX_PROPERTY_BYTES: usize = 4 << 10;

/// Takes one member of the file's outer object. Every member is also kept to be shown.
pub fn read_member(
    header: &mut DocumentHeader,
    store: &mut Store,
    key: &[u8],
    value: &[u8],
) -> Result<(), ReadError> {
    match key {
        b"baseTimeNanoseconds" => {
            let base_time = numbers::nanos_from_micros(&[value, b"e-3"].concat());
            header.base_time = base_time.ok_or_else(|| {
                let text = bounded_text(value);
                ReadError::Unsupported(format!(
                    "`baseTimeNanoseconds` is not a whole number: {text:.32}"
                ))
            })?;
        }
        b"host_name" if header.host.is_none() => header.host = Some(bounded_text(value)),
        b"distributedInfo" if header.rank_metadata.is_none() => {
            header.rank = number_in(value, b"rank");
            header.world_size = number_in(value, b"world_size");
            header.rank_metadata = Some((bounded_text(key), store.truncations.copy_text(value)));
            return Ok(());
        }
        b"deviceProperties" => read_gpus(header, value)?,
        _ => {}
    }
    header.add_metadata(store, key, value);
    Ok(())
}

fn number_in(distributed_info: &[u8], name: &[u8]) -> Option<u32> {
    let mut number = None;
    let scanned = Scanner::new(distributed_info, 0).object(|scanner, key| {
        let value = scanner.value()?;
        if *scanner.text(key) == *name {
            number = numbers::whole_from_text(&scanner.text(value));
        }
        Ok(())
    });
    scanned.ok()?;
    number?.try_into().ok()
}

fn read_gpus(header: &mut DocumentHeader, list: &[u8]) -> Result<(), ReadError> {
    let mut within_limit = Ok(());
    // If the value is not a list of objects, the GPUs from there on go without a description.
    let _ = Scanner::new(list, 0).array(|scanner| {
        let (ordinal, gpu) = read_gpu(scanner)?;
        if within_limit.is_ok() {
            header.add_gpu(ordinal, gpu);
            within_limit = limits::GPUS.check(header.gpus.len());
        }
        Ok(())
    });
    within_limit
}

/// Returns a GPU's ordinal and its description.
fn read_gpu(scanner: &mut Scanner<'_>) -> ScanResult<(Option<u32>, GpuDescription)> {
    let (mut ordinal, mut gpu, start) = (None, GpuDescription::default(), scanner.at);
    scanner.object(|scanner, key| {
        let value = scanner.value()?;
        if scanner.at - start > MAX_PROPERTY_BYTES {
            return Ok(());
        }
        let [key, value] = [key, value].map(|token| bounded_text(&scanner.text(token)).to_string());
        match &*key {
            "id" => {
                ordinal = value.parse().ok();
                return Ok(());
            }
            "name" => gpu.name = value.clone(),
            "architecture" => gpu.architecture = Some(value.clone()),
            "pci" => gpu.pci = PciAddress::parse(&value),
            _ => {}
        }
        gpu.properties.push((key, value));
        Ok(())
    })?;
    Ok((ordinal, gpu))
}
