//! Describing the state to a caller.

use core::iter::{from_fn, once};

use super::{LARGE_ZONE, SMALL_ZONE, State};
use crate::placement::Role;
use crate::streams::NO_STREAM;
use crate::table::{Id, NIL};
use crate::{BlockInfo, Extent, ExtentKind, MemoryKind, Range};

impl State {
    pub(crate) fn info(&self, id: Id) -> BlockInfo {
        let node = &self.space.nodes[id];
        BlockInfo {
            block: self.space.handle(id),
            size: node.extra.tenant().size,
            stream: (node.slot() != NO_STREAM).then(|| self.timeline.lanes.get(node.slot()).stream).flatten(),
            tag: node.tag(),
            addressed: node.role == Role::LISTED,
        }
    }

    /// Every extent, in address order.
    pub(crate) fn walk(&self) -> impl Iterator<Item = Extent> {
        self.space.nodes_after(NIL).flat_map(|id| {
            let node = &self.space.nodes[id];
            let whole = match (node.role, self.space.region_at(node.addr)) {
                (Role::EDGE, Some(region)) => Some((region.range, ExtentKind::Region)),
                (Role::DEFERRED, _) => Some((node.range(), ExtentKind::Pending)),
                (role, _) => role.is_live().then(|| (node.range(), ExtentKind::Live(self.info(id)))),
            };
            let parts = whole.is_none().then(|| self.walk_hole(id)).into_iter().flatten();
            whole.into_iter().chain(parts).map(|(range, kind)| Extent { range, kind })
        })
    }

    fn walk_hole(&self, id: Id) -> impl Iterator<Item = (Range, ExtentKind)> {
        let node = &self.space.nodes[id];
        let (mut cursor, end) = (node.addr, node.end());
        let pending = self.timeline.obstacles(node.extra.hole().marks.first, NO_STREAM);
        let mut pending = pending
            .map(|mark| Range::between(mark.start, mark.end))
            .chain(once(Range::new(end, 0)))
            .peekable();
        from_fn(move || {
            let next = *pending.peek().filter(|_| cursor < end)?;
            let clear = Range::between(cursor, next.addr);
            let (range, kind) = match (clear.len, self.backed_prefix(clear)) {
                (0, _) => (pending.next()?, ExtentKind::Pending),
                (_, 0) => (self.first_gap(clear)?, ExtentKind::Unbacked),
                (_, backed) => (Range::new(cursor, backed), ExtentKind::Free),
            };
            cursor = range.end();
            Some((range, kind))
        })
    }

    /// The largest size that can be allocated, given `room` more bytes from the backend.
    pub(crate) fn largest_available(&self, room: u64) -> u64 {
        let len = match self.properties.kind {
            MemoryKind::Fixed => self.space.largest_fit(LARGE_ZONE),
            _ => {
                let holes = [SMALL_ZONE, LARGE_ZONE]
                    .into_iter()
                    .flat_map(|zone| self.space.holes_falling(zone, 0).take(4));
                let in_place = holes.map(|id| self.space.nodes[id].extra.hole().backed).max().unwrap_or(0);
                let region = self.properties.largest_region - self.page_slack;
                in_place.max(room.saturating_add(self.stats.idle_bytes).min(region) & !(self.page() - 1))
            }
        };
        len.saturating_sub(self.properties.tail_padding)
    }
}
