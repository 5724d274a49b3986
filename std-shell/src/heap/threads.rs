//! Each thread's caches, one for every heap that it has used.
//!
//! A thread's state has no destructor, so it works at any point in the thread's life. The caches go back in the
//! destructor of a `pthread` key, and whatever runs after that does without a cache.

use std::alloc::Layout;
use std::cell::Cell;
use std::num::NonZeroUsize;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering, compiler_fence};

use couloir_core::TableSource;
use couloir_core::internal::ThreadCache;
use once_cell::race::OnceNonZeroUsize;

use super::engine::Engine;
use crate::os::memory::OsTables;

/// The C library frees a little after a thread's destructors have run. A cache made for that would never go back.
const FREES_WITHOUT_CACHE: u32 = 32;

/// A cache in a mapping of its own, which keeps its engine alive.
struct ThreadEntry {
    cache: ThreadCache,
    engine: NonNull<Engine>,
    next: Cell<Option<NonNull<ThreadEntry>>>,
}

/// The mappings of entries that have gone, so that a short-lived thread makes no system call.
static SPARE_ENTRIES: [AtomicPtr<ThreadEntry>; 16] = [const { AtomicPtr::new(null_mut()) }; 16];

/// The cache of a thread that has none. It serves nothing, and spares the warm paths a test.
pub static NO_CACHE: ThreadCache = ThreadCache::new();

/// What one thread has of all heaps. It starts as the address of [`NO_CACHE`], and then zeros. The threads of one library must all keep it in the same way.
///
/// It has no constructor, since its address is kept until the thread exits:
///
/// ```compile_fail,E0599
/// let state = couloir::internal::ThreadState::new();
/// ```
///
/// ```compile_fail,E0277
/// let state: couloir::internal::ThreadState = Default::default();
/// ```
///
/// ```compile_fail,E0277
/// let state = couloir::internal::ThreadState::with(Clone::clone);
/// ```
///
/// Nor can the thread's own be kept:
///
/// ```compile_fail
/// let state = couloir::internal::ThreadState::with(|state| state);
/// ```
#[repr(C)]
pub struct ThreadState {
    current: Cell<*const ThreadCache>,
    entries: Cell<Option<NonNull<ThreadEntry>>>,
    frees: Cell<u32>,
    is_exiting: Cell<bool>,
    /// Whether it is in a slow path. A signal handler reads it.
    is_inside: AtomicBool,
}

thread_local! {
    static STATE: ThreadState = const {
        ThreadState { current: Cell::new(&raw const NO_CACHE), entries: Cell::new(None), frees: Cell::new(0), is_exiting: Cell::new(false), is_inside: AtomicBool::new(false) }
    };
}

impl ThreadState {
    /// The calling thread's, in Rust's own thread-local storage.
    #[inline(always)]
    pub fn with<T>(work: impl FnOnce(&Self) -> T) -> T {
        // SAFETY: it has no destructor, so it lasts as long as the thread.
        work(unsafe { &*STATE.with(std::ptr::from_ref) })
    }

    /// Runs a slow path.
    #[inline(always)]
    pub(super) fn inside<T>(&self, work: impl FnOnce() -> T) -> T {
        let was_inside = self.is_inside.load(Ordering::Relaxed);
        self.is_inside.store(true, Ordering::Relaxed);
        compiler_fence(Ordering::SeqCst);
        let result = work();
        compiler_fence(Ordering::SeqCst);
        self.is_inside.store(was_inside, Ordering::Relaxed);
        result
    }

    /// Whether the calling thread is in the middle of a call into a heap, which only a signal handler can find.
    pub(super) fn is_inside() -> bool {
        // SAFETY: the key is live, and `add_entry` stored this thread's state, wherever its library keeps that.
        let state =
            exit_key().and_then(|key| unsafe { libc::pthread_getspecific(key).cast::<Self>().as_ref() });
        state.is_some_and(|state| {
            state.is_inside.load(Ordering::Relaxed)
                || !std::ptr::eq(state.current(), &NO_CACHE) && state.current().is_in_use()
        })
    }

    /// The cache that this thread used last. It is valid until the thread's next call into this module.
    #[inline(always)]
    pub(super) fn current(&self) -> &ThreadCache {
        // SAFETY: an entry stops being the current one before it goes.
        unsafe { &*self.current.get() }
    }

    /// This thread's cache for `engine`, which becomes the current one. `None` if it cannot have one, or is not to yet.
    ///
    /// # Safety
    ///
    /// `engine` must be open, and stay so while the result is used, within the present call into the heap.
    #[inline]
    pub(super) unsafe fn cache_for(&self, engine: NonNull<Engine>, is_free: bool) -> Option<&ThreadCache> {
        // SAFETY: an entry lives until this thread removes it from its list: as it exits, or once the engine is closed.
        // The caller vouches for the engine.
        unsafe {
            let mut entries = std::iter::successors(self.entries.get(), |before| before.as_ref().next.get());
            let found = entries.find(|entry| entry.as_ref().engine == engine);
            self.current.set(&raw const (*found.or_else(|| self.add_entry(engine, is_free))?.as_ptr()).cache);
        }
        Some(self.current())
    }

    /// # Safety
    ///
    /// `engine` must be open.
    #[cold]
    unsafe fn add_entry(&self, engine: NonNull<Engine>, is_free: bool) -> Option<NonNull<ThreadEntry>> {
        let is_early =
            is_free && self.frees.replace(self.frees.get().saturating_add(1)) < FREES_WITHOUT_CACHE;
        // Until the destructor is in place the thread counts as exiting, since putting it there may allocate.
        if is_early || self.is_exiting.replace(true) {
            return None;
        }
        self.leave_closed_heaps();
        // SAFETY: the key is live, and the state lasts until its destructor has run.
        let is_watched = exit_key().is_some_and(
            |key| unsafe { libc::pthread_setspecific(key, std::ptr::from_ref(self).cast()) } == 0,
        );
        self.is_exiting.set(false);
        let spare =
            || SPARE_ENTRIES.iter().find_map(|spare| NonNull::new(spare.swap(null_mut(), Ordering::Acquire)));
        let entry = is_watched
            .then(spare)?
            .or_else(|| Some(OsTables.allocate(Layout::new::<ThreadEntry>())?.cast()))?;
        // SAFETY: the mapping fits an entry, which stays there until `leave_if` takes it out of the heap.
        unsafe {
            let next = Cell::new(self.entries.replace(Some(entry)));
            entry.write(ThreadEntry { cache: ThreadCache::new(), engine, next });
            engine.as_ref().heap.join(&entry.as_ref().cache);
        }
        Some(entry)
    }

    /// Makes the calling thread's next call into any heap take the slow path.
    pub(super) fn forget_current() {
        Self::with(|thread| thread.current.set(&raw const NO_CACHE));
    }

    /// Gives up this thread's caches of heaps that were dropped.
    pub(super) fn leave_closed_heaps(&self) {
        self.leave_if(|engine| engine.heap.is_closed());
    }

    fn leave_if(&self, wanted: impl Fn(&Engine) -> bool) {
        self.current.set(&raw const NO_CACHE);
        let mut rest = self.entries.take();
        while let Some(entry) = rest {
            // SAFETY: the entry is this thread's, and keeps its engine alive until it leaves. The last to leave a closed
            // heap is its only user.
            unsafe {
                let engine = entry.as_ref().engine;
                rest = entry.as_ref().next.get();
                // Leaving a lost heap would write to the slabs of the parent process.
                if !wanted(engine.as_ref()) || engine.as_ref().is_lost() {
                    entry.as_ref().next.set(self.entries.replace(Some(entry)));
                    continue;
                }
                if engine.as_ref().heap.leave(&entry.as_ref().cache) {
                    Engine::destroy(engine);
                }
                let keep = |spare: &AtomicPtr<_>| {
                    spare
                        .compare_exchange(null_mut(), entry.as_ptr(), Ordering::Release, Ordering::Relaxed)
                        .is_ok()
                };
                if !SPARE_ENTRIES.iter().any(keep) {
                    OsTables.deallocate(entry.cast(), Layout::new::<ThreadEntry>());
                }
            }
        }
    }
}

fn exit_key() -> Option<libc::pthread_key_t> {
    /// One more than the key.
    static KEY: OnceNonZeroUsize = OnceNonZeroUsize::new();

    extern "C" fn on_exit(state: *mut libc::c_void) {
        // SAFETY: `add_entry` stored this thread's state.
        let state = unsafe { &*state.cast::<ThreadState>() };
        state.is_exiting.set(true);
        state.leave_if(|_| true);
    }

    let mut key = 0;
    // SAFETY: `key` is valid to write, and one that lost the race was never shared.
    unsafe {
        if KEY.get().is_none()
            && libc::pthread_key_create(&mut key, Some(on_exit)) == 0
            && KEY.set(NonZeroUsize::MIN.saturating_add(key as usize)).is_err()
        {
            libc::pthread_key_delete(key);
        }
    }
    KEY.get().map(|key| (key.get() - 1) as libc::pthread_key_t)
}
