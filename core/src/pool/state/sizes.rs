//! How a pool rounds sizes, and which count as small.

use super::node::{LARGE_ZONE, MEDIUM_ZONE, SMALL_ZONE};
use crate::placement::Zone;
use crate::{Capabilities, MemoryKind, PoolConfig, Properties, Refusal, round_up};

/// Blocks up to this size go to the small zone.
const SMALL_BLOCK: u64 = 512 << 10;
/// On a device, a block of this size and so many of the backend's pages starts on one, as transfer libraries demand. That
/// costs less than 1%.
const VERY_LARGE_BLOCK: u64 = 256 << 20;
const PACKED_UNITS: u64 = 128;
/// Where each block has a page of its own length, the next block would keep it in use by beginning in it. So there blocks
/// take whole units as soon as that costs less than 3%.
const PACKED_UNITS_ON_LARGE_PAGES: u64 = 36;
/// And blocks up to this many units share pages, as in torch_npu's allocator.
const MEDIUM_UNITS_ON_LARGE_PAGES: u64 = 5;
/// A page is shared between two of its addresses only at a multiple of this, so that no cache line has both.
const GRAIN: u64 = 4096;

pub(crate) struct Sizes {
    properties: Properties,
    /// The properties that the pool's settings can raise, as the backend gave them.
    backend_page_size: u64,
    backend_alignment: u64,
    /// Larger blocks start on a backend's page, and take whole ones.
    largest_packed: u64,
    small_block: u64,
    /// It rises with the length of the pages.
    medium_block: u64,
    keeps_slabs_apart: bool,
}

impl Sizes {
    pub(super) const UNKNOWN: Self = Self {
        properties: Properties::new(MemoryKind::Fixed),
        backend_page_size: 0,
        backend_alignment: 0,
        largest_packed: u64::MAX,
        small_block: 0,
        medium_block: 0,
        keeps_slabs_apart: false,
    };

    pub(super) fn new(backend: Properties, config: &PoolConfig) -> Result<Self, Refusal> {
        let properties = config.apply_to(backend)?;
        let has_one_zone = properties.kind == MemoryKind::Fixed;
        let keeps_slabs_apart = config.keeps_slabs_apart && !has_one_zone;
        let small_block =
            if has_one_zone || keeps_slabs_apart { 0 } else { SMALL_BLOCK.min(properties.page_size / 4) };
        let has_large_pages = config.large_pages
            && config.page_size.is_none()
            && properties.capabilities.contains(Capabilities::ALIAS);
        let largest_packed = match properties.kind {
            MemoryKind::Pages if has_large_pages => PACKED_UNITS_ON_LARGE_PAGES * backend.page_size,
            MemoryKind::Pages if properties.os_page == 0 => {
                VERY_LARGE_BLOCK.max(PACKED_UNITS.saturating_mul(backend.page_size)) - 1
            }
            _ => u64::MAX,
        };
        let medium_block =
            if has_large_pages { MEDIUM_UNITS_ON_LARGE_PAGES * properties.page_size } else { 0 };
        let (backend_page_size, backend_alignment) = (backend.page_size, backend.alignment);
        Ok(Self {
            properties,
            backend_page_size,
            backend_alignment,
            largest_packed,
            small_block,
            medium_block,
            keeps_slabs_apart,
        })
    }

    #[inline(always)]
    pub(super) fn properties(&self) -> &Properties {
        &self.properties
    }

    #[inline(always)]
    pub(crate) fn backend_page_size(&self) -> u64 {
        self.backend_page_size
    }

    #[inline(always)]
    pub(crate) fn backend_alignment(&self) -> u64 {
        self.backend_alignment
    }

    #[inline(always)]
    pub(super) fn largest_packed(&self) -> u64 {
        self.largest_packed
    }

    #[inline]
    pub(crate) fn public_zone(&self, len: u64) -> Zone {
        if len <= self.small_block {
            SMALL_ZONE
        } else if len <= self.medium_block {
            MEDIUM_ZONE
        } else {
            LARGE_ZONE
        }
    }

    pub(super) fn raise_medium_block(&mut self, len: u64) {
        self.medium_block = self.medium_block.max(len);
    }

    /// Whether such a block is a heap's slab, which goes to the small zone.
    pub(crate) fn is_slab(&self, len: u64, align: u64) -> bool {
        self.keeps_slabs_apart && align == len && len < self.properties.page_size
    }

    /// The addresses that a block of `size` bytes takes.
    #[inline]
    pub(crate) fn len_for(&self, size: u64) -> Result<u64, Refusal> {
        let mask = self.align_for(size) - 1;
        match size.checked_add(self.properties.tail_padding + mask) {
            _ if size == 0 => Err(Refusal::ZeroSize),
            Some(raised) => Ok(raised & !mask),
            None => Err(Refusal::TooLarge(size)),
        }
    }

    /// What its start and its length are multiples of.
    #[inline]
    pub(crate) fn align_for(&self, size: u64) -> u64 {
        let alignment = self.properties.alignment;
        if size <= self.largest_packed { alignment } else { alignment.max(self.backend_page_size) }
    }

    /// The largest size whose block fits in `len` addresses.
    pub(crate) fn largest_size_in(&self, len: u64) -> u64 {
        let unpadded = |len: u64| len.saturating_sub(self.properties.tail_padding);
        if unpadded(len) <= self.largest_packed {
            return unpadded(len);
        }
        unpadded(len & !(self.backend_page_size - 1)).max(self.largest_packed)
    }

    /// The length of a stitched block that needs `len`.
    pub(crate) fn stitched_len(&self, len: u64) -> u64 {
        let grain = GRAIN.min(self.properties.page_size);
        round_up(len, grain).unwrap_or(!(grain - 1))
    }

    /// No shorter hole has idle memory.
    pub(crate) fn least_idle(&self) -> u64 {
        self.properties.page_size.saturating_sub(self.properties.alignment)
    }
}
