//! Reads the rows of NVTX and of the CPU's samples, which say what the host's threads were doing.
//!
//! Nsight Systems writes its Python samples and its tracing of the GIL as NVTX events too, each in
//! a domain of its own.

use super::rows::ExportRowReader;
use super::samples::SampledThread;
use super::schema::{GIL_TRACE, PYTHON_SAMPLING, low_bits};
use crate::read::import::database::columns::Columns;
use crate::read::import::database::merge::{CommonColumns, RecordWriter};
use crate::trace::activity::{Arg, Args, Fact, HostEvent, Place, RangeId};

impl ExportRowReader<'_> {
    pub(super) fn nvtx(
        &mut self,
        key: CommonColumns,
        row: &mut Columns<'_>,
        out: &mut RecordWriter<'_>,
    ) -> Option<()> {
        let global = row.number()?;
        let thread = out.thread(self, low_bits(global));
        let (kind, domain_id) = (row.number::<u32>()?, row.number().unwrap_or(0));
        let (text, text_id, time) = (row.name(), row.number(), out.time(key.start?));
        let name = text.or_else(|| self.texts.get(self.strings, text_id)).unwrap_or_default();
        let domain = self.domains.get(&(key.process, domain_id)).cloned();
        let values = [row.value(), row.value()];
        let sampled = SampledThread { global, id: thread };
        if kind == 34 && domain.as_deref() == Some(PYTHON_SAMPLING) {
            // The export has the payload only if it was asked for that.
            if let Some(payload) = row.text()
                && self.samples.matters(sampled, time)
            {
                let sample = self.samples.python_sample(sampled, time, &payload)?;
                out.push_host_event(HostEvent::HostSample(sample));
            }
            return Some(());
        }
        if domain.as_deref() == Some(GIL_TRACE)
            && let Some(time) = out.interval(key)
            && let Some(sample) = self.samples.gil_range(sampled, time, &name)
        {
            out.push_host_event(HostEvent::HostSample(sample));
        }
        let values = values.into_iter().chain([row.value()]);
        let args = ["payload", "category", "fields"].into_iter().zip(values);
        let args = args.filter_map(|(name, value)| Some(Arg::new(name, value?)));
        let args = Args::from(Vec::from_iter(args));
        let id = match kind {
            // These are marks.
            34 | 65 => {
                let place = Place::Thread(thread);
                out.push_host_event(HostEvent::Mark { place, time, name, category: domain, args });
                return Some(());
            }
            // This names a thread.
            39 => {
                out.push_fact(Fact::ThreadLabel(thread, name));
                return Some(());
            }
            // This creates a domain.
            75 => {
                self.domains.insert((key.process, domain_id), name);
                return Some(());
            }
            // These are ranges that were pushed and popped, and then those with a start and an end.
            59 | 70 => RangeId::Nested { domain },
            60 | 71 => {
                self.numbered_ranges += 1;
                RangeId::Numbered { domain, number: self.numbered_ranges }
            }
            // The other rows name categories, or destroy domains.
            _ => return Some(()),
        };
        out.push_host_event(HostEvent::RangeBegin { thread, time, id: id.clone(), name, args });
        if let Some(time) = out.interval(key) {
            out.push_host_event(HostEvent::RangeEnd {
                thread,
                time: time.end,
                id,
                args: Args::default(),
            });
        }
        Some(())
    }

    pub(super) fn cpu_sample(
        &mut self,
        key: CommonColumns,
        row: &mut Columns<'_>,
        out: &mut RecordWriter<'_>,
    ) -> Option<()> {
        let global = row.number()?;
        let thread = SampledThread { global, id: out.thread(self, low_bits(global)) };
        let sample = self.samples.cpu_sample(thread, out.interval(key)?, row)?;
        out.push_host_event(HostEvent::HostSample(sample));
        Some(())
    }
}
