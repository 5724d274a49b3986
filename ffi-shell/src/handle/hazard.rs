//! Which handles are in use right now: a hazard for each thread, and one more for each nested call.
//!
//! The [protocol](super::protocol) needs a full fence on each side. Calls are frequent and destroying is rare, so the
//! destroyer pays for both with the OS's barrier, and a call makes no atomic read-modify-write at all. Where the
//! kernel refuses that, each side has its own fence. `arc-swap` makes two atomic read-modify-writes a call, and
//! more than doubles what a call through C costs.

use core::cell::Cell;
use core::ptr;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, compiler_fence, fence};
use core::time::Duration;
use std::boxed::Box;

use couloir::internal::{barrier, on_fork, wait_until};

use super::protocol::Hazard;

/// Its own cache lines keep threads from slowing each other.
#[repr(align(128))]
struct Record {
    hazard: Hazard,
    /// The thread that has this hazard, or zero.
    owner: AtomicUsize,
    next: AtomicPtr<Record>,
}

impl Record {
    const fn new(owner: usize) -> Self {
        Self {
            hazard: Hazard(AtomicU64::new(0)),
            owner: AtomicUsize::new(owner),
            next: AtomicPtr::new(ptr::null_mut()),
        }
    }
}

/// The list only grows, to the most threads and nested calls that there have been at once.
static FIRST: AtomicPtr<Record> = AtomicPtr::new(ptr::null_mut());
const SHORTCUT_BITS: u32 = 10;
/// A thread's hazard by a hash of the thread, since thread-local storage costs a shared library a function call. It
/// is only a guess, checked against the owner, and is filled in only if the destroyer fences for all.
static SHORTCUTS: [AtomicPtr<Record>; 1 << SHORTCUT_BITS] =
    [const { AtomicPtr::new((&raw const UNOWNED).cast_mut()) }; 1 << SHORTCUT_BITS];
static UNOWNED: Record = Record::new(0);

static SET_UP: AtomicBool = AtomicBool::new(false);
static DESTROYER_FENCES_ALL: AtomicBool = AtomicBool::new(false);

struct ReturnAtExit;

impl Drop for ReturnAtExit {
    fn drop(&mut self) {
        OWN.take().inspect(|record| record.owner.store(0, Release));
    }
}

std::thread_local! {
    static OWN: Cell<Option<&'static Record>> = const { Cell::new(None) };
    static AT_EXIT: ReturnAtExit = const { ReturnAtExit };
}

/// A number that no other live thread has.
#[inline(always)]
fn this_thread() -> usize {
    let thread: usize;
    cfg_if::cfg_if! {
        if #[cfg(target_arch = "x86_64")] {
            // SAFETY: it only reads the thread pointer.
            unsafe { core::arch::asm!("mov {}, fs:0", out(reg) thread, options(nostack, readonly, pure, preserves_flags)) };
        } else if #[cfg(target_arch = "aarch64")] {
            // SAFETY: it only reads the thread pointer.
            unsafe { core::arch::asm!("mrs {}, tpidr_el0", out(reg) thread, options(nostack, nomem, pure, preserves_flags)) };
        } else {
            thread = OWN.with(|own| ptr::from_ref(own).addr());
        }
    }
    thread
}

#[inline(always)]
fn shortcut(thread: usize) -> &'static AtomicPtr<Record> {
    &SHORTCUTS[thread.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (usize::BITS - SHORTCUT_BITS)]
}

fn records() -> impl Iterator<Item = &'static Record> {
    // SAFETY: a hazard is complete before it is linked in, and never freed.
    let follow = |link: &AtomicPtr<Record>| unsafe { link.load(Acquire).as_ref() };
    core::iter::successors(follow(&FIRST), move |record| follow(&record.next))
}

/// Keeps a handle's object alive until it is dropped.
pub(super) struct HazardGuard {
    record: &'static Record,
    /// Whether the hazard was taken for this call alone.
    borrowed: bool,
}

impl HazardGuard {
    #[inline(always)]
    pub(super) fn of(id: u64) -> Self {
        Self::by_shortcut(id).unwrap_or_else(|| Self::with_no_shortcut(id))
    }

    #[inline(always)]
    pub(super) fn by_shortcut(id: u64) -> Option<Self> {
        let thread = this_thread();
        // SAFETY: a shortcut always points to a hazard, and those are never freed.
        let record = unsafe { &*shortcut(thread).load(Acquire) };
        if record.owner.load(Relaxed) != thread || !record.hazard.protects(0) {
            return None;
        }
        record.hazard.protect(id, || compiler_fence(SeqCst));
        Some(Self { record, borrowed: false })
    }

    #[cold]
    fn with_no_shortcut(id: u64) -> Self {
        let guard = match OWN.get() {
            Some(record) if record.hazard.protects(0) => Self { record, borrowed: false },
            _ => Self::with_another_record(),
        };
        guard.record.hazard.protect(id, || fence(SeqCst));
        if !DESTROYER_FENCES_ALL.load(SeqCst) {
            return guard;
        }
        let place = shortcut(this_thread());
        // SAFETY: as above.
        let holder = unsafe { &*place.load(Acquire) }.owner.load(Relaxed);
        // Two threads that took a shortcut from each other would both be slow.
        if !guard.borrowed && (holder == 0 || !ptr::eq(shortcut(holder), place)) {
            place.store(ptr::from_ref(guard.record).cast_mut(), Release);
        }
        guard
    }

    /// For a thread's first call, a nested call, or one made while the thread exits.
    #[cold]
    fn with_another_record() -> Self {
        set_up();
        let claim = |record: &&Record| {
            record.owner.load(Relaxed) == 0
                && record.owner.compare_exchange(0, this_thread(), Acquire, Relaxed).is_ok()
        };
        let record = records().find(claim).unwrap_or_else(add_record);
        let kept = OWN.get().is_none() && AT_EXIT.try_with(|_| OWN.set(Some(record))).is_ok();
        Self { record, borrowed: !kept }
    }
}

impl Drop for HazardGuard {
    #[inline(always)]
    fn drop(&mut self) {
        self.record.hazard.clear();
        if self.borrowed {
            self.record.owner.store(0, Release);
        }
    }
}

fn add_record() -> &'static Record {
    let record: &Record = Box::leak(Box::new(Record::new(this_thread())));
    let _always = FIRST.fetch_update(AcqRel, Acquire, |first| {
        record.next.store(first, Relaxed);
        Some(ptr::from_ref(record).cast_mut())
    });
    record
}

fn set_up() {
    if SET_UP.load(Relaxed) || SET_UP.swap(true, Relaxed) {
        return;
    }
    on_fork(forget_other_threads);
    DESTROYER_FENCES_ALL.store(barrier(), SeqCst);
}

/// A forked child has only one thread, and must not wait for the calls of the others.
fn forget_other_threads() {
    for record in records().filter(|record| record.owner.load(Relaxed) != this_thread()) {
        record.hazard.clear();
        record.owner.store(0, Relaxed);
    }
}

/// Whether the calling thread is inside a call on this handle.
pub(super) fn is_used_here(id: u64) -> bool {
    id != 0
        && records().any(|record| record.owner.load(Acquire) == this_thread() && record.hazard.protects(id))
}

/// Waits for the calls that found `id` before it left the table. Returns `false` if it cannot know of them all,
/// as when a sandbox has since forbidden `membarrier`; the object must then be leaked.
pub(super) fn wait_for_readers(id: u64) -> bool {
    fence(SeqCst);
    if DESTROYER_FENCES_ALL.load(SeqCst) && !barrier() {
        return false;
    }
    let is_unused = || records().all(|record| !record.hazard.protects(id));
    wait_until(Duration::MAX, || is_unused().then_some(())).is_ok()
}
