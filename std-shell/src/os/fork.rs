//! The one `pthread_atfork` registry. Every lock is held across a fork, so the child finds none taken by a
//! thread that no longer exists. Nothing here allocates, since the global allocator is a member too.

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::sync::Mutex;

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
    /// Takes the member's locks of this rank, and keeps them.
    fn before_fork(&self, rank: Rank);

    /// Releases them.
    ///
    /// # Safety
    ///
    /// This thread must have called `before_fork` with this rank, and not yet undone it.
    unsafe fn after_fork(&self, rank: Rank, in_child: bool);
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
    hooked: bool,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry { head: Link::new(), hooked: false });
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// How many forks lie between the process that first used couloir and this one.
///
/// Whatever remembers it must first call [`watch`], or join the registry.
#[inline]
pub(crate) fn generation() -> u64 {
    GENERATION.load(Ordering::Relaxed)
}

/// Makes sure that forks are noticed, and returns the [`generation`].
pub(crate) fn watch() -> u64 {
    if !std::mem::replace(&mut REGISTRY.lock().hooked, true) {
        // The C library may allocate here, and holds its own lock while it runs the handlers: so not under ours.
        // SAFETY: the handlers are plain functions that live as long as this library.
        unsafe { libc::pthread_atfork(Some(prepare), Some(finish::<false>), Some(finish::<true>)) };
    }
    generation()
}

impl Link {
    pub(crate) const fn new() -> Self {
        Self { member: Cell::new(None), next: Cell::new(None) }
    }

    /// Registers `member`, unless this link is already in use. No ranked lock may be held.
    ///
    /// # Safety
    ///
    /// Neither the link nor the member may move or be dropped before [`Link::leave`].
    pub(crate) unsafe fn join(&self, member: &(dyn Member + 'static)) {
        watch();
        let registry = REGISTRY.lock();
        if self.member.get().is_none() {
            self.member.set(Some(member.into()));
            self.next.set(registry.head.next.replace(Some(self.into())));
        }
    }

    /// Takes the link out of the registry, if it is in it. No ranked lock may be held.
    pub(crate) fn leave(&self) {
        let registry = REGISTRY.lock();
        if let Some(before) = registry.links().find(|link| link.next.get() == Some(self.into())) {
            before.next.set(self.next.take());
            self.member.set(None);
        }
    }
}

impl Registry {
    fn links(&self) -> impl Iterator<Item = &Link> {
        // SAFETY: a link stays in place until it leaves, which needs the lock that `self` is borrowed from.
        std::iter::successors(Some(&self.head), |link| link.next.get().map(|next| unsafe { next.as_ref() }))
    }

    fn members(&self) -> impl Iterator<Item = &dyn Member> {
        // SAFETY: as in `links`.
        self.links().filter_map(|link| link.member.get().map(|member| unsafe { member.as_ref() }))
    }
}

extern "C" fn prepare() {
    let registry = REGISTRY.lock();
    for rank in RANKS {
        registry.members().for_each(|member| member.before_fork(rank));
    }
    std::mem::forget(registry);
}

extern "C" fn finish<const IN_CHILD: bool>() {
    // SAFETY: `prepare` took the lock on this thread, and forgot its guard.
    let registry = unsafe { REGISTRY.make_guard_unchecked() };
    GENERATION.fetch_add(IN_CHILD.into(), Ordering::Relaxed);
    for rank in RANKS.into_iter().rev() {
        // SAFETY: `prepare` locked these same members, since nobody could join or leave in between.
        registry.members().for_each(|member| unsafe { member.after_fork(rank, IN_CHILD) });
    }
}
