//! Checking the memory types that callers name.

use couloir_core::Refusal;

use super::types::{KNOWN, MemStorageType, MemType};
use super::{Error, Result};
use crate::drivers::Location;

const TYPE_BITS: u32 = 0x3FF;
const POLICY_BITS: u32 = 0xFC00;
/// The one page policy that pools follow anyway.
const HUGE_PAGE_FIRST: u32 = 0x400;
const TASK_SCHEDULER: u32 = 0x40;

/// A [`MemType`] that has been checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Kind(usize);

impl Kind {
    pub(super) const COUNT: usize = KNOWN.len();

    #[inline]
    pub(super) fn of(memory: MemType) -> Result<Self> {
        let plain = MemType(memory.0 & !HUGE_PAGE_FIRST);
        KNOWN.iter().position(|known| known.0 == plain).map(Self).ok_or_else(|| why_unknown(memory))
    }

    pub(super) fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT).map(Self)
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        self.0
    }

    pub(super) fn memory(self) -> MemType {
        KNOWN[self.0].0
    }

    pub(super) fn location(self) -> Location {
        KNOWN[self.0].2
    }
}

#[cold]
fn why_unknown(memory: MemType) -> Error {
    let known = KNOWN.iter().any(|known| known.0.0 == memory.0 & TYPE_BITS);
    if memory.0 & TYPE_BITS == TASK_SCHEDULER {
        Refusal::Unsupported("RT_MEMORY_TS belongs to the task scheduler, and cannot be pooled").into()
    } else if known && memory.0 & !(TYPE_BITS | POLICY_BITS) == 0 {
        Refusal::Unsupported("a page policy other than RT_MEMORY_POLICY_HUGE_PAGE_FIRST").into()
    } else {
        Error::UnknownType(memory.0)
    }
}

impl TryFrom<u32> for MemStorageType {
    type Error = Error;

    fn try_from(value: u32) -> Result<Self> {
        [Self::Hbm, Self::RdmaHbm, Self::HostDdr]
            .get(value as usize)
            .copied()
            .ok_or(Error::UnknownType(value))
    }
}
