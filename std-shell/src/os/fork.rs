//! The one `pthread_atfork` registry. Its members' locks are held across a fork, so the child finds none taken by a
//! thread that no longer exists. Any other lock is taken only by the [`Process`] that made it.
//!
//! Joining and forking allocate nothing, since the global allocator is a member too.

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

pub(crate) use rustix_futex_sync::{Mutex, RawMutex as OsLock};

use super::threads::current as this_thread;

/// The order in which locks are taken, at a fork and everywhere else.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rank {
    /// Locks under which memory may be allocated.
    Shell,
    /// The global allocator's own.
    Heap,
    Pool,
    Budget,
}

const RANKS: [Rank; 4] = [Rank::Shell, Rank::Heap, Rank::Pool, Rank::Budget];

/// Something whose locks must be held across a fork.
pub(crate) trait Member: Sync {
    fn rank(&self) -> Rank {
        Rank::Shell
    }

    /// Whether the calling thread may hold one of its locks, since a signal handler has interrupted it there.
    fn is_interrupted(&self) -> bool {
        false
    }

    /// Takes the member's locks, and keeps them.
    fn before_fork(&self);

    /// Releases them.
    ///
    /// # Safety
    ///
    /// This thread must have called `before_fork`, and not yet undone it.
    unsafe fn after_fork(&self, in_child: bool);
}

/// A member's place in the registry, kept beside it. The registry's lock guards its cells.
pub(crate) struct Link {
    member: Cell<Option<NonNull<dyn Member>>>,
    next: Cell<Option<NonNull<Link>>>,
}

// SAFETY: the cells are touched only under the registry's lock, and they point to `Sync` values.
unsafe impl Send for Link {}
// SAFETY: as above.
unsafe impl Sync for Link {}

struct Registry {
    /// Stands before the first member.
    head: Link,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry { head: Link::new() });
static GENERATION: AtomicU64 = AtomicU64::new(0);
/// Whether the C library has accepted the handlers.
static HOOKED: AtomicBool = AtomicBool::new(false);
/// The thread that holds the locks for a fork, and its calls of `prepare` that are not undone yet: one for each time the
/// handlers were registered. A library's thread-local would not do, since reading one can call `malloc`.
static FORKER: AtomicUsize = AtomicUsize::new(0);
static PREPARED: AtomicU32 = AtomicU32::new(0);
/// Whether this fork takes no lock, since it comes from a signal handler that has interrupted a member. With one thread none is
/// needed, and with several the child of a handler may not allocate anyway.
static IS_BARE: AtomicBool = AtomicBool::new(false);
/// The forking thread, for as long as it holds every lock.
static HOLDER: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static HOOKING: Cell<bool> = const { Cell::new(false) };
}

/// One of the processes that `fork` makes of this one: the number of forks that led to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(pub(super) u64);

impl Process {
    /// The calling process. From now on forks are noticed.
    pub fn current() -> Self {
        if !HOOKED.load(Ordering::Acquire) {
            register_handlers();
        }
        Self(GENERATION.load(Ordering::Relaxed))
    }

    /// Whether the caller is a forked child of this process.
    #[inline]
    pub fn has_forked(self) -> bool {
        self.0 != GENERATION.load(Ordering::Relaxed)
    }
}

/// A member that is in the registry for as long as it lives. Its own cache lines keep devices' locks apart.
#[derive(derive_more::Deref)]
#[repr(align(128))]
pub(crate) struct Registered<T>(#[deref] T, Link);

impl<T: Member + 'static> Registered<T> {
    pub(crate) fn new(make: impl FnOnce(&Weak<Self>) -> T) -> Arc<Self> {
        let this = Arc::new_cyclic(|this| Self(make(this), Link::new()));
        // SAFETY: the value stays in its `Arc`, and leaves the registry first thing when it is dropped.
        unsafe { this.1.join(&this.0) };
        this
    }
}

impl<T> Drop for Registered<T> {
    fn drop(&mut self) {
        self.1.leave();
    }
}

/// Whether the calling thread is forking, and holds every member's locks.
#[inline]
pub(crate) fn holds_every_lock() -> bool {
    let holder = HOLDER.load(Ordering::Relaxed);
    holder != 0 && holder == this_thread()
}

/// Calls `hook` in each child that is forked from now on.
pub fn on_fork(hook: fn()) {
    struct Hook(fn());

    impl Member for Hook {
        fn before_fork(&self) {}

        unsafe fn after_fork(&self, in_child: bool) {
            in_child.then(self.0);
        }
    }

    std::mem::forget(Registered::new(|_| Hook(hook)));
}

impl Link {
    pub(crate) const fn new() -> Self {
        Self { member: Cell::new(None), next: Cell::new(None) }
    }

    /// Registers `member`. No ranked lock may be held.
    ///
    /// # Safety
    ///
    /// Neither the link nor the member may move or be dropped before [`Link::leave`].
    pub(crate) unsafe fn join(&self, member: &(dyn Member + 'static)) {
        Process::current();
        let registry = REGISTRY.lock();
        self.member.set(Some(member.into()));
        self.next.set(registry.head.next.replace(Some(self.into())));
    }

    /// Takes the link out of the registry, if it is in it. No ranked lock may be held.
    pub(crate) fn leave(&self) {
        let registry = REGISTRY.lock();
        if let Some(before) = registry.links().find(|link| link.next.get() == Some(self.into())) {
            before.next.set(self.next.take());
        }
    }
}

impl Registry {
    fn links(&self) -> impl Iterator<Item = &Link> {
        // SAFETY: a link stays in place until it leaves, which needs the lock that `self` is borrowed from.
        std::iter::successors(Some(&self.head), |link| link.next.get().map(|next| unsafe { next.as_ref() }))
    }

    fn members(&self, rank: Rank) -> impl Iterator<Item = &dyn Member> {
        // SAFETY: as in `links`.
        let all = self.links().filter_map(|link| link.member.get().map(|member| unsafe { member.as_ref() }));
        all.filter(move |member| member.rank() == rank)
    }
}

/// Threads that race here each register the handlers, since a fork could catch one waiting for another. If the C
/// library is out of memory, the next call tries again.
#[cold]
fn register_handlers() {
    // The C library may allocate, and so come back here.
    if HOOKING.replace(true) {
        return;
    }
    // SAFETY: the handlers are plain functions, and the C library forgets them if it unloads this library.
    if unsafe { libc::pthread_atfork(Some(prepare), Some(finish::<false>), Some(finish::<true>)) } == 0 {
        HOOKED.store(true, Ordering::Release);
    }
    HOOKING.set(false);
}

extern "C" fn prepare() {
    if FORKER.load(Ordering::Relaxed) == this_thread() {
        PREPARED.fetch_add(1, Ordering::Relaxed);
        return;
    }
    let registry = REGISTRY.lock();
    FORKER.store(this_thread(), Ordering::Relaxed);
    PREPARED.store(1, Ordering::Relaxed);
    IS_BARE.store(registry.members(Rank::Heap).any(|member| member.is_interrupted()), Ordering::Relaxed);
    if !IS_BARE.load(Ordering::Relaxed) {
        RANKS.into_iter().flat_map(|rank| registry.members(rank)).for_each(|member| member.before_fork());
        HOLDER.store(this_thread(), Ordering::Relaxed);
    }
    std::mem::forget(registry);
}

extern "C" fn finish<const IN_CHILD: bool>() {
    if FORKER.load(Ordering::Relaxed) != this_thread() || PREPARED.fetch_sub(1, Ordering::Relaxed) != 1 {
        return;
    }
    HOLDER.store(0, Ordering::Relaxed);
    FORKER.store(0, Ordering::Relaxed);
    // SAFETY: `prepare` took the lock on this thread, and forgot its guard.
    let registry = unsafe { REGISTRY.make_guard_unchecked() };
    GENERATION.fetch_add(IN_CHILD.into(), Ordering::Relaxed);
    for rank in RANKS.into_iter().rev().filter(|_| !IS_BARE.load(Ordering::Relaxed)) {
        // SAFETY: `prepare` locked these same members, since nobody could join or leave in between.
        registry.members(rank).for_each(|member| unsafe { member.after_fork(IN_CHILD) });
    }
}
