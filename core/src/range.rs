//! Address ranges and checked alignment.

/// Rounds `value` up to a multiple of `align`. `None` if `align` is not a power of two, or on overflow.
#[inline]
#[must_use]
pub const fn round_up(value: u64, align: u64) -> Option<u64> {
    match value.checked_add(align.wrapping_sub(1)) {
        Some(raised) => round_down(raised, align),
        None => None,
    }
}

/// Rounds `value` down to a multiple of `align`. `None` if `align` is not a power of two.
#[inline]
#[must_use]
pub const fn round_down(value: u64, align: u64) -> Option<u64> {
    if align.is_power_of_two() { Some(value & !(align - 1)) } else { None }
}

/// The distance from `addr` up to the next multiple of the power of two `align`.
#[inline]
pub(crate) const fn gap_to(addr: u64, align: u64) -> u64 {
    addr.wrapping_neg() & align.wrapping_sub(1)
}

/// An address and a length, 64 bits wide on every host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Range {
    /// The first address.
    pub addr: u64,
    /// The length in bytes.
    pub len: u64,
}

impl Range {
    /// `len` bytes from `addr`.
    #[inline]
    #[must_use]
    pub const fn new(addr: u64, len: u64) -> Self {
        Self { addr, len }
    }

    /// From `start` up to `end`; empty if `end` is not above `start`.
    #[inline]
    #[must_use]
    pub const fn between(start: u64, end: u64) -> Self {
        Self { addr: start, len: end.saturating_sub(start) }
    }

    /// The address after the last, or `u64::MAX` if there is none.
    #[inline]
    #[must_use]
    pub const fn end(self) -> u64 {
        self.addr.saturating_add(self.len)
    }

    /// Whether `addr` lies inside.
    #[inline]
    #[must_use]
    pub const fn contains(self, addr: u64) -> bool {
        addr >= self.addr && addr - self.addr < self.len
    }

    /// Whether all of `inner` lies inside.
    #[inline]
    #[must_use]
    pub const fn covers(self, inner: Self) -> bool {
        inner.addr >= self.addr && inner.len <= self.len && inner.addr - self.addr <= self.len - inner.len
    }

    /// The whole pages inside. `None` if there are none, or `page` is not a power of two.
    #[must_use]
    pub fn shrink_to(self, page: u64) -> Option<Self> {
        let inner = Self::between(round_up(self.addr, page)?, round_down(self.end(), page)?);
        (inner.len > 0).then_some(inner)
    }

    /// The pages that the range touches. `None` on overflow, or if `page` is not a power of two.
    #[must_use]
    pub fn widen_to(self, page: u64) -> Option<Self> {
        let end = round_up(self.addr.checked_add(self.len)?, page)?;
        Some(Self::between(round_down(self.addr, page)?, end))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_is_checked() {
        assert_eq!(round_up(513, 512), Some(1024));
        assert_eq!(round_up(512, 512), Some(512));
        assert_eq!(round_down(1023, 512), Some(512));
        assert_eq!(round_up(u64::MAX - 510, 512), None);
        assert_eq!(round_up(u64::MAX, 1), Some(u64::MAX));
        for align in [0, 3, 768] {
            assert_eq!((round_up(5, align), round_down(5, align)), (None, None));
        }
    }

    #[test]
    fn ranges_shrink_and_widen_to_pages() {
        let range = Range::between(100, 9000);
        assert_eq!(range.shrink_to(4096), Some(Range::new(4096, 4096)));
        assert_eq!(range.widen_to(4096), Some(Range::new(0, 12288)));
        assert_eq!(Range::between(100, 8191).shrink_to(4096), None);
        assert_eq!(Range::new(u64::MAX - 9, 10).widen_to(4096), None);
    }

    #[test]
    fn containment_does_not_wrap() {
        let top = Range::new(u64::MAX - 9, 10);
        assert!(top.contains(u64::MAX) && !top.contains(0));
        assert!(top.covers(Range::new(u64::MAX, 1)) && !top.covers(Range::new(u64::MAX, 2)));
    }
}
