//! NumPy's `PyDataMem_Handler`, over a host pool.

use core::alloc::Layout;
use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ptr::NonNull;
use std::boxed::Box;

use couloir::internal::{AddressHeap, ThreadState};
use couloir::{Check, Pool, Refusal};

use crate::argument::{address, pointer};
use crate::call::{Outcome, call, call_with_out};
use crate::handle::Handle;
use crate::last_error::couloir_last_error;
use crate::pool::couloir_pool;
use crate::status::{COULOIR_OK, couloir_status};

const NAME: &[u8] = b"couloir";
/// A smaller array is tiny: a pool's record of it would be a large part of its cost. NumPy caches the same sizes.
const TINY: usize = 1 << 10;
/// NumPy's own allocator asks for huge pages from this size on.
const HUGE: usize = 4 << 20;

#[repr(C)]
struct Handler {
    name: [u8; 127],
    version: u8,
    arrays: &'static Arrays,
    malloc: extern "C" fn(&Arrays, usize) -> *mut c_void,
    calloc: extern "C" fn(&Arrays, usize, usize) -> *mut c_void,
    realloc: unsafe extern "C" fn(&Arrays, *mut c_void, usize) -> *mut c_void,
    free: unsafe extern "C" fn(&Arrays, *mut c_void, usize),
}

/// Where one handler's arrays go.
struct Arrays {
    pool: Pool,
    /// That of tiny arrays, if the heap's memory is as good for them as the pool's.
    heap_alignment: Option<usize>,
    /// NumPy's switch.
    wants_huge_pages: bool,
}

/// Makes a NumPy `PyDataMem_Handler` named "couloir" over a pool of host memory, to be wrapped in a capsule for
/// `PyDataMem_SetHandler`. It is never freed, since every array refers to its handler; the pool must not be destroyed
/// while an array is in it. When an allocation gives NULL, `couloir_last_error` says why.
///
/// If the pool is of the host's ordinary memory and neither records nor checks each block, arrays below 1 KiB come from a heap beside it, and
/// count in neither its figures nor its limit. `huge_pages` is NumPy's switch, which decides for arrays of 4 MiB or more,
/// unless the pool has chosen always or never.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_numpy_handler(
    pool: couloir_pool,
    huge_pages: bool,
    handler: Option<&mut MaybeUninit<*mut c_void>>,
) -> couloir_status {
    call_with_out(handler, || {
        let pool = pool.visit(|pool| Pool::clone(pool))?;
        if !pool.is_host_memory() {
            return Err(Refusal::Unsupported("NumPy arrays in memory that the CPU cannot touch").into());
        }
        let mut name = [0; 127];
        name[..NAME.len()].copy_from_slice(NAME);
        let heap_alignment = Some(pool.properties().alignment as usize)
            .filter(|&it| it < TINY && pool.is_ordinary_memory() && pool.check_level() < Check::Blocks);
        // The heap's threads call into this code as they exit.
        couloir::internal::stay_loaded();
        AddressHeap::ignore_limit_in_environment();
        let arrays = Box::leak(Box::new(Arrays { pool, heap_alignment, wants_huge_pages: huge_pages }));
        Ok(Box::into_raw(Box::new(Handler { name, version: 1, arrays, malloc, calloc, realloc, free }))
            .cast())
    })
}

#[inline(always)]
fn with_heap<T>(work: impl FnOnce(AddressHeap) -> T) -> T {
    ThreadState::with(|thread| work(AddressHeap(thread)))
}

#[inline(always)]
fn or_null(allocate: impl FnOnce() -> Outcome<u64>) -> *mut c_void {
    let mut addr = 0;
    call(|| allocate().map(|allocated| addr = allocated));
    pointer(addr)
}

impl Arrays {
    /// NumPy takes null for a failure, so even an empty array has a block.
    #[inline(always)]
    fn allocate(&self, size: usize, zeroed: bool) -> *mut c_void {
        let size = size.max(1);
        self.allocate_tiny(size, zeroed)
            .map_or_else(|| self.allocate_in_pool(size, zeroed), |block| block.as_ptr().cast())
    }

    #[inline(always)]
    fn allocate_tiny(&self, size: usize, zeroed: bool) -> Option<NonNull<u8>> {
        let align = self.heap_alignment.filter(|_| size < TINY && !self.pool.is_recording())?;
        let layout = Layout::from_size_align(size, align).ok()?;
        with_heap(|heap| {
            let cached = if zeroed { heap.try_allocate_zeroed(layout) } else { heap.try_allocate(layout) };
            cached.or_else(|| NonNull::new(heap.allocate(layout, zeroed)))
        })
    }

    #[inline(never)]
    fn allocate_in_pool(&self, size: usize, zeroed: bool) -> *mut c_void {
        or_null(|| {
            let request = self.pool.movable(size);
            let addr = if zeroed { self.pool.allocate_zeroed(request) } else { self.pool.allocate(request) }?;
            Ok(self.advised(addr, size))
        })
    }

    fn advised(&self, addr: u64, size: usize) -> u64 {
        if size >= HUGE {
            self.pool.advise_huge_pages(addr, self.wants_huge_pages);
        }
        addr
    }
}

extern "C" fn malloc(arrays: &Arrays, size: usize) -> *mut c_void {
    arrays.allocate(size, false)
}

extern "C" fn calloc(arrays: &Arrays, count: usize, each: usize) -> *mut c_void {
    arrays.allocate(count.saturating_mul(each), true)
}

/// # Safety
///
/// `old` must be null or live, and nothing else may use or free it during the call.
unsafe extern "C" fn realloc(arrays: &Arrays, old: *mut c_void, size: usize) -> *mut c_void {
    if old.is_null() {
        return malloc(arrays, size);
    }
    let Some(tiny) = AddressHeap::listed_size(old.cast()) else {
        return or_null(|| {
            // SAFETY: the caller's promise.
            Ok(arrays.advised(unsafe { arrays.pool.reallocate(address(old), size.max(1)) }?, size))
        });
    };
    let new = malloc(arrays, size);
    if !new.is_null() {
        // SAFETY: these are two live blocks of at least that many bytes, and both are ours.
        unsafe {
            old.copy_to_nonoverlapping(new, tiny.min(size));
            free(arrays, old, tiny);
        }
    }
    new
}

/// # Safety
///
/// `block` must be null or live. NumPy's `size` is not always the one that it asked for.
unsafe extern "C" fn free(arrays: &Arrays, block: *mut c_void, _size: usize) {
    match NonNull::new(block.cast::<u8>()) {
        // SAFETY: the block is live, and the heap's.
        Some(tiny) if AddressHeap::listed_size(tiny.as_ptr()).is_some() => with_heap(|heap| unsafe {
            if !heap.try_free_slot(tiny.as_ptr()) {
                heap.free(tiny);
            }
        }),
        Some(_) => complain_unless_ok(call(|| Ok(arrays.pool.free(address(block))?))),
        None => {}
    }
}

/// For a call that has no way to return its failure.
#[inline]
fn complain_unless_ok(status: couloir_status) {
    if status != COULOIR_OK {
        // SAFETY: the message is a C string until this thread's next failure.
        unsafe { super::logging::couloir_python_log_error(c"NumPy".as_ptr(), couloir_last_error()) }
    }
}
