//! Runs every allocator over a trace, and keeps a fixed amount about each however long the trace is.

use std::thread;

use couloir::Mode;

use super::search::{PAGE, Trial, WhenFull, smallest_device};
use crate::allocator::Allocator;
use crate::baseline::{Device, Policy};
use crate::layout::Layout;
use crate::replay::Stop;
use crate::trace::{Event, Evidence, Occupancy, Recorded, Summary, Trace};

/// Points in a curve.
const POINTS: u64 = 900;
/// Events between reports of progress.
const STRIDE: u64 = 1 << 14;
/// About how many times an allocator goes through a long trace.
const PASSES: u64 = 5;
/// Whose memory a row of the report shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// The real pool, on the dry backend.
    Couloir(Mode),
    /// A model of another allocator.
    Model(Policy),
    /// The allocator that the file is from.
    Recorded,
}

impl Subject {
    /// Those that a study runs: couloir's modes, then the models.
    pub fn replayed() -> impl Iterator<Item = Self> {
        [Mode::Steady, Mode::Tight].map(Self::Couloir).into_iter().chain(Policy::ALL.map(Self::Model))
    }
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
    /// Its memory when live bytes peak, where that is known.
    pub layout: Option<Layout>,
    /// The smallest device on which it completes. Unknown for [`Subject::Recorded`].
    pub smallest_device: Option<u64>,
    /// Whether it is known to fail on one page less.
    pub is_exact: bool,
}

/// How the allocators compare.
#[derive(Debug)]
pub struct Study {
    /// The most that was live in each stretch of the trace.
    pub live: Vec<u64>,
    /// couloir's modes, the models, then the recorded allocator if there is one.
    pub findings: Vec<Finding>,
    /// Whether requests were given torch_npu's padding.
    pub npu_padding: bool,
}

impl Study {
    /// Studies a trace. The numbers that `progress` gets add up to [`Study::work`].
    pub fn new(trace: &Trace, npu_padding: bool, progress: &(dyn Fn(u64) + Sync)) -> Result<Self, Stop> {
        // One moment's blocks, packed anew, say nothing of what a run needs.
        let is_replayable = trace.evidence != Evidence::FinalState || trace.failure.is_some();
        let mut findings = thread::scope(|scope| {
            let run = |subject| {
                move || {
                    Bench { trace, subject, npu_padding, progress, work_left: PASSES * trace.summary.events }
                        .finding()
                }
            };
            let threads: Vec<_> = Subject::replayed()
                .filter(|_| is_replayable)
                .map(|subject| scope.spawn(run(subject)))
                .collect();
            let results = threads.into_iter().map(|thread| thread.join().expect("a replay panicked"));
            results.collect::<Result<Vec<_>, _>>()
        })?;
        let real = trace.recorded.as_ref().filter(|recorded| recorded.peak_reserved_bytes > 0);
        findings.extend(real.map(|real| recorded(real, &trace.summary)));
        Ok(Self { live: live(trace)?, findings, npu_padding })
    }

    /// How much there is to do, for a progress bar.
    pub fn work(trace: &Trace) -> u64 {
        Subject::replayed().count() as u64 * PASSES * trace.summary.events
    }

    pub(super) fn has_replays(&self) -> bool {
        self.findings.iter().any(|finding| finding.subject != Subject::Recorded)
    }

    /// How an allocator did, if it was run.
    pub fn finding(&self, subject: Subject) -> Option<&Finding> {
        self.findings.iter().find(|finding| finding.subject == subject)
    }

    /// The smallest device of an allocator that was run.
    pub fn smallest_device(&self, subject: Subject) -> Option<u64> {
        self.finding(subject)?.smallest_device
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

struct Bench<'a> {
    trace: &'a Trace,
    subject: Subject,
    npu_padding: bool,
    progress: &'a (dyn Fn(u64) + Sync),
    /// The part of its share of [`Study::work`] that it has not yet reported.
    work_left: u64,
}

impl Bench<'_> {
    fn finding(mut self) -> Result<Finding, Stop> {
        let summary = &self.trace.summary;
        let (mut held, mut layout) = (Curve::new(summary), None);
        let mut allocator = self.start(None)?;
        for (index, event) in (0..).zip(self.trace.events()) {
            if !allocator.apply(event?)? {
                return Err(no_device());
            }
            held.raise(index, allocator.held_bytes());
            if index == summary.peak_event {
                layout = Some(allocator.layout());
            }
            self.count(index);
        }
        let peak_held_bytes = held.points.iter().copied().max().unwrap_or(0);
        drop(allocator);
        let bracket =
            smallest_device(summary, peak_held_bytes, |limit, when_full| self.replay(limit, when_full))?;
        (self.progress)(self.work_left);
        Ok(Finding {
            subject: self.subject,
            peak_held_bytes,
            held: held.points,
            layout,
            smallest_device: Some(bracket.completes),
            is_exact: bracket.is_tight(),
        })
    }

    fn start(&self, limit: Option<u64>) -> Result<Allocator, Stop> {
        let device = Device { limit, npu_padding: self.npu_padding };
        match self.subject {
            Subject::Couloir(mode) => Allocator::pool(mode, device, &self.trace.summary),
            Subject::Model(policy) => Ok(Allocator::model(policy, device)),
            Subject::Recorded => unreachable!("the recorded allocator is read, not run"),
        }
    }

    fn replay(&mut self, mut limit: u64, when_full: WhenFull) -> Result<Trial, Stop> {
        let mut allocator = self.start(Some(limit))?;
        for (index, event) in (0..).zip(self.trace.events()) {
            let event = event?;
            if !allocator.apply(event)? {
                match when_full {
                    WhenFull::Stop => {
                        return Ok(Trial { completes: false, cost: allocator.cost(index), limit });
                    }
                    WhenFull::Grow => limit = grow(&mut allocator, event, limit)?,
                }
            }
            self.count(index);
        }
        Ok(Trial { completes: true, cost: allocator.cost(self.trace.summary.events), limit })
    }

    /// Reports progress. A search that takes longer than most slows the bar down, and does not fill it.
    #[inline]
    fn count(&mut self, index: u64) {
        if index % STRIDE == STRIDE - 1 {
            let work = STRIDE.min(self.work_left * STRIDE / (2 * self.trace.summary.events));
            self.work_left -= work;
            (self.progress)(work);
        }
    }
}

/// Raises the `limit` until an event that failed succeeds, and returns the new one.
#[cold]
fn grow(allocator: &mut Allocator, event: Event, limit: u64) -> Result<u64, Stop> {
    for more in (0..32).map(|doublings| PAGE << doublings) {
        allocator.set_limit(limit + more);
        if allocator.apply(event)? {
            let enough = allocator.held_bytes().next_multiple_of(PAGE).max(limit + PAGE);
            allocator.set_limit(enough);
            return Ok(enough);
        }
    }
    Err(no_device())
}

fn no_device() -> Stop {
    Stop::OutOfMemory("the trace completes on no device".into())
}

fn recorded(real: &Recorded, summary: &Summary) -> Finding {
    let (mut held, mut changes, mut reserved) = (Curve::new(summary), real.reserved.iter().peekable(), 0);
    for event in 0..summary.events {
        while let Some(&(_, bytes)) = changes.next_if(|&&(from, _)| from <= event) {
            reserved = bytes;
        }
        held.raise(event, reserved);
    }
    Finding {
        subject: Subject::Recorded,
        peak_held_bytes: real.peak_reserved_bytes,
        held: held.points,
        layout: real.layout.clone(),
        smallest_device: None,
        is_exact: true,
    }
}

fn live(trace: &Trace) -> Result<Vec<u64>, Stop> {
    let (mut curve, mut occupancy) = (Curve::new(&trace.summary), Occupancy::default());
    for (index, event) in (0..).zip(trace.events()) {
        occupancy.apply(event?);
        curve.raise(index, occupancy.total());
    }
    Ok(curve.points)
}
