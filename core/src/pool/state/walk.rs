//! Describing a pool to a caller.

use core::iter::{from_fn, once};

use super::State;
use super::node::{DEFERRED, LARGE_ZONE, PIECE, QUARANTINED, SMALL_ZONE, SPARE};
use crate::placement::Role;
use crate::range::gap_to;
use crate::streams::NO_STREAM;
use crate::table::{Id, NIL};
use crate::{Extent, ExtentKind, MemoryKind, Range};

impl State {
    /// Every extent, in address order.
    pub(crate) fn walk(&self) -> impl Iterator<Item = Extent> {
        self.space.nodes_after(NIL).flat_map(|id| {
            let node = &self.space.nodes[id];
            let whole = match (node.role, self.space.region_at(node.addr)) {
                (Role::EDGE, Some(region)) => Some((region.range, ExtentKind::Region)),
                (Role::RETIRED, _) => Some((node.range(), ExtentKind::Retired)),
                (DEFERRED | QUARANTINED, _) => Some((node.range(), ExtentKind::Pending)),
                (PIECE | SPARE, _) => Some((node.range(), ExtentKind::Aliased)),
                (role, _) => role.is_live().then(|| (self.extent_of(id), ExtentKind::Live(self.info(id)))),
            };
            let inner = if node.role.is_live() { self.extent_of(id) } else { node.range() };
            let [front, back] =
                [Range::between(node.addr, inner.addr), Range::between(inner.end(), node.end())]
                    .map(|zone| (zone.len > 0).then_some((zone, ExtentKind::Pending)));
            let parts = whole.is_none().then(|| self.walk_hole(id)).into_iter().flatten();
            let set = if matches!(node.role, Role::EDGE | Role::RETIRED | PIECE | SPARE) {
                None
            } else {
                self.set_of(id)
            };
            [front, whole, back].into_iter().flatten().chain(parts).map(move |(range, kind)| Extent {
                range,
                kind,
                set,
            })
        })
    }

    fn walk_hole(&self, id: Id) -> impl Iterator<Item = (Range, ExtentKind)> {
        let node = &self.space.nodes[id];
        let (mut cursor, end) = (node.addr, node.end());
        let pending = self.pending.obstacles(&self.streams, node.hole().pending, NO_STREAM);
        let mut pending = pending.map(|pending| pending.range()).chain(once(Range::new(end, 0))).peekable();
        from_fn(move || {
            let next = *pending.peek().filter(|_| cursor < end)?;
            let clear = Range::between(cursor, next.addr);
            let (range, kind) = match (clear.len, self.pages.backed_prefix(clear)) {
                (0, _) => (pending.next()?, ExtentKind::Pending),
                (_, 0) => (self.pages.runs(clear, false).next()?, ExtentKind::Unbacked),
                (_, backed) => (Range::new(cursor, backed), ExtentKind::Free),
            };
            cursor = range.end();
            Some((range, kind))
        })
    }

    /// The largest size that can be allocated, given `room` more bytes from the backend.
    pub(crate) fn largest_available(&mut self, room: u64) -> u64 {
        let idle = self.idle_bytes();
        let (space, sizes, properties) = (&self.space, &self.sizes, self.properties());
        if properties.kind == MemoryKind::Fixed {
            return sizes.largest_size_in(space.largest_fit(LARGE_ZONE));
        }
        let holes =
            [SMALL_ZONE, LARGE_ZONE].into_iter().flat_map(|zone| space.holes_falling(zone, 0, 4).take(4));
        let in_place = holes.map(|id| {
            // A block that is not packed starts on a page.
            let (addr, backed) = (space.nodes[id].addr, space.nodes[id].hole().backed);
            let aligned = backed.saturating_sub(gap_to(addr, sizes.backend_page_size()));
            sizes.largest_size_in(backed).min(sizes.largest_packed()).max(sizes.largest_size_in(aligned))
        });
        let region = properties.largest_region - (properties.page_size - sizes.backend_page_size());
        let in_pages = room.saturating_add(idle).min(region) & !(properties.page_size - 1);
        in_place.fold(sizes.largest_size_in(in_pages), u64::max)
    }
}
