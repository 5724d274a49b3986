//! Gathers a log's records, and chooses the allocator to read.

use std::cmp::Reverse;

use indexmap::IndexMap;

use super::sorter::Sorter;
use super::{Kind, Record, Source, follow};
use crate::trace::builder::{Builder, no_temporary_file, past_limit, too_many_bytes};
use crate::trace::column::split_decimal;
use crate::trace::{Fault, Recorded, limits};

/// At one time, spans begin before all else, the longest first. Other records keep the order of the file.
const FIRST_IN_FILE: u64 = 1 << 60;

/// A spreadsheet keeps this many digits of a number, and writes zeros for the rest.
const SPREADSHEET_DIGITS: usize = 15;

#[derive(Clone, Copy, Default)]
struct Totals {
    requests: u64,
    peak_reserved: u64,
}

#[derive(Default)]
pub(super) struct Log {
    sorter: Sorter,
    sources: IndexMap<Source, Totals>,
    records: u64,
    /// The lowest origin of any step.
    step_origin: Option<u32>,
    /// Whether every time in a table ends in such zeros; `None` before the first.
    are_times_rounded: Option<bool>,
    pub(super) builder: Builder,
}

impl Log {
    /// Adds something that an allocator did.
    pub(super) fn push(&mut self, source: Source, record: Record) -> Result<(), String> {
        // A failed request may be of any size, and `Builder::fail` deals with that.
        let bytes = Some(record.bytes).filter(|_| record.kind != Kind::Fail);
        if [bytes, record.allocated].into_iter().flatten().any(|bytes| bytes > limits::LIVE_BYTES) {
            return Err(too_many_bytes().to_string());
        }
        let entry = self.sources.entry(source);
        let source = u16::try_from(entry.index())
            .map_err(|_| past_limit(limits::SOURCES, "allocators").to_string())?;
        let totals = entry.or_default();
        totals.requests += u64::from(record.kind != Kind::Free);
        totals.peak_reserved = totals.peak_reserved.max(record.reserved.unwrap_or(0));
        self.sort(Record { source, ..record }, FIRST_IN_FILE + self.records)
    }

    /// Notes how a table writes a time. Any one may end in zeros by chance, so only all together tell.
    pub(super) fn note_time(&mut self, text: &[u8]) {
        let (whole, fraction) = split_decimal(text);
        let is_rounded = whole.len() > SPREADSHEET_DIGITS
            && whole[SPREADSHEET_DIGITS..].iter().chain(fraction).all(|&digit| digit == b'0');
        if !text.is_empty() {
            *self.are_times_rounded.get_or_insert(true) &= is_rounded;
        }
    }

    /// Adds a boundary between steps. `rank` is lower for a surer sign of one.
    pub(super) fn push_step(&mut self, time: u64, process: u64, rank: u32) -> Result<(), String> {
        self.step_origin = Some(self.step_origin.map_or(rank, |lowest| lowest.min(rank)));
        let step = Record { time, kind: Kind::Step, id: Some(process), origin: rank, ..Record::default() };
        self.sort(step, FIRST_IN_FILE + self.records)
    }

    /// Adds a call, which is in the stack of each block that its thread allocates meanwhile.
    pub(super) fn push_span(
        &mut self,
        times: [u64; 2],
        thread: u16,
        frame: u32,
        is_operator: bool,
    ) -> Result<(), String> {
        let [time, end] = times;
        let span =
            Record { time, kind: Kind::Span, id: Some(end), thread, origin: frame, ..Record::default() };
        let order = (FIRST_IN_FILE - 1).saturating_sub(end.saturating_sub(time));
        self.sort(Record { bytes: is_operator.into(), ..span }, order)
    }

    fn sort(&mut self, record: Record, order: u64) -> Result<(), String> {
        if self.records == limits::EVENTS {
            return Err(past_limit(limits::EVENTS, "events").to_string());
        }
        self.records += 1;
        self.sorter.push(record.pack(order)).map_err(|error| no_temporary_file(error).to_string())
    }

    /// Makes the events of one allocator. `if_empty` says what to do about a log with no block.
    pub(super) fn finish(mut self, device: Option<usize>, if_empty: &str) -> Result<Builder, Fault> {
        if self.are_times_rounded == Some(true) {
            return Err(format!(
                "a spreadsheet has rounded the times to {SPREADSHEET_DIGITS} digits, which loses the order \
                of events: bring the file as the profiler wrote it"
            )
            .into());
        }
        let chosen = self.choose(device, if_empty)?;
        let is_neighbour =
            |source: &Source| (source.process, source.device) == (chosen.process, chosen.device);
        let mut others: Vec<_> = (self.sources.iter())
            .filter(|&(source, totals)| *source != chosen && is_neighbour(source) && totals.peak_reserved > 0)
            .map(|(source, totals)| (source.allocator.to_owned(), totals.peak_reserved))
            .collect();
        others.sort_by_key(|&(_, bytes)| Reverse(bytes));
        // The sizes are the allocator's own, so they have their padding already.
        let (device, is_npu) = (chosen.device.unwrap_or(0), chosen.is_npu);
        self.builder.recorded = Some(Recorded {
            device,
            is_host: chosen.device.is_none(),
            is_npu,
            others,
            ..Recorded::default()
        });

        let sources: Vec<Source> = self.sources.into_keys().collect();
        let select = |record: Record| match record.kind {
            Kind::Span => Some(record),
            Kind::Step => (record.id == Some(chosen.process) && Some(record.origin) == self.step_origin)
                .then_some(record),
            _ if sources[usize::from(record.source)] == chosen => Some(record),
            // A free that names no device counts only if its address is that of one of our blocks.
            Kind::Free if sources[usize::from(record.source)] == Source { device: None, ..chosen } => {
                Some(Record { bytes: 0, allocated: None, reserved: None, ..record })
            }
            _ => None,
        };
        follow::build(&mut self.sorter, select, &mut self.builder)?;
        Ok(self.builder)
    }

    /// The busiest allocator of the best rank, on the device that was asked for if any.
    fn choose(&mut self, wanted: Option<usize>, if_empty: &str) -> Result<Source, Fault> {
        let mut busy: Vec<_> = self.sources.iter().filter(|(_, totals)| totals.requests > 0).collect();
        busy.sort_by_key(|(source, totals)| (source.device.is_none(), source.rank, Reverse(totals.requests)));
        let (&best, _) = *busy.first().ok_or(if_empty)?;
        let mut devices: Vec<usize> = busy.iter().filter_map(|(source, _)| source.device).collect();
        devices.sort_unstable();
        devices.dedup();
        let names = devices.iter().take(64).map(usize::to_string).collect::<Vec<_>>().join(", ");
        let chosen = match wanted {
            None => best,
            Some(0) if devices.is_empty() => best,
            Some(device) => *busy
                .iter()
                .find(|(source, _)| source.device == wanted)
                .map(|(source, _)| *source)
                .ok_or_else(|| {
                    let known = if devices.is_empty() { "the host" } else { &names };
                    format!("the log has no blocks on device {device}, only on {known}")
                })?,
        };
        let (device, warnings) = (chosen.device.unwrap_or(0), &mut self.builder.warnings);
        if wanted.is_none() && devices.len() > 1 {
            warnings.push(format!(
                "devices {names} have blocks; this is device {device}, and --device chooses another"
            ));
        }
        if busy.iter().any(|(source, _)| {
            source.process != chosen.process && Source { process: chosen.process, ..**source } == chosen
        }) {
            warnings
                .push(format!("several processes use device {device}; this is process {}", chosen.process));
        }
        Ok(chosen)
    }
}
