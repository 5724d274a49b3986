//! Size classes, and the bitmap that finds the next class with a hole in constant time.

use crate::table::{Id, NIL};

/// Sixteen classes to an octave, so the sizes in a class differ by less than 6.25%.
const STEP_BITS: u32 = 4;
/// Enough for 2^35 units. The last class also takes everything larger.
pub(super) const CLASSES: usize = 512;
const WORD: usize = usize::BITS as usize;
const WORDS: usize = CLASSES / WORD;

/// The class of a size in units, rounding down. Below 32 units each size has its own.
#[inline]
pub(crate) fn class_of(units: u64) -> usize {
    let dropped = u64::BITS - 1 - STEP_BITS - (units | 1 << STEP_BITS).leading_zeros();
    (((dropped as usize) << STEP_BITS) + (units >> dropped) as usize).min(CLASSES - 1)
}

/// The first hole of each class.
#[derive(Clone, Copy)]
pub(super) struct Bins {
    /// Bit `w` is set if and only if `occupied[w]` is not zero.
    summary: usize,
    /// A class's bit is set if and only if its head is not `NIL`.
    occupied: [usize; WORDS],
    heads: [Id; CLASSES],
}

impl Bins {
    pub(super) const EMPTY: Self = Self { summary: 0, occupied: [0; WORDS], heads: [NIL; CLASSES] };

    #[inline]
    pub(super) fn head(&self, class: usize) -> Id {
        self.heads[class % CLASSES]
    }

    /// Puts a hole first in its class, and returns the one that was.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn push(&mut self, class: usize, hole: Id) -> Id {
        let class = class % CLASSES;
        self.occupied[class / WORD] |= 1 << (class % WORD);
        self.summary |= 1 << (class / WORD);
        core::mem::replace(&mut self.heads[class], hole)
    }

    /// Replaces the first hole of a class with the one after it.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn pop(&mut self, class: usize, next: Id) {
        let class = class % CLASSES;
        self.heads[class] = next;
        if next == NIL {
            let word = &mut self.occupied[class / WORD];
            *word ^= 1 << (class % WORD);
            self.summary ^= usize::from(*word == 0) << (class / WORD);
        }
    }

    /// The lowest class at or above `class` that has a hole.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn at_or_above(&self, class: usize) -> Option<usize> {
        let here = self.occupied.get(class / WORD)? >> (class % WORD);
        if here != 0 {
            return Some(class + here.trailing_zeros() as usize);
        }
        let word = (self.summary & (!1 << (class / WORD))).trailing_zeros() as usize;
        Some(word * WORD + self.occupied.get(word)?.trailing_zeros() as usize)
    }

    /// The highest class below `class` that has a hole.
    pub(super) fn below(&self, class: usize) -> Option<usize> {
        let here = self.occupied.get(class / WORD).map_or(0, |word| word & !(!0 << (class % WORD)));
        if let Some(bit) = here.checked_ilog2() {
            return Some(class / WORD * WORD + bit as usize);
        }
        let word = (self.summary & !(!0 << (class / WORD))).checked_ilog2()? as usize;
        Some(word * WORD + self.occupied.get(word)?.checked_ilog2()? as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_rise_one_at_a_time_and_stay_narrow() {
        let mut first_of_class = 1;
        for units in 2..200_000 {
            match class_of(units) - class_of(units - 1) {
                0 => assert!((units - first_of_class) * 16 < first_of_class),
                1 => first_of_class = units,
                jump => panic!("jump of {jump} at {units}"),
            }
        }
        assert_eq!(class_of(u64::MAX), CLASSES - 1);
    }

    #[test]
    fn the_bitmap_finds_neighbouring_classes() {
        let classes = [0, 31, 32, 200, CLASSES - 1];
        let mut bins = Bins::EMPTY;
        for class in classes {
            bins.push(class, 7);
        }
        bins.push(100, 7);
        bins.pop(100, NIL);
        for probe in 0..=CLASSES {
            assert_eq!(bins.at_or_above(probe), classes.into_iter().find(|&class| class >= probe));
            assert_eq!(bins.below(probe), classes.into_iter().rfind(|&class| class < probe));
        }
    }
}
