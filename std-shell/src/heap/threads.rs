//! Each thread's caches, one for every heap that it has used.
//!
//! The thread-locals have no destructors, so they work at any point in a thread's life. The caches go back in the
//! destructor of a `pthread` key, and whatever runs after that does without a cache.

use std::alloc::Layout;
use std::cell::Cell;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use couloir_core::TableSource;
use couloir_core::heap_parts::ThreadCache;
use once_cell::race::OnceNonZeroUsize;

use super::engine::Engine;
use crate::os::{loader, memory::OsTables};

/// A cache in a mapping of its own, which keeps its engine alive.
struct ThreadEntry {
    cache: ThreadCache,
    engine: NonNull<Engine>,
    next: Cell<Option<NonNull<ThreadEntry>>>,
}

/// Stands in for a cache, so that the warm path need not check for none.
static NO_CACHE: ThreadCache = ThreadCache::new();

thread_local! {
    static CURRENT: Cell<*const ThreadCache> = const { Cell::new(&raw const NO_CACHE) };
    static ENTRIES: Cell<Option<NonNull<ThreadEntry>>> = const { Cell::new(None) };
    static EXITING: Cell<bool> = const { Cell::new(false) };
}

/// The cache that this thread used last, or one of no heap. It is valid until the thread's next call into this module.
#[inline(always)]
pub(super) fn current() -> *const ThreadCache {
    CURRENT.get()
}

/// This thread's cache for `engine`, which becomes the current one. `None` if it cannot have one.
///
/// # Safety
///
/// `engine` must be open, and stay so while the result is used, within the present call into the heap.
#[inline]
pub(super) unsafe fn cache_for<'a>(engine: NonNull<Engine>) -> Option<&'a ThreadCache> {
    // SAFETY: an entry lives until this thread removes it from its list: as it exits, or once the engine is closed.
    let entry = |at: Option<NonNull<ThreadEntry>>| at.map(|entry| unsafe { entry.as_ref() });
    let mut entries = std::iter::successors(entry(ENTRIES.get()), |before| entry(before.next.get()));
    // SAFETY: the caller's promise.
    let found =
        entries.find(|entry| entry.engine == engine).or_else(|| entry(unsafe { add_entry(engine) }))?;
    CURRENT.set(&found.cache);
    Some(&found.cache)
}

/// # Safety
///
/// `engine` must be open.
#[cold]
unsafe fn add_entry(engine: NonNull<Engine>) -> Option<NonNull<ThreadEntry>> {
    if EXITING.get() {
        return None;
    }
    leave_closed_heaps();
    // SAFETY: the key is live. Any value but null makes its destructor run.
    if unsafe { libc::pthread_setspecific(exit_key()?, engine.as_ptr().cast()) } != 0 {
        return None;
    }
    let entry = OsTables.allocate(Layout::new::<ThreadEntry>())?.cast::<ThreadEntry>();
    // SAFETY: the mapping fits an entry, which stays there until `leave_if` takes it out of the heap.
    unsafe {
        entry.write(ThreadEntry {
            cache: ThreadCache::new(),
            engine,
            next: Cell::new(ENTRIES.replace(Some(entry))),
        });
        engine.as_ref().heap.join(&entry.as_ref().cache);
    }
    Some(entry)
}

/// Gives up this thread's caches of heaps that were dropped.
pub(super) fn leave_closed_heaps() {
    leave_if(|engine| engine.heap.is_closed());
}

fn leave_if(wanted: impl Fn(&Engine) -> bool) {
    CURRENT.set(&raw const NO_CACHE);
    let mut rest = ENTRIES.take();
    while let Some(entry) = rest {
        // SAFETY: the entry is this thread's, and keeps its engine alive until it leaves. The last to leave a closed
        // heap is its only user.
        unsafe {
            let engine = entry.as_ref().engine;
            rest = entry.as_ref().next.get();
            if !wanted(engine.as_ref()) {
                entry.as_ref().next.set(ENTRIES.replace(Some(entry)));
                continue;
            }
            if engine.as_ref().heap.leave(&entry.as_ref().cache) {
                Engine::destroy(engine);
            }
            OsTables.deallocate(entry.cast(), Layout::new::<ThreadEntry>());
        }
    }
}

fn exit_key() -> Option<libc::pthread_key_t> {
    /// One more than the key.
    static KEY: OnceNonZeroUsize = OnceNonZeroUsize::new();

    extern "C" fn on_exit(_: *mut libc::c_void) {
        EXITING.set(true);
        leave_if(|_| true);
    }

    let mut key = 0;
    // SAFETY: `key` is valid to write.
    if KEY.get().is_none() && unsafe { libc::pthread_key_create(&mut key, Some(on_exit)) } == 0 {
        match KEY.set(NonZeroUsize::MIN.saturating_add(key as usize)) {
            // A thread may exit after a `dlclose`. Deleting the key then would race with that, and leak the heap.
            Ok(()) => loader::stay_loaded(),
            // SAFETY: a key that lost the race was never shared.
            Err(()) => _ = unsafe { libc::pthread_key_delete(key) },
        }
    }
    KEY.get().map(|key| (key.get() - 1) as libc::pthread_key_t)
}
