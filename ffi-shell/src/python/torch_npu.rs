//! The allocator behind the torch_npu shim.

use core::ffi::{c_char, c_void};
use core::mem::MaybeUninit;
use std::boxed::Box;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::vec::Vec;

use couloir::acl::{Ascend, MemoryType, Runtime};
use couloir::{BackendKind, Budget, Device, Freed, Pool, Pressure, PrivateSet, Refusal, Request, Stream};

use super::events::couloir_event_queue;
use crate::argument::{address, pointer, text, unless_zero, write_versioned};
use crate::blocks::couloir_range;
use crate::call::{Failed, Outcome, call, call_with_out};
use crate::config::{couloir_config, read_config};
use crate::handle::Handle;
use crate::pool::{couloir_pool, trust_callers_streams};
use crate::stats::couloir_stats;
use crate::status::couloir_status;
use crate::streams::{couloir_private_set, couloir_stream};

/// That of torch_npu's own allocator, which kernels are tuned for.
const ALIGNMENT: u64 = 512;

static ALLOCATOR: OnceLock<Allocator> = OnceLock::new();

struct Allocator {
    ascend: Ascend,
    /// Each open pool, with its one handle: by device for the main ones.
    main: Box<[OnceLock<(Pool, couloir_pool)>]>,
    regions: Mutex<Vec<(Pool, couloir_pool)>>,
}

#[inline]
fn allocator() -> Outcome<&'static Allocator> {
    ALLOCATOR.get().ok_or_else(|| Failed::invalid("couloir_torch_npu_open has not been called"))
}

impl Allocator {
    #[inline(always)]
    fn main_pool(&self, device: u32) -> Option<&(Pool, couloir_pool)> {
        self.main.get(device as usize)?.get()
    }

    fn describe(&self, pool: &Pool, size: u64, len: u64) -> couloir_torch_npu_block {
        let device = pool.device().map_or(0, Device::number);
        let regions = self.regions.lock().unwrap_or_else(PoisonError::into_inner);
        let known = self.main_pool(device).into_iter().chain(&*regions).find(|(known, _)| known == pool);
        couloir_torch_npu_block {
            pool: known.map(|it| it.1).unwrap_or_default(),
            device,
            size,
            len,
            ..Default::default()
        }
    }

    #[inline(never)]
    fn free_anywhere(&self, addr: u64) -> Outcome<couloir_torch_npu_block> {
        let (pool, _) = self.ascend.block_containing(addr)?;
        Ok(pool.give_up(addr).map(|freed| self.describe(&pool, freed.size, freed.len))?)
    }
}

/// What a pool knows of a block.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_torch_npu_block {
    /// As `couloir_torch_npu_pool` gave it.
    pub pool: couloir_pool,
    /// The bytes asked for.
    pub size: u64,
    /// Those with rounding and padding.
    pub len: u64,
    /// The `aclrtStream` that it was allocated on. A free does not tell.
    pub stream: *mut c_void,
    /// The `couloir_private_set_number` of its set, or 0. A free does not tell.
    pub set_number: u64,
    /// The device's number.
    pub device: u32,
}

/// Frees what torch_npu can spare when a request on `device` is about to grow or, if `is_exhausted`, to fail. It says whether
/// any memory went, and must not throw.
pub type couloir_relief = extern "C" fn(device: u32, is_exhausted: bool) -> bool;

fn ask(device: &Device, relieve: couloir_relief) {
    let number = device.number();
    device.on_pressure(move |pressure| relieve(number, pressure == Pressure::Exhausted));
}

/// Loads ACL, once, and opens no pool yet. The `limit` of `config` becomes each device's. The pools take their fences from
/// `events`, so that a free need not drain the launch queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_torch_npu_open(
    config: *const couloir_config,
    relieve: couloir_relief,
    events: &couloir_event_queue,
) -> couloir_status {
    call(|| {
        // SAFETY: the caller vouches for the settings.
        let mut config = unsafe { read_config(config) }?.resolved()?;
        (config.undeclared_uses, config.alignment) = (true, config.alignment.or(Some(ALIGNMENT)));
        let limit = config.limit.take();
        let ascend = Ascend::new(&config)?;
        trust_callers_streams(&ascend);
        ascend.runtime().set_event_queue(*events);
        let numbers = 0..ascend.runtime().device_count();
        for number in numbers.clone() {
            let device = ascend.device(number)?;
            ask(device, relieve);
            limit.inspect(|_| device.budget().set_limit_without_waiting(limit));
        }
        let main = numbers.map(|_| OnceLock::new()).collect();
        ALLOCATOR.get_or_init(|| Allocator { ascend, main, regions: Mutex::default() });
        Ok(())
    })
}

/// Opens the pool of a `region` on `device`, or for NULL the main one. Call it once for each, and do not destroy the handle.
/// The devices in use get access to each other's pages, so that torch_npu's own copies between them work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_torch_npu_pool(
    device: u32,
    region: *const c_char,
    pool: Option<&mut MaybeUninit<couloir_pool>>,
) -> couloir_status {
    call_with_out(pool, || {
        let Allocator { ascend, main, regions } = allocator()?;
        // SAFETY: the caller passes a C string or null.
        let name = (!region.is_null()).then(|| unsafe { text(region, "region") }).transpose()?;
        let pool = name.map_or_else(
            || ascend.pool(device, MemoryType::Hbm).cloned(),
            |name| ascend.named_pool(device, name),
        )?;
        ascend.runtime().open_to_peers(device)?;
        let handle = couloir_pool::viewing(pool.clone())?;
        match name {
            Some(_) => regions.lock().unwrap_or_else(PoisonError::into_inner).push((pool, handle)),
            None => _ = main[device as usize].set((pool, handle)),
        }
        Ok(handle)
    })
}

/// Likewise, for a pool of its own that gives segments to torch_npu's allocator. `config` names the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_torch_npu_segment_pool(
    config: *const couloir_config,
    relieve: couloir_relief,
    pool: Option<&mut MaybeUninit<couloir_pool>>,
) -> couloir_status {
    call_with_out(pool, || {
        // SAFETY: the caller vouches for the settings.
        let mut config = unsafe { read_config(config) }?.resolved()?;
        (config.backend, config.alignment) = (Some(BackendKind::Acl), config.alignment.or(Some(ALIGNMENT)));
        // It is torch_npu's own cache that hands the blocks to streams.
        config.undeclared_uses = false;
        let pool = Pool::open(&config)?;
        pool.device().inspect(|device| ask(device, relieve));
        Runtime::load(config.acl_lib.as_deref())?.open_to_peers(config.device.unwrap_or(0))?;
        couloir_pool::viewing(pool)
    })
}

/// Frees a segment of such a pool: now, or when its exports have ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_torch_npu_free_segment(
    pool: couloir_pool,
    addr: *mut c_void,
) -> couloir_status {
    call(|| pool.with(|pool| Ok(pool.give_up(address(addr)).map(drop)?)))
}

/// The common case of `couloir_pool_allocate_with`: from the main pool of `device`, which is open, on an `aclrtStream`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_torch_npu_allocate(
    device: u32,
    size: u64,
    stream: *mut c_void,
    block: Option<&mut MaybeUninit<couloir_range>>,
) -> couloir_status {
    call_with_out(block, || {
        let request = Request::new(size).on(Stream { handle: address(stream), context: 0 });
        let (pool, _) = allocator()?.main_pool(device).ok_or(Refusal::Closed)?;
        Ok(pool.allocate_range(request)?.into())
    })
}

/// Frees the block at `addr`, in the main pool or a region of any device: now, or when its exports have ended. It
/// is quickest for the main pool of the `likely` device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_torch_npu_free(
    addr: *mut c_void,
    likely: u32,
    block: Option<&mut MaybeUninit<couloir_torch_npu_block>>,
) -> couloir_status {
    call_with_out(block, || {
        let allocator = ALLOCATOR.get().ok_or(Refusal::ForeignAddress(address(addr)))?;
        if let Some((pool, handle)) = allocator.main_pool(likely)
            && let Ok(Freed { size, len, .. }) = pool.give_up(address(addr))
        {
            return Ok(couloir_torch_npu_block {
                pool: *handle,
                device: likely,
                size,
                len,
                ..Default::default()
            });
        }
        allocator.free_anywhere(address(addr))
    })
}

/// Whether a live block starts at `addr`, in those pools. If so it fills `block`.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_torch_npu_find(
    addr: *const c_void,
    block: &mut MaybeUninit<couloir_torch_npu_block>,
) -> bool {
    let find = |allocator: &Allocator| {
        let (pool, info) = allocator.ascend.block_containing(address(addr)).ok()?;
        (info.addressed && info.block.addr() == address(addr)).then(|| couloir_torch_npu_block {
            stream: pointer(info.stream.map_or(0, |stream| stream.handle)),
            set_number: info.set.map_or(0, PrivateSet::number),
            ..allocator.describe(&pool, info.size, info.len)
        })
    };
    ALLOCATOR.get().and_then(find).map(|found| block.write(found)).is_some()
}

/// Like `couloir_device_stats`, for those pools alone. torch_npu counts a segment pool's memory itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_torch_npu_stats(device: u32, stats: *mut couloir_stats) -> couloir_status {
    call(|| {
        let ours = ALLOCATOR.get().map(|it| it.ascend.budget(device).map(Budget::stats)).transpose()?;
        // SAFETY: the caller passes a struct as long as it says.
        unsafe { write_versioned(stats, ours.unwrap_or_default().into()) }
    })
}

/// Changes the limit of every device, whether or not it has a pool; 0 removes it.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_torch_npu_set_limit(limit: u64) -> couloir_status {
    call(|| {
        let ascend = &allocator()?.ascend;
        let set = |device| ascend.device(device).map(|device| device.budget().set_limit(unless_zero(limit)));
        Ok((0..ascend.runtime().device_count()).try_for_each(set)?)
    })
}

/// Lets the requests of `stream` have a set's free memory rather than run out, or for NULL stops that.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_torch_npu_lend_set(
    set: couloir_private_set,
    stream: Option<&couloir_stream>,
) -> couloir_status {
    call(|| set.with(|owned| Ok(owned.pool.lend_private_set(owned.set, stream.map(couloir_stream::id))?)))
}

/// Starts or stops a journal of the addresses at which the pool's memory comes and goes.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_torch_npu_keep_journal(pool: couloir_pool, on: bool) -> couloir_status {
    call(|| pool.visit(|pool| pool.keep_journal(on)))
}

/// Takes the oldest entry out of that journal, and returns whether there was one.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_torch_npu_next_change(
    pool: couloir_pool,
    range: &mut MaybeUninit<couloir_range>,
    has_come: &mut MaybeUninit<bool>,
) -> bool {
    let change = pool.visit(|pool| pool.next_memory_change()).ok().flatten();
    change.map(|change| (range.write(change.range.into()), has_come.write(change.has_come))).is_some()
}
