//! One bit for each page of a reservation.

use core::iter::from_fn;

use crate::table::Table;
use crate::{Range, Refusal, TableSource};

/// A set of pages. Ranges given to it lie inside the reservation, and stand for the pages that they touch.
pub(super) struct PageMap {
    base: u64,
    shift: u32,
    words: Table<u64>,
    /// No page from this address on has ever been present. Most of a reservation lies there.
    high_water: u64,
}

impl PageMap {
    /// An empty set over `range`, which is whole pages.
    pub(super) fn new(range: Range, page: u64, source: &'static dyn TableSource) -> Result<Self, Refusal> {
        let shift = page.trailing_zeros();
        let mut words = Table::new(source);
        words.extend_to(
            usize::try_from((range.len >> shift).div_ceil(64)).map_err(|_| Refusal::TablesFull)?,
            0,
        )?;
        Ok(Self { base: range.addr, shift, words, high_water: range.addr })
    }

    pub(super) fn try_clone(&self) -> Result<Self, Refusal> {
        let mut words = Table::new(self.words.source());
        words.extend_to(self.words.len(), 0)?;
        words.iter_mut().zip(self.words.iter()).for_each(|(copy, word)| *copy = *word);
        Ok(Self { words, ..*self })
    }

    pub(super) fn table_bytes(&self) -> u64 {
        self.words.bytes()
    }

    /// Each word that `range` touches, with a mask of its pages there.
    fn spans(&self, range: Range) -> impl Iterator<Item = (usize, u64)> + use<> {
        let offset = range.addr - self.base;
        let mut page = offset >> self.shift;
        let end = if range.len == 0 { page } else { ((offset + range.len - 1) >> self.shift) + 1 };
        from_fn(move || {
            (page < end).then(|| {
                let count = (end - page).min(64 - page % 64);
                let span = ((page / 64) as usize, !0 >> (64 - count) << (page % 64));
                page += count;
                span
            })
        })
    }

    fn word(&self, index: usize) -> u64 {
        self.words.get(index).copied().unwrap_or(0)
    }

    pub(super) fn set(&mut self, range: Range, present: bool) {
        if present {
            self.high_water = self.high_water.max(range.end());
        }
        for (index, mask) in self.spans(range) {
            if let Some(word) = self.words.get_mut(index) {
                *word = if present { *word | mask } else { *word & !mask };
            }
        }
    }

    /// The bytes in those pages of `range` that are `present`, or that are not.
    pub(super) fn bytes(&self, range: Range, present: bool) -> u64 {
        let flip = if present { 0 } else { !0 };
        let pages =
            self.spans(range).map(|(index, mask)| u64::from(((self.word(index) ^ flip) & mask).count_ones()));
        pages.sum::<u64>() << self.shift
    }

    /// The first address in `range` whose page is `present`, or is not; else the end of `range`.
    pub(super) fn seek(&self, range: Range, present: bool) -> u64 {
        let flip = if present { 0 } else { !0 };
        let searched =
            if present { Range::between(range.addr, range.end().min(self.high_water)) } else { range };
        let found = self.spans(searched).find_map(|(index, mask)| {
            let hits = (self.word(index) ^ flip) & mask;
            (hits != 0).then(|| index as u64 * 64 + u64::from(hits.trailing_zeros()))
        });
        found.map_or(range.end(), |page| (self.base + (page << self.shift)).max(range.addr))
    }

    /// The longest stretches of `range` whose pages are `present`, or are not.
    pub(super) fn runs(&self, range: Range, present: bool) -> impl Iterator<Item = Range> {
        let mut cursor = range.addr;
        from_fn(move || {
            let start = self.seek(Range::between(cursor, range.end()), present);
            cursor = self.seek(Range::between(start, range.end()), !present);
            (start < cursor).then(|| Range::between(start, cursor))
        })
    }
}
