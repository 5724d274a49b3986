//! `--verify`: proves that no block is lost, moved or shared while it is live.

use std::collections::BTreeMap;

use couloir::Pool;

use super::{Block, Stop};

const WORD: u64 = 8;

/// How blocks are checked.
pub struct Verifier {
    method: Method,
    /// What its copies have added to the pool's counters.
    pub(super) driver_calls: u64,
    pub(super) host_waits: u64,
}

enum Method {
    /// A mark at both ends of a block and in each page of this size, through pointers.
    Pointers(u64),
    /// The same, through the driver's copies.
    Copies(u64),
    /// With no memory to mark, the end of each live block by its start.
    Addresses(BTreeMap<u64, u64>),
}

impl Verifier {
    fn new(method: Method) -> Self {
        Self { method, driver_calls: 0, host_waits: 0 }
    }

    /// Marks every OS page of a block on the host. On a device it marks every stretch as long as the smallest page.
    pub fn of_contents(pool: &Pool) -> Self {
        Self::new(match pool.is_host_memory() {
            true => Method::Pointers(rustix::param::page_size() as u64),
            false => Method::Copies(pool.properties().page_size),
        })
    }

    /// Checks only that live blocks never overlap.
    pub fn of_addresses() -> Self {
        Self::new(Method::Addresses(BTreeMap::new()))
    }

    pub(super) fn mark(&mut self, pool: &Pool, block: Block) -> Result<(), Stop> {
        self.counting(pool, |method| method.mark(pool, block))
    }

    pub(super) fn check(&mut self, pool: &Pool, block: Block) -> Result<(), Stop> {
        self.counting(pool, |method| method.check(pool, block))
    }

    fn counting<T>(&mut self, pool: &Pool, act: impl FnOnce(&mut Method) -> T) -> T {
        if !matches!(self.method, Method::Copies(_)) {
            return act(&mut self.method);
        }
        let (before, result, after) = (pool.stats(), act(&mut self.method), pool.stats());
        self.driver_calls += after.driver_calls - before.driver_calls;
        self.host_waits += after.host_waits - before.host_waits;
        result
    }
}

impl Method {
    fn mark(&mut self, pool: &Pool, block: Block) -> Result<(), Stop> {
        match self {
            Method::Pointers(page) => marks(block, *page).for_each(|(addr, mark, length)| {
                // SAFETY: the bytes are in a live block of host memory, which only this replay uses.
                unsafe { copy(mark.as_ptr(), pointer(addr), length) }
            }),
            Method::Copies(page) => marks(block, *page).try_for_each(|(addr, mark, length)| {
                // SAFETY: only this replay uses the block.
                unsafe { pool.write(addr, &mark[..length]) }
            })?,
            Method::Addresses(live) => {
                let end = block.addr + block.bytes;
                if let Some((other, _)) = live.range(..end).next_back().filter(|&(_, &end)| end > block.addr)
                {
                    let addr = block.addr;
                    return Err(Stop::Failed(format!(
                        "the block at {addr:#x} overlaps the one at {other:#x}"
                    )));
                }
                live.insert(block.addr, end);
            }
        }
        Ok(())
    }

    fn check(&mut self, pool: &Pool, block: Block) -> Result<(), Stop> {
        let (page, is_direct) = match self {
            Method::Pointers(page) => (*page, true),
            Method::Copies(page) => (*page, false),
            Method::Addresses(live) => {
                live.remove(&block.addr);
                return Ok(());
            }
        };
        marks(block, page).try_for_each(|(addr, mark, length)| {
            let mut found = mark;
            if is_direct {
                // SAFETY: as in `mark`.
                unsafe { copy(pointer(addr), found.as_mut_ptr(), length) };
            } else {
                // SAFETY: as in `mark`.
                unsafe { pool.read(addr, &mut found[..length]) }?;
            }
            if found == mark { Ok(()) } else { Err(changed(block, addr)) }
        })
    }
}

#[cold]
fn changed(block: Block, addr: u64) -> Stop {
    let (bytes, start, offset) = (block.bytes, block.addr, addr - block.addr);
    Stop::Failed(format!(
        "the block of {bytes} bytes at {start:#x} changed at offset {offset} while it was live"
    ))
}

fn pointer(addr: u64) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(addr as usize)
}

/// Nearly every mark is a whole word, which the constant length makes one instruction.
///
/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline]
unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller vouches for `length` bytes at both.
    unsafe {
        match length {
            8 => to.cast::<[u8; 8]>().write(from.cast::<[u8; 8]>().read()),
            _ => to.copy_from_nonoverlapping(from, length),
        }
    }
}

/// The address, bytes and length of each mark. Its bytes depend on the block and on the place in it, so that a
/// page in the wrong place is caught too.
fn marks(block: Block, page: u64) -> impl Iterator<Item = (u64, [u8; 8], usize)> {
    let pages = (page - block.addr % page..block.bytes).step_by(page as usize);
    // Marks at one place in every page would all compete for the same few cache sets.
    let pages = pages.map(move |start| start + (((block.addr + start) >> page.ilog2() << 6) & (page - 1)));
    [0, block.bytes - 1].into_iter().chain(pages).map(move |offset| {
        // Marks lie on whole words of the block, so two that meet agree.
        let offset = offset.next_multiple_of(WORD).min((block.bytes - 1) / WORD * WORD);
        let mark = (block.serial.rotate_left(40) ^ offset).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (block.addr + offset, mark.to_be_bytes(), (block.bytes - offset).min(WORD) as usize)
    })
}
