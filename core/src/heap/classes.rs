//! Size classes: steps of 8 bytes to 64, of 16 to 512, then eight to an octave.
//!
//! A size that is a multiple of a power of two falls in a class that is one too. Slots are laid out from the
//! aligned end of their slab, so rounding a size up to its alignment is all that alignment takes.

use core::alloc::Layout;

/// How many classes there are.
pub(super) const CLASSES: usize = 116;
/// The size of the last class.
pub(super) const LARGEST_CLASS: usize = 512 << 10;
/// The largest that is cut from a slab. A table gives the class up to here.
pub(super) const LARGEST_SLOT: usize = 16 << 10;

const SIZES: [u32; CLASSES] = {
    let mut sizes = [0; CLASSES];
    let (mut class, mut size) = (0, 0u32);
    while class < CLASSES {
        size += match size {
            0..64 => 8,
            64..512 => 16,
            _ => 1 << (size.ilog2() - 3),
        };
        sizes[class] = size;
        class += 1;
    }
    assert!(size as usize == LARGEST_CLASS);
    sizes
};

/// The class of every 8 bytes. Firmware links only the short table.
const SHORT_TABLE: [u8; 1024 / 8] = table();
const FULL_TABLE: [u8; LARGEST_SLOT / 8] = table();

const fn table<const LEN: usize>() -> [u8; LEN] {
    let mut table = [0; LEN];
    let (mut class, mut entry) = (0, 0);
    while entry < LEN {
        if entry * 8 >= SIZES[class] as usize {
            class += 1;
        }
        table[entry] = class as u8;
        entry += 1;
    }
    table
}

/// One of the first `N` size classes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Class<const N: usize>(u8);

impl<const N: usize> Class<N> {
    /// The slot size of the last of them.
    const LARGEST: usize = SIZES[N - 1] as usize;
    const TABLE: &[u8] = if Self::LARGEST <= 8 * SHORT_TABLE.len() { &SHORT_TABLE } else { &FULL_TABLE };

    /// The class that serves `layout`, unless it is empty or needs a slot above `largest` bytes.
    #[inline(always)]
    pub(super) fn of(layout: Layout, largest: usize) -> Option<Self> {
        Self::of_last_byte(layout.size().wrapping_sub(1) | (layout.align() - 1), largest)
    }

    #[inline(always)]
    pub(super) fn of_last_byte(last: usize, largest: usize) -> Option<Self> {
        if last < largest.min(Self::LARGEST) { Self::TABLE.get(last / 8).copied().map(Self) } else { None }
    }

    /// The class of `size` bytes, above the tables.
    #[inline(always)]
    pub(super) fn of_large(size: usize) -> Option<Self> {
        const AFTER_512: usize = 36;
        let last = Some(size.wrapping_sub(1)).filter(|last| (512..Self::LARGEST).contains(last))?;
        let octave = last.ilog2() as usize;
        Self::from_index(AFTER_512 + 8 * (octave - 9) + (last >> (octave - 3) & 7))
    }

    #[inline(always)]
    pub(super) fn from_index(index: usize) -> Option<Self> {
        (index < N).then_some(Self(index as u8))
    }

    pub(super) fn all() -> impl Iterator<Item = Self> {
        (0..N as u8).map(Self)
    }

    #[inline(always)]
    pub(super) fn index(self) -> usize {
        // SAFETY: `all` and `from_index` stop at `N`, and `of` at the slot size of class `N - 1`.
        unsafe { core::hint::assert_unchecked(usize::from(self.0) < N) };
        self.0.into()
    }

    /// The bytes in each slot.
    #[inline]
    pub(super) fn size(self) -> usize {
        SIZES[self.index()] as usize
    }

    /// How many whole slots `bytes` would hold.
    #[inline]
    pub(super) fn slots_in(self, bytes: usize) -> usize {
        bytes.checked_div(self.size()).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_layout_gets_the_smallest_class_that_holds_and_aligns_it() {
        for align in (0..=17).map(|power| 1 << power) {
            for size in 1..=LARGEST_SLOT + 1 {
                let mut slots = SIZES.iter().filter(|&&slot| slot as usize <= LARGEST_SLOT);
                let wanted = slots.find(|&&slot| slot as usize >= size.next_multiple_of(align));
                let class = Class::<CLASSES>::of(Layout::from_size_align(size, align).unwrap(), usize::MAX);
                assert_eq!(class.map(Class::size), wanted.map(|&slot| slot as usize));
                assert!(class.is_none_or(|class| class.size() % align == 0));
            }
        }
        assert_eq!(Class::<CLASSES>::of(Layout::new::<()>(), usize::MAX), None);
    }

    #[test]
    fn larger_sizes_get_theirs_by_arithmetic() {
        for size in 513..=LARGEST_CLASS + 1 {
            let wanted = SIZES.get(SIZES.partition_point(|&class| (class as usize) < size));
            assert_eq!(Class::<CLASSES>::of_large(size).map(Class::size), wanted.map(|&it| it as usize));
        }
    }
}
