//! What outlives the agent: a model of a device with its page table and memory, and the agent's saved lists. They lie in
//! the board's external RAM, which a reset leaves alone.

use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use couloir_core::{Backend, Fault, MemoryKind, Properties, Range};
use couloir_firmware::KIB;

pub const PAGE: u64 = 4 * KIB;
pub const FRAMES: usize = 64;
const WINDOW: Range = Range::new(0x12c0_0000_0000, 1024 * PAGE);

const DEVICE: *const Device = 0x2100_0000 as _;
const SAVED: *mut Saved = 0x2180_0000 as _;

pub struct Saved {
    pub pool: [u8; 2048],
    pub placer: [u8; 256],
}

pub struct Device {
    pub boots: AtomicU32,
    /// Calls that have mapped or unmapped a page.
    pub changes: AtomicU32,
    /// For each page of the window, one more than its frame, or 0.
    table: [AtomicU32; (WINDOW.len / PAGE) as usize],
    frames: [[AtomicU32; PAGE as usize / 4]; FRAMES],
}

pub fn device() -> &'static Device {
    // SAFETY: the board has RAM there that nothing else uses, and any bits are a `Device`.
    unsafe { &*DEVICE }
}

/// # Safety
///
/// Call it once for each boot.
pub unsafe fn saved() -> &'static mut Saved {
    // SAFETY: as for the device, and the caller makes the reference unique.
    unsafe { &mut *SAVED }
}

impl Device {
    pub fn frame_of(&self, addr: u64) -> Option<usize> {
        (self.entry(addr).load(Relaxed) as usize).checked_sub(1)
    }

    /// The words of `range`, all of which must be mapped.
    pub fn words(&self, range: Range) -> impl Iterator<Item = &AtomicU32> {
        let word = |addr| &self.frames[self.frame_of(addr).unwrap()][(addr % PAGE / 4) as usize];
        (range.addr..range.end()).step_by(4).map(word)
    }

    fn entry(&self, addr: u64) -> &AtomicU32 {
        &self.table[((addr - WINDOW.addr) / PAGE) as usize]
    }
}

/// The backend. It has no state that a restart could lose, apart from whether the pool has the window.
pub struct Mmu;

static IS_RESERVED: AtomicU32 = AtomicU32::new(0);

impl Backend for Mmu {
    type Error = &'static str;

    fn properties(&self) -> Properties {
        let mut properties = Properties::new(MemoryKind::Pages);
        (properties.page_size, properties.reservation, properties.largest_region) =
            (PAGE, WINDOW.len, WINDOW.len);
        properties
    }

    fn reserve(&self, len: u64) -> Result<u64, Fault<Self::Error>> {
        (len <= WINDOW.len && IS_RESERVED.swap(1, Relaxed) == 0)
            .then_some(WINDOW.addr)
            .ok_or(Fault::Exhausted)
    }

    fn reserve_at(&self, reservation: Range) -> Result<(), Fault<Self::Error>> {
        IS_RESERVED.store(1, Relaxed);
        Ok(WINDOW.covers(reservation).then_some(()).ok_or("outside the window")?)
    }

    fn release(&self, _: Range) -> Result<(), Fault<Self::Error>> {
        IS_RESERVED.store(0, Relaxed);
        Ok(())
    }

    fn is_mapped(&self, page: Range) -> Result<bool, Fault<Self::Error>> {
        Ok(device().frame_of(page.addr).is_some())
    }

    /// Takes the lowest frame that is not mapped, and wipes it.
    fn map(&self, page: Range) -> Result<(), Fault<Self::Error>> {
        let device = device();
        let mut is_taken = [false; FRAMES + 1];
        device.table.iter().for_each(|entry| is_taken[entry.load(Relaxed) as usize] = true);
        let frame = (1..=FRAMES).find(|&frame| !is_taken[frame]).ok_or(Fault::Exhausted)?;
        device
            .entry(page.addr)
            .compare_exchange(0, frame as u32, Relaxed, Relaxed)
            .map_err(|_| "mapped twice")?;
        device.words(page).for_each(|word| word.store(0, Relaxed));
        device.changes.fetch_add(1, Relaxed);
        Ok(())
    }

    fn unmap(&self, page: Range) -> Result<(), Fault<Self::Error>> {
        device().changes.fetch_add(1, Relaxed);
        Ok((device().entry(page.addr).swap(0, Relaxed) != 0).then_some(()).ok_or("not mapped")?)
    }
}
