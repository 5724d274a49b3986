//! Makes events that follow an allocator's own total of allocated bytes.
//!
//! A log begins mid-run, so the total includes blocks that have no row. Those are *unlisted*: their bytes are the
//! total less the blocks that we know, and they are freed when that difference falls.

use couloir::format_size;

use super::ledger::{Change, Ledger};
use super::sorter::Sorter;
use super::spans::Spans;
use super::{Kind, Record};
use crate::trace::builder::{Builder, Name, Refusal, Request, too_many_blocks};
use crate::trace::{Failure, Fault, limits};
use crate::words::counted;

/// Our peak may differ from the allocator's by one part in this many.
const TOLERANCE: u64 = 200;

pub(super) fn build(
    sorter: &mut Sorter,
    select: impl Fn(Record) -> Option<Record>,
    builder: &mut Builder,
) -> Result<(), Fault> {
    let mut survey = Survey::default();
    sorter.for_each(|packed| -> Result<(), Fault> {
        Ok(select(Record::unpack(packed)).map_or(Ok(()), |record| survey.apply(&record))?)
    })?;
    let Survey { mut inherited, lowest, stream, first_reserved, peak, .. } = survey;
    inherited.extend(lowest.filter(|&bytes| bytes > 0));
    builder.recorded.get_or_insert_default().inherited_blocks = inherited.len();
    builder.reserved(first_reserved.unwrap_or(0));

    let origin =
        if inherited.is_empty() { 0 } else { builder.origins.named(b"Allocated before the log began") };
    let mut unlisted = Unlisted { stream: stream.unwrap_or(0), ..Unlisted::default() };
    inherited.into_iter().rev().try_for_each(|bytes| unlisted.add(bytes, origin, builder))?;
    let mut follower = Follower {
        builder,
        unlisted,
        ledger: Ledger::default(),
        spans: Spans::default(),
        foreign: 0,
        mismatches: 0,
    };
    sorter.for_each(|packed| -> Result<(), Fault> {
        Ok(select(Record::unpack(packed)).map_or(Ok(()), |record| follower.apply(record))?)
    })?;

    let Follower { foreign, mismatches, .. } = follower;
    if foreign > 0 {
        let blocks = counted(foreign, "block");
        builder.warnings.push(format!("left out {blocks} whose totals are those of another allocator"));
    }
    let ours = builder.summary.peak_live_bytes;
    if let Some(theirs) = peak.filter(|&theirs| ours.abs_diff(theirs) > theirs / TOLERANCE) {
        let (ours, theirs) = (format_size(ours), format_size(theirs));
        builder
            .doubt(format!("the log's blocks add up to {ours} at their peak, and its own total to {theirs}"));
    } else if mismatches > 0 {
        builder.warnings.push(format!(
            "the log does not add up at {}, as when rows are missing or repeated, or numbers rounded, so the \
            figures are not exact",
            counted(mismatches, "event")
        ));
    }
    Ok(())
}

/// The first pass, which finds the blocks that were live before the log began.
#[derive(Default)]
struct Survey {
    ledger: Ledger,
    /// Their sizes, in the order that they are freed.
    inherited: Vec<u64>,
    /// The fewest unlisted bytes so far, which outlive the log if they fall no further.
    lowest: Option<u64>,
    stream: Option<u64>,
    first_reserved: Option<u64>,
    /// The highest that the allocator's own total has been.
    peak: Option<u64>,
}

impl Survey {
    fn apply(&mut self, record: &Record) -> Result<(), Refusal> {
        let change = match record.kind {
            Kind::Alloc | Kind::Free => Some(self.ledger.apply(record)?),
            Kind::Fail => None,
            Kind::Step | Kind::Span => return Ok(()),
        };
        match change {
            Some(Change::Foreign) => return Ok(()),
            Some(Change::Unmatched) if self.lowest.is_none() && record.bytes > 0 => {
                self.inherited.push(record.bytes)
            }
            _ => {}
        }
        (self.stream, self.first_reserved) =
            (self.stream.or(Some(record.stream)), self.first_reserved.or(record.reserved));
        if let Some(total) = record.allocated {
            let before_free = if record.kind == Kind::Free { record.bytes } else { 0 };
            self.peak = self.peak.max(Some(total + before_free));
            let unlisted = total.saturating_sub(self.ledger.live_bytes);
            let lowest = self.lowest.get_or_insert(unlisted);
            if unlisted < *lowest {
                self.inherited.push(std::mem::replace(lowest, unlisted) - unlisted);
            }
        }
        if self.inherited.len() > limits::LIVE_BLOCKS { Err(too_many_blocks()) } else { Ok(()) }
    }
}

/// The second pass.
struct Follower<'a> {
    builder: &'a mut Builder,
    ledger: Ledger,
    unlisted: Unlisted,
    spans: Spans,
    foreign: u64,
    /// How many events take an address that is in use, or have a total that the events before them cannot explain.
    mismatches: u64,
}

impl Follower<'_> {
    fn apply(&mut self, record: Record) -> Result<(), Refusal> {
        match record.kind {
            Kind::Span => self.spans.begin(&record),
            Kind::Step => self.builder.mark_step(),
            Kind::Fail => {
                self.follow_totals(&record)?;
                let request = self.request(&record);
                self.builder.fail(
                    request,
                    Failure { held_bytes: record.reserved.unwrap_or(0), ..Failure::default() },
                )?;
            }
            Kind::Alloc | Kind::Free => match self.ledger.apply(&record)? {
                Change::Alloc { block, replaces } => {
                    replaces.map_or(Ok(()), |earlier| self.builder.free(&Name::Number(earlier)))?;
                    self.mismatches += u64::from(replaces.is_some() || self.contradicts(&record));
                    self.follow_totals(&record)?;
                    let request = self.request(&record);
                    self.builder.alloc(Name::Number(block), request)?;
                }
                Change::Free { block } => {
                    self.builder.free(&Name::Number(block))?;
                    self.mismatches += u64::from(self.contradicts(&record));
                    self.follow_totals(&record)?;
                }
                Change::Unmatched if record.allocated.is_none() => {
                    self.unlisted.resize(self.unlisted.bytes.saturating_sub(record.bytes), self.builder)?;
                }
                Change::Unmatched => self.follow_totals(&record)?,
                Change::Foreign => self.foreign += u64::from(record.kind == Kind::Alloc),
            },
        }
        Ok(())
    }

    /// Blocks from before the log can only be freed, so the total lies between the known blocks alone and with those.
    fn contradicts(&self, record: &Record) -> bool {
        let known = self.ledger.live_bytes;
        record.allocated.is_some_and(|total| !(known..=known + self.unlisted.bytes).contains(&total))
    }

    fn follow_totals(&mut self, record: &Record) -> Result<(), Refusal> {
        record.reserved.inspect(|&bytes| self.builder.reserved(bytes));
        let unlisted = record.allocated.map(|total| total.saturating_sub(self.ledger.live_bytes));
        unlisted.map_or(Ok(()), |bytes| self.unlisted.resize(bytes, self.builder))
    }

    fn request(&mut self, record: &Record) -> Request {
        let origin = self.spans.origin(record, &mut self.builder.origins).unwrap_or(record.origin);
        Request::new(record.bytes, Name::Number(record.stream), origin)
    }
}

/// The live blocks that have no row, the next to be freed last.
#[derive(Default)]
struct Unlisted {
    blocks: Vec<u64>,
    bytes: u64,
    stream: u64,
}

impl Unlisted {
    fn resize(&mut self, bytes: u64, builder: &mut Builder) -> Result<(), Refusal> {
        while self.bytes > bytes
            && let Some(last) = self.blocks.pop()
        {
            self.bytes -= last;
            builder.free(&self.next_name())?;
        }
        if self.bytes < bytes {
            let origin = builder.origins.named(b"Missing from the log");
            self.add(bytes - self.bytes, origin, builder)?;
        }
        Ok(())
    }

    fn add(&mut self, bytes: u64, origin: u32, builder: &mut Builder) -> Result<(), Refusal> {
        builder.alloc(self.next_name(), Request::new(bytes, Name::Number(self.stream), origin))?;
        self.blocks.push(bytes);
        self.bytes += bytes;
        Ok(())
    }

    /// They count down, to stay clear of the ledger's numbers.
    fn next_name(&self) -> Name {
        Name::Number(u64::MAX - self.blocks.len() as u64)
    }
}
