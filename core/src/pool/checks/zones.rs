//! Where a checked block's poison lies, and writing and reading it.

use crate::pool::slow::{Locked, Parts};
use crate::pool::state::{Placing, Record, Slot, State};
use crate::{Backend, Finding, FindingKind, Inspector, Moment, Platform, Range};

/// A NaN as a float of 16, 32 or 64 bits, and -1 as an index.
pub(super) const POISON: u8 = 0xFF;
/// A red zone is this share of its block, within the bounds below, since a kernel that is wrong by a row or a tile is wrong
/// by more in a larger tensor.
const ZONE_SHARE: u64 = 16;
const SHORTEST_ZONE: u64 = 128;
const LONGEST_ZONE: u64 = 4096;
/// Where memory costs only once it is touched, a huge block may be meant to stay nearly empty. Only this much is poisoned.
const MOST_POISON_ON_HOST: u64 = 1 << 30;

/// In a smaller freed block, poison costs less than sealing pages does.
const SMALLEST_SEALED: u64 = 5 << 20;
/// Sealing part of a huge page would split it.
const SEALED_UNIT: u64 = 2 << 20;

/// The red zones of a block of `size` bytes that starts on a multiple of `align`.
pub(super) fn placing(size: u64, align: u64) -> Placing {
    let zone = (size / ZONE_SHARE).clamp(SHORTEST_ZONE, LONGEST_ZONE).next_power_of_two();
    Placing::Between { front: zone.max(align), back: zone }
}

/// The parts of a checked block's node that get poison.
#[derive(Clone, Copy)]
pub(super) struct Zones {
    pub(super) front: Range,
    /// The block, with its tail padding.
    pub(super) body: Range,
    pub(super) back: Range,
    os_page: u64,
}

impl Zones {
    #[inline]
    pub(super) fn of(state: &State, slot: Slot) -> Self {
        let (record, os_page) = (&state.ledger().records[slot], state.properties().os_page);
        let (node, start, end) = (state.node(record.node), record.story.block.addr, record.end);
        let most = if os_page > 0 { MOST_POISON_ON_HOST } else { u64::MAX };
        Self {
            front: Range::between(node.addr.max(start.saturating_sub(LONGEST_ZONE)), start),
            body: Range::new(start, (end - start).min(most)),
            back: Range::between(end, node.end().min(end.saturating_add(2 * LONGEST_ZONE))),
            os_page,
        }
    }

    /// The pages of the body that may be sealed after the free, if any.
    pub(super) fn sealable(self) -> Option<Range> {
        (self.body.len >= SMALLEST_SEALED).then(|| self.body.shrink_to(SEALED_UNIT.max(self.os_page)))?
    }

    /// The block with both red zones, if they touch.
    fn all(self) -> Option<Range> {
        (self.body.end() == self.back.addr).then(|| Range::between(self.front.addr, self.back.end()))
    }

    /// The parts of the body that are poison after the free.
    fn unsealed(self, is_sealed: bool) -> [Range; 2] {
        let sealed = is_sealed.then(|| self.sealable()).flatten().unwrap_or(Range::new(self.body.end(), 0));
        [Range::between(self.body.addr, sealed.addr), Range::between(sealed.end(), self.body.end())]
    }

    /// Seals what it can of a freed block, and poisons the rest. Returns whether each of those was done.
    pub(super) fn close(self, inspector: &dyn Inspector) -> (bool, bool) {
        let is_sealed = self.sealable().is_some_and(|pages| inspector.seal(pages, true));
        (
            is_sealed,
            self.unsealed(is_sealed).iter().all(|&part| part.len == 0 || inspector.fill(part, POISON)),
        )
    }

    /// Fills the red zones, and the block too if it is to be `whole`. Returns whether that worked.
    pub(super) fn fill(self, inspector: &dyn Inspector, whole: bool) -> bool {
        let fill = |range: Range| range.len == 0 || inspector.fill(range, POISON);
        if let Some(all) = self.all().filter(|_| whole) {
            return fill(all);
        }
        fill(self.front) && fill(self.back) && (!whole || fill(self.body))
    }
}

/// Releases the lock, reads the poison that a checked block is known to have, and reports what has changed. The caller is
/// in a slow path. The block itself is read only if it is to be `whole`.
pub(super) fn inspect<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    mut state: Locked<'_, P>,
    slot: Slot,
    whole: bool,
    moment: Moment,
) {
    let Record { has_zones, is_poisoned, is_sealed, end, .. } = state.ledger().records[slot];
    let has_body = whole && is_poisoned;
    let Some(inspector) = pool.platform.inspector().filter(|_| has_zones || has_body) else { return };
    let zones = Zones::of(&state, slot);
    state.begin_reading(slot);
    drop(state);
    let look = |range: Range, kind| (range.len > 0).then(|| Some((kind, changes(inspector, range)?)))?;
    let in_zones =
        || look(zones.back, FindingKind::Overflow).or_else(|| look(zones.front, FindingKind::Underflow));
    let in_body =
        || zones.unsealed(is_sealed).into_iter().find_map(|part| look(part, FindingKind::LateWrite));
    // Each read is a call to the driver, and nearly always one is enough.
    let all = zones.all().filter(|_| has_zones && has_body && !is_sealed);
    let found = if all.is_some_and(|all| changes(inspector, all).is_none()) {
        None
    } else {
        has_zones.then(in_zones).flatten().or_else(|| has_body.then(in_body)?)
    };

    let mut state = pool.lock();
    let now = &mut state.ledger_mut().records[slot];
    // Another thread may have reported it, or grown the block into its red zone.
    let is_new = || (now.has_zones, now.end) == (has_zones, end) && (now.is_poisoned || !has_body);
    let Some((kind, (changed, bytes))) = found.filter(|_| is_new()) else { return state.end_reading(slot) };
    let finding = Finding { kind, changed, bytes, moment, story: now.story };
    (now.has_zones, now.is_poisoned) = (false, false);
    state.end_reading(slot);
    drop(state);
    inspector.report(&finding);
}

/// The range from the first byte that is not poison to the last, and its first bytes.
fn changes(inspector: &dyn Inspector, range: Range) -> Option<(Range, [u8; 8])> {
    let (mut addr, mut found) = (range.addr, None::<(Range, [u8; 8])>);
    let was_read = inspector.read(range, &mut |part| {
        if !is_poison(part) {
            let is_changed = |&byte: &u8| byte != POISON;
            let first = part.iter().position(is_changed).unwrap_or(0);
            let end = addr + part.iter().rposition(is_changed).unwrap_or(0) as u64 + 1;
            let bytes = core::array::from_fn(|index| part.get(first + index).copied().unwrap_or(POISON));
            let (start, bytes) =
                found.map_or((addr + first as u64, bytes), |(so_far, bytes)| (so_far.addr, bytes));
            found = Some((Range::between(start, end), bytes));
        }
        addr += part.len() as u64;
    });
    found.filter(|_| was_read)
}

fn is_poison(bytes: &[u8]) -> bool {
    // With no early exit, the compiler makes vector code of this.
    let (chunks, rest) = bytes.as_chunks();
    let common = chunks.iter().fold(u128::MAX, |all, &chunk| all & u128::from_ne_bytes(chunk));
    common == u128::from_ne_bytes([POISON; 16]) && rest.iter().all(|&byte| byte == POISON)
}
