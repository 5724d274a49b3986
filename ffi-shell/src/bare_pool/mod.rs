//! The paged pool and its keys, with no OS. Each call hands straight on to the core's.

pub mod mmu;

use core::ffi::{c_char, c_void};
use core::mem::MaybeUninit;

use couloir_core::{After, KeyInfo, Keyed, Mode, Pool, PoolConfig, Range, Refusal, Request, Standalone};

use self::mmu::{Mmu, couloir_mmu};
use crate::call::{Failed, Outcome, call, call_with_out};
use crate::inventory;
use crate::slices::{Lent, Uncontended, bytes};
use crate::slots::Slots;
use crate::status::{COULOIR_BUSY, COULOIR_INTERNAL_ERROR, couloir_status};

/// The most bare pools that can be open at once.
pub const COULOIR_MAX_BARE_POOLS: usize = 16;

/// A pool of pages with a table of keyed blocks, whose bookkeeping is in a buffer of the caller's. It needs no OS. It has
/// no streams, so free a block only once the work on it has finished.
///
/// Its calls never wait for each other: one that overlaps another on the same pool, from a thread, an interrupt or a
/// callback, gives `COULOIR_BUSY`. To share a pool, put your own lock around it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_bare_pool {
    /// Opaque; 0 is the null handle.
    pub id: u64,
}

/// A block to allocate. All but `size` may be zero.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_bare_request {
    /// At least 1.
    pub size: u64,
    /// A power of two, or 0 for the pool's alignment.
    pub align: u64,
    /// Unless it is 0, the block starts here, or the call gives `COULOIR_NO_ROOM`.
    pub at: u64,
    /// A number of your own, which a saved list keeps with the block.
    pub tag: u16,
}

/// The block under a key.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_bare_key {
    /// Where it starts.
    pub addr: u64,
    /// The size that its first user asked for.
    pub size: u64,
    /// Its users. One, after an acquire, means that the block is new.
    pub count: u64,
}

/// A bare pool's counters.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_bare_usage {
    /// Blocks that are live, those of keys included.
    pub live_blocks: u64,
    /// Bytes asked for and not freed.
    pub live_bytes: u64,
    /// Bytes in mapped pages.
    pub held_bytes: u64,
    /// Those in pages that no block touches.
    pub idle_bytes: u64,
    /// Bytes that have been retired, and that no block has.
    pub retired_bytes: u64,
    /// Bytes that are to be retired when their blocks are freed.
    pub retiring_bytes: u64,
    /// Zero; later versions may give it a meaning.
    pub reserved: [u64; 4],
}

/// What a restore found.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_restored {
    /// The blocks that are back at their addresses, with their memory as it was. Those of keys count.
    pub blocks: u64,
    /// The blocks that were left out, with their keys, because a page of theirs is no longer mapped.
    pub lost_blocks: u64,
    /// The retired ranges that were left out, wholly or in part, for the same reason. The device has their pages.
    pub lost_retired_ranges: u64,
}

type BarePool = Pool<Mmu, Standalone<Uncontended>>;
type Keys = Keyed<&'static BarePool>;

static POOLS: Slots<Keys, COULOIR_MAX_BARE_POOLS> = Slots::new("bare pool");

impl couloir_bare_pool {
    fn with<T>(self, body: impl FnOnce(&BarePool) -> Outcome<T>) -> Outcome<T> {
        POOLS.with(self.id, |keys| body(keys.handle()))
    }
}

impl From<KeyInfo> for couloir_bare_key {
    fn from(info: KeyInfo) -> Self {
        Self { addr: info.addr(), size: info.size, count: info.count }
    }
}

fn read_request(request: Option<&couloir_bare_request>) -> Outcome<Request> {
    let &couloir_bare_request { size, align, at, tag } = request.ok_or_else(|| Failed::null("request"))?;
    let anywhere = Request::new(size).align(align.max(1)).tag(tag).addressed(true);
    Ok(if at == 0 { anywhere } else { anywhere.at(at) })
}

fn build(mut buffer: Lent, mmu: Mmu, blocks: u32) -> Outcome<&'static mut Keys> {
    let (pool, keys, tables) = (buffer.take()?, buffer.take()?, buffer.into_tables()?);
    let pool: &BarePool =
        pool.write(Pool::new(mmu, Standalone::new(None), PoolConfig::new(Mode::Steady), tables));
    pool.reserve(blocks)?;
    Ok(keys.write(Keyed::new(pool, tables)))
}

/// Makes a pool that holds nothing yet, with room for `blocks` live blocks. `mmu` is copied.
///
/// `buffer` has `len` bytes at any alignment, and is the pool's until it is destroyed. `COULOIR_BARE_POOL_BYTES` gives a
/// `len` that is enough; with less, this or a later call gives `COULOIR_TABLES_FULL`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_bare_pool_create(
    buffer: *mut c_void,
    len: usize,
    mmu: Option<&couloir_mmu>,
    blocks: u32,
    pool: Option<&mut MaybeUninit<couloir_bare_pool>>,
) -> couloir_status {
    call_with_out(pool, || {
        let table = *mmu.ok_or_else(|| Failed::null("mmu"))?;
        // SAFETY: the caller vouches for the callbacks, and lends the buffer until the handle is destroyed.
        let (buffer, mmu) = unsafe { (Lent::new(buffer, len)?, Mmu::new(table)?) };
        POOLS.open(|| build(buffer, mmu, blocks)).map(|id| couloir_bare_pool { id })
    })
}

/// Unmaps every page, those of live blocks and retired ranges too, and destroys the handle. The buffer is the caller's
/// again. After a callback's error the call can be repeated.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_bare_pool_destroy(pool: couloir_bare_pool) -> couloir_status {
    call(|| POOLS.close(pool.id, |keys| Ok(keys.handle().close()?)))
}

/// Allocates a block, and maps pages for it if it must.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_bare_pool_allocate(
    pool: couloir_bare_pool,
    request: Option<&couloir_bare_request>,
    addr: Option<&mut MaybeUninit<u64>>,
) -> couloir_status {
    call_with_out(addr, || pool.with(|pool| Ok(pool.allocate(read_request(request)?)?.addr())))
}

/// Allocates a block out of pages that are mapped already, and makes no callback. If there is no such place, or another
/// call is using the pool, it gives `COULOIR_WOULD_BLOCK`. An ordinary `couloir_bare_pool_allocate` must have come first,
/// and `at` must be 0.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_bare_pool_try_allocate(
    pool: couloir_bare_pool,
    request: Option<&couloir_bare_request>,
    addr: Option<&mut MaybeUninit<u64>>,
) -> couloir_status {
    call_with_out(addr, || match pool.with(|pool| Ok(pool.try_allocate(read_request(request)?)?.addr())) {
        Err(Failed(COULOIR_BUSY)) => Err(Refusal::WouldBlock.into()),
        served => served,
    })
}

/// Frees the block that starts at `addr`. It makes no callback.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_bare_pool_free(pool: couloir_bare_pool, addr: u64) -> couloir_status {
    call(|| pool.with(|pool| Ok(pool.free_address(addr, After::OwnStream)?)))
}

/// Unmaps idle pages until at most `keep` idle bytes remain.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_bare_pool_trim(pool: couloir_bare_pool, keep: u64) -> couloir_status {
    call(|| pool.with(|pool| Ok(pool.trim(keep).map(drop)?)))
}

/// Counts one more user of `key`, which is any `key_len` bytes, allocating its block if the key is new. A known key whose
/// block does not meet `request` gives `COULOIR_INVALID_ARGUMENT`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_bare_pool_acquire(
    pool: couloir_bare_pool,
    key: *const c_char,
    key_len: usize,
    request: Option<&couloir_bare_request>,
    info: Option<&mut MaybeUninit<couloir_bare_key>>,
) -> couloir_status {
    call_with_out(info, || {
        // SAFETY: the caller lends the key.
        let (key, request) = (unsafe { bytes(key, key_len) }?, read_request(request)?);
        POOLS.with(pool.id, |keys| Ok(keys.acquire(key, request)?.into()))
    })
}

/// Counts one user fewer. The last one frees the block. An unknown key gives `COULOIR_NOT_FOUND`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_bare_pool_release(
    pool: couloir_bare_pool,
    key: *const c_char,
    key_len: usize,
) -> couloir_status {
    // SAFETY: the caller lends the key.
    call(|| POOLS.with(pool.id, |keys| Ok(keys.release(unsafe { bytes(key, key_len) }?).map(drop)?)))
}

/// The block under `key`, or `COULOIR_NOT_FOUND`. The count does not change.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_bare_pool_get(
    pool: couloir_bare_pool,
    key: *const c_char,
    key_len: usize,
    info: Option<&mut MaybeUninit<couloir_bare_key>>,
) -> couloir_status {
    call_with_out(info, || {
        // SAFETY: the caller lends the key.
        let key = unsafe { bytes(key, key_len) }?;
        POOLS.with(pool.id, |keys| Ok(keys.get(key).ok_or(Refusal::UnknownKey)?.into()))
    })
}

/// Never hands out the memory behind this range again. What is free goes at once, and what a block has goes at its free.
/// Its pages stay mapped, and their other bytes in use. The range must lie in one reservation. If a page of it is not
/// mapped, the call gives `COULOIR_BAD_ADDRESS`.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_bare_pool_retire_range(
    pool: couloir_bare_pool,
    addr: u64,
    len: u64,
) -> couloir_status {
    call(|| pool.with(|pool| Ok(pool.retire_range(Range::new(addr, len))?)))
}

/// Like `couloir_placer_save`, for the reservations, blocks, retired ranges and keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_bare_pool_save(
    pool: couloir_bare_pool,
    list: *mut c_void,
    len: usize,
    list_len: Option<&mut MaybeUninit<usize>>,
) -> couloir_status {
    // SAFETY: the caller lends the buffer.
    call(|| unsafe {
        inventory::write(list, len, list_len, |list| POOLS.with(pool.id, |keys| Ok(keys.save(list))))
    })
}

/// Like `couloir_placer_restore`, for a new pool with the same page size and alignment. It asks which pages are still
/// mapped, and maps, unmaps and writes nothing. A block that has lost a page is left out, and its address is free for a
/// request with `at`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_bare_pool_restore(
    pool: couloir_bare_pool,
    list: *const c_void,
    len: usize,
    restored: Option<&mut MaybeUninit<couloir_restored>>,
) -> couloir_status {
    call_with_out(restored, || {
        // SAFETY: the caller lends the list.
        let list = unsafe { inventory::read(list, len) }?;
        let couloir_core::Restored { blocks, lost_blocks, lost_retired_ranges, .. } =
            POOLS.with(pool.id, |keys| Ok(keys.restore(&list)?))?;
        Ok(couloir_restored { blocks, lost_blocks, lost_retired_ranges })
    })
}

/// Reads the counters.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_bare_pool_stats(
    pool: couloir_bare_pool,
    usage: Option<&mut MaybeUninit<couloir_bare_usage>>,
) -> couloir_status {
    call_with_out(usage, || {
        let stats = pool.with(|pool| Ok(pool.stats()))?;
        Ok(couloir_bare_usage {
            live_blocks: stats.live_blocks,
            live_bytes: stats.live_bytes,
            held_bytes: stats.held_bytes,
            idle_bytes: stats.idle_bytes,
            retired_bytes: stats.retired_bytes,
            retiring_bytes: stats.retiring_bytes,
            reserved: [0; 4],
        })
    })
}

/// Checks every invariant of the bookkeeping, in O(n log n). A broken one is `COULOIR_INTERNAL_ERROR`.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_bare_pool_check(pool: couloir_bare_pool) -> couloir_status {
    call(|| pool.with(|pool| pool.check().map_err(|broken| Failed::new(COULOIR_INTERNAL_ERROR, broken))))
}
