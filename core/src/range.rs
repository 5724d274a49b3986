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
