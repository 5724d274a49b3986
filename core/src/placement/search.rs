//! Choosing a hole, and going through holes by size.

use core::iter::successors;

use super::bins::CLASSES;
use super::node::{Node, NodeData, Zone};
use super::space::Space;
use crate::table::{Id, NIL};

/// Holes compared within one class.
const HOLES_PER_CLASS: usize = 4;
/// Classes tried before a bounded search gives up.
const CLASSES_TRIED: usize = 8;

impl<D: NodeData> Space<D> {
    /// Nearly the smallest hole of at least `len` bytes that `accept` takes, the lowest on ties, in bounded time.
    ///
    /// It starts in the request's own class. Rounding up to the next, as TLSF does, would miss the hole that a
    /// block of the same size has just left.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(crate) fn best_fit(&self, zone: Zone, len: u64, accept: impl Fn(&Node<D>) -> bool) -> Option<Id> {
        let bins = self.zones.get(usize::from(zone))?;
        let mut class = self.class_of(len);
        for _ in 0..CLASSES_TRIED {
            class = bins.at_or_above(class)?;
            let mut id = bins.head(class);
            let mut best: Option<(Id, &Node<D>)> = None;
            for _ in 0..HOLES_PER_CLASS {
                let hole = &self.nodes[id];
                let is_better = |(_, best): (Id, &Node<D>)| (hole.len, hole.addr) < (best.len, best.addr);
                if hole.len >= len && best.is_none_or(is_better) && accept(hole) {
                    best = Some((id, hole));
                }
                id = hole.link;
                if id == NIL {
                    break;
                }
            }
            if let Some((best, _)) = best {
                return Some(best);
            }
            class += 1;
        }
        None
    }

    /// The largest length for which [`Space::best_fit`] finds a hole, in bounded time.
    pub(crate) fn largest_fit(&self, zone: Zone) -> u64 {
        let bins = self.zones.get(usize::from(zone));
        let head = bins.and_then(|bins| Some(bins.head(bins.below(CLASSES)?))).unwrap_or(NIL);
        self.chain(head).take(HOLES_PER_CLASS).map(|id| self.nodes[id].len).max().unwrap_or(0)
    }

    /// The holes of at least `len` bytes, from the smallest class up, among the first `per_class` of each.
    pub(crate) fn holes_rising(&self, zone: Zone, len: u64, per_class: usize) -> impl Iterator<Item = Id> {
        let heads = self.zones.get(usize::from(zone)).into_iter().flat_map(move |bins| {
            successors(bins.at_or_above(self.class_of(len)), |class| bins.at_or_above(class + 1))
                .map(|class| bins.head(class))
        });
        heads
            .flat_map(move |head| self.chain(head).take(per_class))
            .filter(move |&id| self.nodes[id].len >= len)
    }

    /// The holes of at least `len` bytes, from the largest class down, likewise.
    pub(crate) fn holes_falling(&self, zone: Zone, len: u64, per_class: usize) -> impl Iterator<Item = Id> {
        let heads = self.zones.get(usize::from(zone)).into_iter().flat_map(move |bins| {
            successors(bins.below(CLASSES), |&class| bins.below(class))
                .take_while(move |&class| class >= self.class_of(len))
                .map(|class| bins.head(class))
        });
        heads
            .flat_map(move |head| self.chain(head).take(per_class))
            .filter(move |&id| self.nodes[id].len >= len)
    }
}
