//! The backend: a model of a device's MMU, which refuses what real hardware would not survive.

use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use couloir_core::{Backend, Fault, MemoryKind, Properties, Range};
use couloir_firmware::{GIB, MIB};

pub const WINDOW: Range = Range::new(0x12c0_0000_0000, 64 * GIB);
pub const PAGE: u64 = 8 * MIB;
/// The memory behind the window.
const PHYSICAL: u64 = 48 * GIB;

#[derive(Debug, PartialEq)]
pub enum MmuFault {
    AlreadyMapped,
    NotMapped,
}

/// Atomic, because the pool calls its backend with interrupts enabled, and the handler uses the pool too.
pub struct Mmu {
    valid: [AtomicU32; (WINDOW.len / PAGE / 32) as usize],
    pages: AtomicU32,
}

impl Mmu {
    pub const fn new() -> Self {
        Self { valid: [const { AtomicU32::new(0) }; _], pages: AtomicU32::new(0) }
    }

    pub fn mapped_bytes(&self) -> u64 {
        u64::from(self.pages.load(Relaxed)) * PAGE
    }

    /// Whether the device could touch all of `range`.
    pub fn backs(&self, range: Range) -> bool {
        let is_valid = |(word, bit): (&AtomicU32, u32)| word.load(Relaxed) & bit != 0;
        let pages = range.addr / PAGE..range.end().div_ceil(PAGE);
        WINDOW.covers(range) && pages.map(|page| self.entry(page * PAGE)).all(is_valid)
    }

    fn entry(&self, addr: u64) -> (&AtomicU32, u32) {
        let page = ((addr - WINDOW.addr) / PAGE) as usize;
        (&self.valid[page / 32], 1 << (page % 32))
    }
}

impl Backend for Mmu {
    type Error = MmuFault;

    fn properties(&self) -> Properties {
        let mut properties = Properties::new(MemoryKind::Pages);
        properties.alignment = 512;
        properties.page_size = PAGE;
        properties.reservation = WINDOW.len;
        properties.largest_region = WINDOW.len;
        properties
    }

    /// There is one window, so the first reservation gets it all.
    fn reserve(&self, len: u64) -> Result<u64, Fault<MmuFault>> {
        static RESERVED: AtomicU32 = AtomicU32::new(0);
        if len <= WINDOW.len && RESERVED.swap(1, Relaxed) == 0 {
            Ok(WINDOW.addr)
        } else {
            Err(Fault::Exhausted)
        }
    }

    fn release(&self, _: Range) -> Result<(), Fault<MmuFault>> {
        Ok(())
    }

    fn map(&self, page: Range) -> Result<(), Fault<MmuFault>> {
        let (word, bit) = self.entry(page.addr);
        let take_one = |pages| (u64::from(pages) < PHYSICAL / PAGE).then_some(pages + 1);
        self.pages.fetch_update(Relaxed, Relaxed, take_one).map_err(|_| Fault::Exhausted)?;
        if word.fetch_or(bit, Relaxed) & bit == 0 { Ok(()) } else { Err(MmuFault::AlreadyMapped.into()) }
    }

    fn unmap(&self, page: Range) -> Result<(), Fault<MmuFault>> {
        let (word, bit) = self.entry(page.addr);
        if word.fetch_and(!bit, Relaxed) & bit == 0 {
            return Err(MmuFault::NotMapped.into());
        }
        self.pages.fetch_sub(1, Relaxed);
        Ok(())
    }
}
