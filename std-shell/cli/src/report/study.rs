//! Runs every allocator over a trace, and keeps a fixed amount about each however long the trace is.

use std::collections::HashMap;
use std::thread;

use couloir::Mode;

use crate::baseline::{Device, Model, Policy};
use crate::driver::{Driver, Stop};
use crate::layout::Layout;
use crate::trace::{Event, Snapshot, Summary, Trace};

/// Points in a curve.
const POINTS: u64 = 900;
/// The smallest device is found to within one page.
const PAGE: u64 = 2 << 20;
/// The most devices, and about the most events, to try below the first device that is found.
const PROBES: u64 = 200;
const PROBE_EVENTS: u64 = 10_000_000;
const HOLDERS: usize = 12;

/// Whose memory a row of the report shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// The real pool, on the dry backend.
    Couloir(Mode),
    /// A model of another allocator.
    Model(Policy),
    /// The allocator that wrote the snapshot.
    Recorded,
}

/// How one allocator did.
#[derive(Debug)]
pub struct Finding {
    /// Which allocator.
    pub subject: Subject,
    /// The most that it held with no limit.
    pub peak_held_bytes: u64,
    /// The most that it held in each stretch of the trace.
    pub held: Vec<u64>,
    /// Its memory when live bytes peak.
    pub layout: Layout,
    /// The smallest device on which it completes. Unknown for [`Subject::Recorded`].
    pub smallest_device: Option<u64>,
}

/// Blocks that are live at the peak and have the same stack or, lacking one, the same size.
#[derive(Clone, Copy, Debug)]
pub struct Holder {
    /// Their stack in the snapshot.
    pub stack: Option<u32>,
    /// How many they are.
    pub blocks: u64,
    /// Their total size.
    pub bytes: u64,
    /// The index of the event that allocated the oldest.
    pub first_event: u64,
}

/// Everything that the report shows.
#[derive(Debug)]
pub struct Study {
    /// The most that was live in each stretch of the trace.
    pub live: Vec<u64>,
    /// couloir's modes, the models, then the recorded allocator if there is one.
    pub findings: Vec<Finding>,
    /// The largest holders, largest first.
    pub holders: Vec<Holder>,
    /// Whether requests were given torch_npu's padding.
    pub npu_padding: bool,
}

impl Study {
    /// Studies a trace. `done` is called as each of [`Study::RUNS`] allocators is finished.
    pub fn new(trace: &Trace, npu_padding: bool, done: &(dyn Fn() + Sync)) -> Result<Self, Stop> {
        let modes = [Mode::Steady, Mode::Tight].map(Subject::Couloir);
        let mut findings = thread::scope(|scope| {
            let run = |subject| move || Bench { trace, subject, npu_padding }.finding().inspect(|_| done());
            let threads: Vec<_> = modes
                .into_iter()
                .chain(Policy::ALL.map(Subject::Model))
                .map(|subject| scope.spawn(run(subject)))
                .collect();
            let results = threads.into_iter().map(|thread| thread.join().expect("a replay panicked"));
            results.collect::<Result<Vec<_>, _>>()
        })?;
        findings.extend(trace.snapshot.as_ref().map(|snapshot| recorded(snapshot, &trace.summary)));
        let (live, holders) = live_and_holders(trace)?;
        Ok(Self { live, findings, holders, npu_padding })
    }

    /// How many allocators are run.
    pub const RUNS: u64 = 2 + Policy::ALL.len() as u64;

    /// The smallest device of an allocator that was run.
    pub fn smallest_device(&self, subject: Subject) -> Option<u64> {
        self.findings.iter().find(|finding| finding.subject == subject)?.smallest_device
    }
}

/// The highest value in each of up to [`POINTS`] stretches of events.
struct Curve {
    points: Vec<u64>,
    events: u64,
}

impl Curve {
    fn new(summary: &Summary) -> Self {
        Self { points: vec![0; summary.events.min(POINTS) as usize], events: summary.events }
    }

    fn raise(&mut self, event: u64, value: u64) {
        let point = (event * self.points.len() as u64 / self.events) as usize;
        self.points[point] = self.points[point].max(value);
    }
}

enum Allocator {
    Pool(Box<Driver>),
    Model(Box<Model>),
}

impl Allocator {
    fn apply(&mut self, event: Event) -> Result<(), Stop> {
        match self {
            Self::Pool(driver) => driver.apply(event),
            Self::Model(model) => {
                model.apply(event).map_err(|_| Stop::OutOfMemory("a model ran out of addresses".into()))
            }
        }
    }

    fn held_bytes(&self) -> u64 {
        match self {
            Self::Pool(driver) => driver.held_bytes(),
            Self::Model(model) => model.held_bytes(),
        }
    }

    fn layout(&self) -> Layout {
        match self {
            Self::Pool(driver) => driver.layout(),
            Self::Model(model) => model.layout(),
        }
    }
}

struct Bench<'a> {
    trace: &'a Trace,
    subject: Subject,
    npu_padding: bool,
}

impl Bench<'_> {
    fn start(&self, limit: Option<u64>) -> Result<Allocator, Stop> {
        let device = Device { limit, npu_padding: self.npu_padding };
        Ok(match self.subject {
            Subject::Couloir(mode) => {
                Allocator::Pool(Box::new(Driver::dry(mode, device, &self.trace.summary)?))
            }
            Subject::Model(policy) => Allocator::Model(Box::new(Model::new(policy, device))),
            Subject::Recorded => unreachable!("the recorded allocator is read, not run"),
        })
    }

    fn finding(&self) -> Result<Finding, Stop> {
        let summary = &self.trace.summary;
        let (mut allocator, mut held, mut layout) =
            (self.start(None)?, Curve::new(summary), Layout::default());
        for (index, event) in (0..).zip(self.trace.events()) {
            allocator.apply(event?)?;
            held.raise(index, allocator.held_bytes());
            if index == summary.peak_event {
                layout = allocator.layout();
            }
        }
        drop(allocator);
        let peak_held_bytes = held.points.iter().copied().max().unwrap_or(0);
        let smallest_device = Some(self.smallest_device()?);
        Ok(Finding { subject: self.subject, peak_held_bytes, held: held.points, layout, smallest_device })
    }

    fn completes(&self, pages: u64) -> Result<bool, Stop> {
        let mut allocator = self.start(Some(pages * PAGE))?;
        match self.trace.events().try_for_each(|event| allocator.apply(event?)) {
            Err(Stop::OutOfMemory(_)) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    fn smallest_device(&self) -> Result<u64, Stop> {
        let too_small = self.trace.summary.peak_live_bytes.div_ceil(PAGE) - 1;
        let (mut fails, mut stride) = (too_small, (too_small / 256).max(1));
        while !self.completes(fails + stride)? {
            fails += stride;
            stride *= 2;
            if stride > u64::MAX / PAGE / 4 {
                return Err(Stop::OutOfMemory("the trace completes on no device".into()));
            }
        }
        let found = self.bisect(fails, fails + stride)?;

        // An allocator can fail on one device and complete on a smaller one, where it releases its cache at a
        // better moment. So try evenly spaced sizes below, as many as the trace's length leaves time for.
        let probes = (PROBE_EVENTS / self.trace.summary.events).clamp(1, PROBES);
        let stride = (found - too_small).div_ceil(probes);
        for pages in (too_small + stride..found).step_by(stride as usize) {
            if self.completes(pages)? {
                return Ok(self.bisect(pages - stride, pages)? * PAGE);
            }
        }
        Ok(found * PAGE)
    }

    /// A number of pages that completes, where one less fails.
    fn bisect(&self, mut fails: u64, mut completes: u64) -> Result<u64, Stop> {
        while completes - fails > 1 {
            let middle = fails.midpoint(completes);
            *(if self.completes(middle)? { &mut completes } else { &mut fails }) = middle;
        }
        Ok(completes)
    }
}

fn recorded(snapshot: &Snapshot, summary: &Summary) -> Finding {
    let (mut held, mut changes, mut reserved) = (Curve::new(summary), snapshot.reserved.iter().peekable(), 0);
    for event in 0..summary.events {
        while let Some(&(_, bytes)) = changes.next_if(|&&(from, _)| from <= event) {
            reserved = bytes;
        }
        held.raise(event, reserved);
    }
    Finding {
        subject: Subject::Recorded,
        peak_held_bytes: snapshot.peak_reserved_bytes,
        held: held.points,
        layout: snapshot.layout.clone(),
        smallest_device: None,
    }
}

fn live_and_holders(trace: &Trace) -> Result<(Vec<u64>, Vec<Holder>), Stop> {
    let mut blocks: Vec<Option<Holder>> = vec![None; trace.summary.slots as usize];
    let (mut curve, mut live, mut allocations, mut holders) = (Curve::new(&trace.summary), 0, 0, Vec::new());
    for (index, event) in (0..).zip(trace.events()) {
        match event? {
            Event::Alloc { slot, bytes, .. } => {
                let stack =
                    trace.snapshot.as_ref().and_then(|snapshot| snapshot.stacks.of_allocation(allocations));
                blocks[slot as usize] = Some(Holder { stack, blocks: 1, bytes, first_event: index });
                live += bytes;
                allocations += 1;
            }
            Event::Free { slot } => live -= blocks[slot as usize].take().map_or(0, |block| block.bytes),
            Event::Use { .. } | Event::Step => {}
        }
        curve.raise(index, live);
        if index == trace.summary.peak_event {
            holders = largest(blocks.iter().flatten());
        }
    }
    Ok((curve.points, holders))
}

fn largest<'a>(blocks: impl Iterator<Item = &'a Holder>) -> Vec<Holder> {
    let mut groups = HashMap::new();
    for block in blocks {
        let group =
            groups.entry(block.stack.ok_or(block.bytes)).or_insert(Holder { blocks: 0, bytes: 0, ..*block });
        group.blocks += 1;
        group.bytes += block.bytes;
        group.first_event = group.first_event.min(block.first_event);
    }
    let mut holders: Vec<Holder> = groups.into_values().collect();
    holders.sort_unstable_by_key(|holder| (std::cmp::Reverse(holder.bytes), holder.first_event));
    holders.truncate(HOLDERS);
    holders
}
