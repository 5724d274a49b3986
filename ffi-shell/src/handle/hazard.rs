//! Which handles are in use right now.
//!
//! A call stores its handle and then reads the table; a destroyer clears the table and then reads the hazards.
//! Each side needs a full fence in between, so that one of them sees the other. Calls are frequent and destroying
//! is rare, so the destroyer pays for both with `membarrier`, and a call makes no atomic read-modify-write at
//! all. Where the kernel refuses that, each side has its own fence.

use core::cell::Cell;
use core::ptr;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, compiler_fence, fence};
use core::time::Duration;
use std::boxed::Box;

use rustix::thread::{MembarrierCommand, membarrier};

/// Its own cache lines keep threads from slowing each other.
#[derive(Default)]
#[repr(align(128))]
struct Hazard {
    /// The handle in use, or zero.
    id: AtomicU64,
    /// The thread that has this hazard, or zero.
    owner: AtomicUsize,
    next: AtomicPtr<Hazard>,
}

/// The list only grows, to the most threads and nested calls that there have been at once.
static FIRST: AtomicPtr<Hazard> = AtomicPtr::new(ptr::null_mut());
const SHORTCUT_BITS: u32 = 10;
/// A thread's hazard by a hash of the thread, since thread-local storage costs a shared library a function call. It
/// is only a guess, checked against the owner, and is filled in only if the destroyer fences for all.
static SHORTCUTS: [AtomicPtr<Hazard>; 1 << SHORTCUT_BITS] =
    [const { AtomicPtr::new((&raw const NOBODYS).cast_mut()) }; 1 << SHORTCUT_BITS];
static NOBODYS: Hazard =
    Hazard { id: AtomicU64::new(0), owner: AtomicUsize::new(0), next: AtomicPtr::new(ptr::null_mut()) };

static SET_UP: AtomicBool = AtomicBool::new(false);
static DESTROYER_FENCES_ALL: AtomicBool = AtomicBool::new(false);

struct ReturnAtExit;

impl Drop for ReturnAtExit {
    fn drop(&mut self) {
        OWN.take().inspect(|hazard| hazard.owner.store(0, Release));
    }
}

std::thread_local! {
    static OWN: Cell<Option<&'static Hazard>> = const { Cell::new(None) };
    static AT_EXIT: ReturnAtExit = const { ReturnAtExit };
}

/// A number that no other live thread has.
#[inline(always)]
fn this_thread() -> usize {
    let thread: usize;
    // SAFETY: each of these only reads the thread pointer.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        core::arch::asm!("mov {}, fs:0", out(reg) thread, options(nostack, readonly, pure, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        core::arch::asm!("mrs {}, tpidr_el0", out(reg) thread, options(nostack, nomem, pure, preserves_flags));
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        (thread = libc::pthread_self() as usize);
    }
    thread
}

#[inline(always)]
fn shortcut(thread: usize) -> &'static AtomicPtr<Hazard> {
    &SHORTCUTS[thread.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (usize::BITS - SHORTCUT_BITS)]
}

fn hazards() -> impl Iterator<Item = &'static Hazard> {
    // SAFETY: a hazard is complete before it is linked in, and never freed.
    let follow = |link: &AtomicPtr<Hazard>| unsafe { link.load(Acquire).as_ref() };
    core::iter::successors(follow(&FIRST), move |hazard| follow(&hazard.next))
}

/// Keeps a handle's object alive until it is dropped.
pub(super) struct Announcement {
    hazard: &'static Hazard,
    /// Whether the hazard was taken for this call alone.
    borrowed: bool,
}

impl Announcement {
    #[inline(always)]
    pub(super) fn of(id: u64) -> Self {
        Self::by_shortcut(id).unwrap_or_else(|| Self::with_no_shortcut(id))
    }

    #[inline(always)]
    pub(super) fn by_shortcut(id: u64) -> Option<Self> {
        let thread = this_thread();
        // SAFETY: a shortcut always points to a hazard, and those are never freed.
        let hazard = unsafe { &*shortcut(thread).load(Acquire) };
        if hazard.owner.load(Relaxed) != thread || hazard.id.load(Relaxed) != 0 {
            return None;
        }
        hazard.id.store(id, Release);
        compiler_fence(SeqCst);
        Some(Self { hazard, borrowed: false })
    }

    #[cold]
    fn with_no_shortcut(id: u64) -> Self {
        let announcement = match OWN.get() {
            Some(hazard) if hazard.id.load(Relaxed) == 0 => Self { hazard, borrowed: false },
            _ => Self::with_another_hazard(),
        };
        announcement.hazard.id.store(id, Release);
        if !DESTROYER_FENCES_ALL.load(SeqCst) {
            fence(SeqCst);
            return announcement;
        }
        compiler_fence(SeqCst);
        let place = shortcut(this_thread());
        // SAFETY: as above.
        let holder = unsafe { &*place.load(Acquire) }.owner.load(Relaxed);
        // Two threads that took a shortcut from each other would both be slow.
        if !announcement.borrowed && (holder == 0 || !ptr::eq(shortcut(holder), place)) {
            place.store(ptr::from_ref(announcement.hazard).cast_mut(), Release);
        }
        announcement
    }

    /// For a thread's first call, a nested call, or one made while the thread exits.
    #[cold]
    fn with_another_hazard() -> Self {
        set_up();
        let claim = |hazard: &&Hazard| {
            hazard.owner.load(Relaxed) == 0
                && hazard.owner.compare_exchange(0, this_thread(), Acquire, Relaxed).is_ok()
        };
        let hazard = hazards().find(claim).unwrap_or_else(add_hazard);
        let kept = OWN.get().is_none() && AT_EXIT.try_with(|_| OWN.set(Some(hazard))).is_ok();
        Self { hazard, borrowed: !kept }
    }
}

impl Drop for Announcement {
    #[inline(always)]
    fn drop(&mut self) {
        self.hazard.id.store(0, Release);
        if self.borrowed {
            self.hazard.owner.store(0, Release);
        }
    }
}

fn add_hazard() -> &'static Hazard {
    let hazard: &Hazard = Box::leak(Box::new(Hazard { owner: this_thread().into(), ..Hazard::default() }));
    let _always = FIRST.fetch_update(AcqRel, Acquire, |first| {
        hazard.next.store(first, Relaxed);
        Some(ptr::from_ref(hazard).cast_mut())
    });
    hazard
}

fn set_up() {
    if SET_UP.load(Relaxed) || SET_UP.swap(true, Relaxed) {
        return;
    }
    // SAFETY: the handler is a plain function that lives as long as this library.
    unsafe { libc::pthread_atfork(None, None, Some(forget_other_threads)) };
    DESTROYER_FENCES_ALL.store(membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok(), SeqCst);
}

/// A forked child has only one thread, and must not wait for the calls of the others.
extern "C" fn forget_other_threads() {
    for hazard in hazards().filter(|hazard| hazard.owner.load(Relaxed) != this_thread()) {
        hazard.id.store(0, Relaxed);
        hazard.owner.store(0, Relaxed);
    }
}

/// Whether the calling thread is inside a call on this handle.
pub(super) fn is_announced_here(id: u64) -> bool {
    id != 0
        && hazards()
            .any(|hazard| hazard.owner.load(Acquire) == this_thread() && hazard.id.load(Relaxed) == id)
}

/// Waits for the calls that found `id` before it left the table. Returns `false` if it cannot know of them all,
/// as when a sandbox has since forbidden `membarrier`; the object must then be leaked.
pub(super) fn outwait(id: u64) -> bool {
    fence(SeqCst);
    if DESTROYER_FENCES_ALL.load(SeqCst) && membarrier(MembarrierCommand::PrivateExpedited).is_err() {
        return false;
    }
    for hazard in hazards() {
        while hazard.id.load(Acquire) == id {
            std::thread::sleep(Duration::from_micros(20));
        }
    }
    true
}
