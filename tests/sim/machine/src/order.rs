//! Finding accesses that nothing orders. Races are found as work is queued, at every address of its bytes.

use std::collections::BTreeMap;

use crate::alias::joined;
use crate::capture::Node;
use crate::footprint::{Footprint, Touch};
use crate::queue::{Clock, Work};
use crate::report::Rule;
use crate::state::State;

/// Work that an access is not ordered after: whatever in a footprint lies past a position.
struct Rival<'a> {
    footprint: &'a Footprint,
    after: u64,
    owner: Owner,
}

#[derive(Clone, Copy)]
enum Owner {
    Stream(u64),
    LaunchQueue,
    Branch,
}

impl std::fmt::Display for Owner {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Stream(address) => write!(f, "stream {address:#x}"),
            Self::LaunchQueue => f.write_str("the launch queue"),
            Self::Branch => f.write_str("another branch of the graph"),
        }
    }
}

fn seen(clock: &Clock, stream: u64) -> u64 {
    clock.get(&stream).copied().unwrap_or(0)
}

fn conflict(rivals: &[Rival<'_>], touch: Touch) -> Option<Owner> {
    rivals.iter().find(|rival| rival.footprint.conflicts(touch, rival.after)).map(|rival| rival.owner)
}

impl State {
    /// The streams with unfinished work that `stream`, or else the host, is not ordered after.
    fn rival_streams(&self, stream: Option<u64>) -> Vec<Rival<'_>> {
        let others = self.busy_streams.iter().filter(|&&id| Some(id) != stream);
        let rival = |id: &u64| {
            let (other, after) =
                (&self.streams[id], stream.map_or(0, |own| seen(&self.streams[&own].clock, *id)));
            let (footprint, owner) = (&other.queue.footprint, Owner::Stream(other.address));
            (after < other.queue.end()).then_some(Rival { footprint, after, owner })
        };
        others.filter_map(rival).collect()
    }

    /// As `rival_streams`, with the launch queue, which nothing is ordered after.
    fn rivals(&self, stream: Option<u64>) -> Vec<Rival<'_>> {
        let (mut rivals, hidden) = (self.rival_streams(stream), &self.launch_queue.queue);
        if hidden.len() > 0 {
            rivals.push(Rival { footprint: &hidden.footprint, after: 0, owner: Owner::LaunchQueue });
        }
        rivals
    }

    fn race_with(&self, rivals: &[Rival<'_>], work: Work) -> Option<String> {
        if rivals.is_empty() {
            return None;
        }
        work.touches().find_map(|touch| {
            let mut everywhere = std::iter::once(touch).chain(joined(self.aliases(touch)));
            let (at, owner) = everywhere.find_map(|at| Some((at, conflict(rivals, at)?)))?;
            let place = if at == touch { String::new() } else { format!(", at {:#x}", at.start) };
            Some(format!("{:#x}+{} is not ordered after its use by {owner}{place}", touch.start, touch.len))
        })
    }

    /// Work may overlap itself at one address, as a kernel that runs in place does, but not through two.
    fn race_within(&self, work: Work) -> Option<String> {
        let written = work.touches().find(|touch| touch.writes)?;
        let touches: Vec<_> = work.touches().collect();
        let is_touched = |alias: &Touch| touches.iter().any(|touch| touch.overlaps(alias.start, alias.len));
        let alias = self.aliases(written).into_iter().find(is_touched)?;
        Some(format!(
            "{:#x}+{} is also used by the same work at {:#x}",
            written.start, written.len, alias.start
        ))
    }

    fn report_race(&mut self, race: Option<String>) {
        if let Some(detail) = race {
            self.violation(Rule::Race, &detail);
        }
    }

    /// Reports an address that is going away under unfinished work. Work through an alias does not need it.
    pub(crate) fn check_idle(&mut self, start: u64, len: u64) {
        if let Some(owner) = conflict(&self.rivals(None), Touch::write(start, len)) {
            self.violation(Rule::ReleaseUnderWork, &format!("{start:#x}+{len} is still used by {owner}"));
        }
    }

    /// Reports a race between unfinished work and `work`, which is for `stream` or else acts at once.
    pub(crate) fn check_order(&mut self, work: Work, stream: Option<u64>) {
        self.report_race(self.race_with(&self.rivals(stream), work).or_else(|| self.race_within(work)));
    }

    /// A real launch queue may pass a kernel on at once, so a wait that comes after the launch is too late.
    pub(crate) fn check_launch(&mut self, work: Work, stream: u64) {
        self.report_race(self.race_with(&self.rival_streams(Some(stream)), work));
    }

    /// Reports a race between the branches of a graph. A graph holds addresses, so today's mappings decide.
    pub(crate) fn check_branches(&mut self, nodes: &[Node]) {
        let mut branches = BTreeMap::<u64, Footprint>::new();
        let race = nodes.iter().find_map(|Node { work, point }| {
            let others = branches.iter().filter(|&(&id, _)| id != point.stream);
            let rivals: Vec<_> = others
                .map(|(&id, footprint)| Rival {
                    footprint,
                    after: seen(&point.clock, id),
                    owner: Owner::Branch,
                })
                .collect();
            let race = self.race_with(&rivals, *work);
            let own = branches.entry(point.stream).or_default();
            work.touches().for_each(|touch| own.add(touch, point.position));
            race
        });
        self.report_race(race);
    }
}
