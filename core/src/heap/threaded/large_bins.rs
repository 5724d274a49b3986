//! The few large blocks that a thread keeps. A length earns its place by being freed twice, so sizes that never recur keep none.

use core::ptr::NonNull;

const PLACES: usize = 4;

#[derive(Clone, Copy)]
struct Place {
    /// 0 in a place that nothing has earned.
    len: usize,
    block: Option<NonNull<u8>>,
}

pub(super) struct LargeBins {
    places: [Place; PLACES],
    /// The lengths that were last freed with no place.
    candidates: [usize; PLACES],
    /// Counts the allocations, so that now and then one takes the slow path and looks at the clock.
    calls: u8,
}

impl LargeBins {
    pub(super) const EMPTY: Self =
        Self { places: [Place { len: 0, block: None }; PLACES], candidates: [0; PLACES], calls: 0 };

    /// For the warm path, which it sometimes declines.
    #[inline]
    pub(super) fn pop(&mut self, len: usize, align: usize) -> Option<NonNull<u8>> {
        self.calls = self.calls.wrapping_add(1);
        (self.calls != 0).then(|| self.take(len, align))?
    }

    #[inline]
    pub(super) fn take(&mut self, len: usize, align: usize) -> Option<NonNull<u8>> {
        let suits = |block: &mut NonNull<u8>| block.addr().get() & (align - 1) == 0;
        self.places.iter_mut().filter(|place| place.len == len).find_map(|place| place.block.take_if(suits))
    }

    /// Keeps a block, of more than 0 bytes, if its length has a vacant place. Returns whether it did.
    #[inline]
    pub(super) fn push(&mut self, block: NonNull<u8>, len: usize) -> bool {
        let vacant = self.places.iter_mut().find(|place| place.len == len && place.block.is_none());
        vacant.map(|place| place.block = Some(block)).is_some()
    }

    /// Notes that a block of `len` bytes has found no place, and may give it the oldest one if all then fit in `room`. The block that
    /// was there is passed to `evict`.
    pub(super) fn widen(&mut self, len: usize, room: usize, evict: impl FnOnce(NonNull<u8>, usize)) {
        let (oldest, has_recurred) = (self.places[0], self.candidates.contains(&len));
        self.candidates.rotate_left(1);
        self.candidates[PLACES - 1] = len;
        if has_recurred && self.granted() - oldest.len + len <= room {
            self.places.rotate_left(1);
            self.places[PLACES - 1] = Place { len, block: None };
            oldest.block.inspect(|&block| evict(block, oldest.len));
        }
    }

    pub(super) fn granted(&self) -> usize {
        self.places.iter().map(|place| place.len).sum()
    }

    pub(super) fn cached_bytes(&self) -> usize {
        self.places.iter().filter(|place| place.block.is_some()).map(|place| place.len).sum()
    }

    /// Takes each block out of its place, with its length.
    pub(super) fn drain(&mut self) -> impl Iterator<Item = (NonNull<u8>, usize)> {
        self.places.iter_mut().filter_map(|place| Some((place.block.take()?, place.len)))
    }
}
