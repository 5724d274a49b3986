//! What a pool has seen of how its memory is used, from which it decides on huge pages and on decay.

use crate::Range;

/// A page is used densely if this many quarters of it have been touched.
const DENSE_QUARTERS: u64 = 3;
/// What is made huge on the strength of one dense page is at most this share of the pool, and this many bytes. That is
/// the most that a wrong guess can cost.
const CREDIT_SHARE: u64 = 4;
const MOST_CREDIT: u64 = 64 << 20;
/// Free bytes inside used pages are worth a pass over the holes from this share of the live bytes on, and this many.
const PURGED_SHARE: u64 = 16;
const DOUBT: u8 = 1;
const LEAST_PURGED: u64 = 1 << 20;

/// Decides which of a zone's new pages are huge.
///
/// A huge page is all resident once it is touched, so it cannot show how densely it is used. The zone therefore maps an
/// ordinary page as a *probe*. A dense probe earns a credit of huge pages, twice as large each time, and two sparse ones
/// start that over. After one that has stayed sparse it takes several dense ones in a row, so mixed use earns nothing.
#[derive(Clone, Copy)]
pub(crate) struct HugePages {
    /// The latest first. That one may not have been written to yet, or a block may cover only part of it so far.
    probes: [Option<u64>; 2],
    credit: u64,
    last_credit: u64,
    /// The dense probes that are yet to earn nothing.
    doubt: u8,
}

impl HugePages {
    pub(crate) const NONE_EARNED: Self = Self { probes: [None; 2], credit: 0, last_credit: 0, doubt: 0 };

    /// The addresses of the pages to look at, if the credit is spent.
    pub(crate) fn probes_due(&self) -> Option<[Option<u64>; 2]> {
        (self.credit == 0).then_some(self.probes)
    }

    pub(crate) fn is_dense(resident: u64, page: u64) -> bool {
        resident >= page / 4 * DENSE_QUARTERS
    }

    /// Takes note of the probe that was `dense`, if any. Each earns only once.
    pub(crate) fn judge(&mut self, dense: Option<u64>, page: u64, held: u64) {
        // The older is looked at first.
        if self.probes[1].is_some() && dense != self.probes[1] {
            self.doubt = DOUBT;
        }
        if dense.is_some() && self.doubt > 0 {
            (self.doubt, self.probes) =
                (self.doubt - 1, self.probes.map(|probe| probe.filter(|_| probe != dense)));
        } else if dense.is_some() {
            let most = (held / CREDIT_SHARE).min(MOST_CREDIT) & !(page - 1);
            self.probes = self.probes.map(|probe| probe.filter(|_| probe != dense));
            self.credit = (2 * self.last_credit).max(2 * page).min(most);
            self.last_credit = self.credit;
        } else if self.probes.iter().all(Option::is_some) {
            self.last_credit = 0;
        }
    }

    /// The part of these new pages that is to be huge.
    pub(crate) fn spend(&mut self, new: Range, page: u64) -> Range {
        let huge = Range::new(new.addr, self.credit.min(new.len));
        self.credit -= huge.len;
        if huge.len < new.len {
            // The ends of a block are the parts most likely to be touched, or to be left alone.
            let middle = huge.end() + (((new.len - huge.len) / 2) & !(page - 1));
            self.probes = [Some(middle), self.probes[0].or(self.probes[1])];
        }
        huge
    }
}

/// Tells which free memory has gone unused for a whole period.
pub(crate) struct Decay {
    /// The pool's counter has the peak of this period alone, so that the warm path keeps no second one.
    earlier_peak_block_bytes: u64,
    /// The fewest free bytes in used pages since those were last purged. So many of them cannot be resident.
    purged: u64,
}

impl Decay {
    pub(crate) const NEW: Self = Self { earlier_peak_block_bytes: 0, purged: 0 };

    pub(super) fn earlier_peak(&self) -> u64 {
        self.earlier_peak_block_bytes
    }

    pub(super) fn end_period(&mut self, peak_block_bytes: u64) {
        self.earlier_peak_block_bytes = self.earlier_peak_block_bytes.max(peak_block_bytes);
    }

    pub(super) fn reset_peak(&mut self) {
        self.earlier_peak_block_bytes = 0;
    }

    /// Whether to purge, if `unused` bytes in used pages stayed free through the period, beside `blocks` live ones.
    pub(crate) fn is_purge_due(&mut self, unused: u64, blocks: u64) -> bool {
        self.purged = self.purged.min(unused);
        unused - self.purged > LEAST_PURGED.max(blocks / PURGED_SHARE)
    }

    pub(crate) fn note_purge(&mut self, free: u64) {
        self.purged = free;
    }
}
