//! Finds the smallest device on which a trace completes, in a bounded number of replays.

use crate::replay::Stop;
use crate::trace::Summary;

/// Devices are whole pages.
pub const PAGE: u64 = 2 << 20;
/// Once a device that completes is known, the search goes on until its replays have cost this much: about 16 of a
/// trace with 250,000 events.
const BUDGET: u64 = 4_000_000;
/// On a trace with more events than this, a device that is within this share of one that fails is near enough.
const LONG_TRACE: u64 = 250_000;
const NEAR_SHARE: u64 = 1024;
/// The most devices to try below the first one that is found.
const PROBES: u64 = 200;

/// What a replay does when it runs out of memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WhenFull {
    /// It gives up.
    Stop,
    /// It makes the device just large enough, and goes on.
    Grow,
}

/// How a replay went.
pub struct Trial {
    /// Whether it reached the end.
    pub completes: bool,
    /// The work that it took, where an ordinary event is 1.
    pub cost: u64,
    /// The size of the device at the end.
    pub limit: u64,
}

/// Two devices, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bracket {
    /// The trace does not complete on this one.
    pub fails: u64,
    /// It does on this one, which is a page larger unless the search stopped early.
    pub completes: u64,
}

impl Bracket {
    /// Whether they are one page apart.
    pub fn is_tight(self) -> bool {
        self.completes - self.fails == PAGE
    }
}

/// `replay` runs the trace on a device of a given size, and `roomy` is what the allocator holds with no limit.
pub fn smallest_device(
    summary: &Summary,
    roomy: u64,
    replay: impl FnMut(u64, WhenFull) -> Result<Trial, Stop>,
) -> Result<Bracket, Stop> {
    let (too_small, is_long) = ((summary.peak_live_bytes - 1) / PAGE * PAGE, summary.events > LONG_TRACE);
    let near_enough = if is_long { PAGE.max(too_small / NEAR_SHARE) } else { PAGE };
    let mut search = Search { replay, near_enough, spent: 0, failures: Vec::new() };
    let roomy = roomy.next_multiple_of(PAGE);
    // An allocator that wastes little anyway needs no estimate.
    let start = if roomy - too_small <= too_small / 32 { roomy } else { too_small + PAGE };
    let first = search.climb(Bracket { fails: too_small, completes: start }, roomy)?;
    let found = search.bisect(first, BUDGET)?;
    if is_long {
        return Ok(found);
    }

    // An allocator can fail on one device and complete on a smaller one, where it releases its cache at a
    // better moment. So try evenly spaced sizes below, as many as the budget has room for.
    let cost = search
        .failures
        .iter()
        .sum::<u64>()
        .checked_div(search.failures.len() as u64)
        .unwrap_or(summary.events);
    let probes = (BUDGET.saturating_sub(search.spent) / cost.max(1)).clamp(1, PROBES);
    let stride = ((found.completes - too_small) / PAGE).div_ceil(probes) * PAGE;
    for limit in (too_small + stride..found.fails).step_by(stride as usize) {
        if search.spent < BUDGET && search.completes(limit)? {
            return search.bisect(Bracket { fails: limit - stride, completes: limit }, BUDGET * 3 / 2);
        }
    }
    Ok(found)
}

struct Search<F> {
    replay: F,
    /// The width of a bracket that need not be halved.
    near_enough: u64,
    /// The cost of all replays so far, and that of each one that stopped early.
    spent: u64,
    failures: Vec<u64>,
}

impl<F: FnMut(u64, WhenFull) -> Result<Trial, Stop>> Search<F> {
    /// A device that grows when it must ends near the answer. That is tried in its turn, with a little more, until one
    /// does not have to grow. A `roomy` one refuses nothing, so it needs no trial.
    fn climb(&mut self, mut bracket: Bracket, roomy: u64) -> Result<Bracket, Stop> {
        let mut margin = bracket.fails / 1024;
        while bracket.completes < roomy {
            let Trial { cost, limit, .. } = (self.replay)(bracket.completes, WhenFull::Grow)?;
            self.spent += cost;
            if limit == bracket.completes {
                return Ok(bracket);
            }
            bracket =
                Bracket { fails: bracket.completes, completes: (limit + margin).next_multiple_of(PAGE) };
            margin = (4 * margin).max(PAGE);
        }
        Ok(Bracket { completes: roomy, ..bracket })
    }

    fn bisect(&mut self, mut bracket: Bracket, budget: u64) -> Result<Bracket, Stop> {
        while bracket.completes - bracket.fails > self.near_enough && self.spent < budget {
            let middle = bracket.fails.midpoint(bracket.completes) / PAGE * PAGE;
            *(if self.completes(middle)? { &mut bracket.completes } else { &mut bracket.fails }) = middle;
        }
        Ok(bracket)
    }

    fn completes(&mut self, limit: u64) -> Result<bool, Stop> {
        let Trial { completes, cost, .. } = (self.replay)(limit, WhenFull::Stop)?;
        self.spent += cost;
        self.failures.extend((!completes).then_some(cost));
        Ok(completes)
    }
}
