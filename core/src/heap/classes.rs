//! The size classes of slabs: steps of 8 bytes to 64, of 16 to 512, of 64 to 1,024, then four to an octave.
//!
//! A size that is a multiple of a power of two falls in a class that is one too. Slots are laid out from the
//! aligned end of their slab, so rounding a size up to its alignment is all that alignment takes.

use core::alloc::Layout;

/// How many classes there are.
pub(super) const CLASSES: usize = 68;
/// The slot size of the last class.
pub(super) const LARGEST_SLOT: usize = 64 << 10;

/// Up to here the look-up table has an entry for every 8 bytes, and beyond for every 128.
const FINE: usize = 1024;

const SIZES: [u32; CLASSES] = {
    let mut sizes = [0; CLASSES];
    let (mut class, mut size) = (0, 0u32);
    while class < CLASSES {
        size += match size {
            0..64 => 8,
            64..512 => 16,
            512..1024 => 64,
            _ => 1 << (size.ilog2() - 2),
        };
        sizes[class] = size;
        class += 1;
    }
    assert!(size as usize == LARGEST_SLOT);
    sizes
};

const BY_SIZE: [u8; entry(LARGEST_SLOT)] = {
    let mut table = [0; entry(LARGEST_SLOT)];
    let (mut class, mut last) = (0, 0);
    while last < LARGEST_SLOT {
        if last >= SIZES[class] as usize {
            class += 1;
        }
        table[entry(last)] = class as u8;
        last += 8;
    }
    table
};

#[inline(always)]
const fn entry(last: usize) -> usize {
    let (shift, skipped) = if last < FINE { (3, 0) } else { (7, (FINE >> 3) - (FINE >> 7)) };
    (last >> shift) + skipped
}

/// One of the first `N` size classes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Class<const N: usize>(u8);

impl<const N: usize> Class<N> {
    /// The slot size of the last of them.
    pub(super) const LARGEST: usize = SIZES[N - 1] as usize;

    /// The class that serves `layout`, unless it is empty or needs a slot above `largest` bytes.
    #[inline(always)]
    pub(super) fn of(layout: Layout, largest: usize) -> Option<Self> {
        let last = layout.size().wrapping_sub(1) | (layout.align() - 1);
        if last < largest.min(Self::LARGEST) { BY_SIZE.get(entry(last)).copied().map(Self) } else { None }
    }

    pub(super) fn all() -> impl Iterator<Item = Self> {
        (0..N as u8).map(Self)
    }

    #[inline(always)]
    pub(super) fn index(self) -> usize {
        // SAFETY: `all` stops at `N`, and `of` at the slot size of class `N - 1`.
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
                let wanted = SIZES.iter().find(|&&slot| slot as usize >= size.next_multiple_of(align));
                let class = Class::<CLASSES>::of(Layout::from_size_align(size, align).unwrap(), usize::MAX);
                assert_eq!(class.map(Class::size), wanted.map(|&slot| slot as usize));
                assert!(class.is_none_or(|class| class.size() % align == 0));
            }
        }
        assert_eq!(Class::<CLASSES>::of(Layout::new::<()>(), usize::MAX), None);
    }
}
