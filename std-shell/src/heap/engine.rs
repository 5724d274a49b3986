//! The part of a heap that threads point to. It has a mapping of its own, so the `HostHeap` is free to move.

use std::alloc::Layout;
use std::ffi::CStr;
use std::ptr::NonNull;

use couloir_core::internal::{ClassMap, Geometry, ThreadedHeap};
use couloir_core::{Budget, Mode, Platform, Pool, PoolConfig, Range, Refusal, TableSource};

use super::checker::Checker;
use super::shared::Claim;
use crate::drivers::host::{HOST_PAGE, HostBackend};
use crate::os::fork::{Link, Member, OsLock, Rank};
use crate::os::{complain, memory::OsTables, threads};
use crate::{HostMemory, HugePages};

/// A heap with a limit has at least this many pages, so that partly used ones are a small share of it.
const PAGES_PER_LIMIT: u64 = 128;

/// A pool that has its budget to itself, and can sleep.
pub(super) struct HeapPlatform(Budget<OsLock>);

impl Platform for HeapPlatform {
    type Lock = OsLock;

    fn budget(&self) -> &Budget<OsLock> {
        &self.0
    }

    fn pause(&self, time: std::time::Duration) -> bool {
        threads::pause(time)
    }
}

/// The heap comes first, since its address is the key of its thread caches.
#[repr(C)]
pub(super) struct Engine {
    pub(super) heap: ThreadedHeap<HostBackend, HeapPlatform>,
    pub(super) checker: Checker,
    claim: Option<Claim>,
    link: Link,
}

impl Engine {
    /// A heap over the `given` range, or over at most `limit` bytes of the host's `memory`. A forked child calls
    /// `when_lost` if the range is shared with its parent.
    pub(super) fn create(
        geometry: Geometry,
        (limit, memory): (Option<u64>, HostMemory),
        given: Option<Range>,
        classes: Option<&'static ClassMap>,
        when_lost: fn(),
    ) -> Result<NonNull<Self>, Refusal> {
        let page = 1 << (limit.unwrap_or(u64::MAX) / PAGES_PER_LIMIT).clamp(1, HOST_PAGE).ilog2();
        let memory = HostMemory { huge_pages: memory.huge_pages.or_else(huge_pages_from_env), ..memory };
        let backend =
            if given.is_some() { HostBackend::FIXED } else { HostBackend::new(page, memory, limit)? };
        let claim = given.map(|range| Claim::take(range.addr, when_lost)).transpose()?.flatten();
        let (given, mut config) = (given.or(backend.fixed_range()), PoolConfig::new(Mode::Tight));
        config.keeps_slabs_apart = true;
        let pool = Pool::new(backend, HeapPlatform(Budget::new(limit)), config, &OsTables);
        given.map_or(Ok(()), |range| pool.add_range(range))?;
        let engine = OsTables.allocate(Layout::new::<Self>()).ok_or(Refusal::TablesFull)?.cast::<Self>();
        // SAFETY: the mapping fits an engine, which stays there until `destroy` has left the registry. Tables are zeroed.
        unsafe {
            let classes = classes.map(|map| (map, &OsTables as &dyn TableSource));
            ThreadedHeap::init(&raw mut (*engine.as_ptr()).heap, pool, geometry, classes);
            (&raw mut (*engine.as_ptr()).checker).write(Checker::default());
            (&raw mut (*engine.as_ptr()).claim).write(claim);
            (&raw mut (*engine.as_ptr()).link).write(Link::new());
            engine.as_ref().link.join(engine.as_ref());
        }
        Ok(engine)
    }

    /// Whether this is a forked child, and the heap's memory is still its parent's.
    #[inline]
    pub(super) fn is_lost(&self) -> bool {
        self.claim.as_ref().is_some_and(Claim::is_lost)
    }

    /// In a checking build, ends the process unless the block is live, and has the layout if one is given.
    #[inline(always)]
    pub(super) fn check_out(&self, block: NonNull<u8>, layout: Option<Layout>) -> Layout {
        self.checker.remove(block, layout, || self.heap.pool().owns(block.addr().get() as u64))
    }

    /// # Safety
    ///
    /// `engine` must come from [`create`](Self::create), and nothing may use it again.
    pub(super) unsafe fn destroy(engine: NonNull<Self>) {
        // SAFETY: the caller's promise.
        unsafe {
            engine.as_ref().link.leave();
            engine.drop_in_place();
            OsTables.deallocate(engine.cast(), Layout::new::<Self>());
        }
    }
}

impl Member for Engine {
    /// Even the pool's lock is taken at the heap's rank: nothing else is ever locked under it.
    fn rank(&self) -> Rank {
        Rank::Heap
    }

    fn before_fork(&self) {
        self.checker.before_fork();
        self.heap.before_fork();
    }

    unsafe fn after_fork(&self, in_child: bool) {
        // SAFETY: the caller's promise.
        unsafe {
            self.heap.after_fork(in_child);
            self.checker.after_fork();
        }
        if let Some(claim) = self.claim.as_ref().filter(|_| in_child) {
            claim.lose();
        }
    }
}

/// The standard library's look-up would allocate. A global allocator has nobody to refuse, so it only complains.
fn huge_pages_from_env() -> Option<HugePages> {
    // SAFETY: the name is a C string, and so is a value. It is read at once, as any user of the environment does.
    let value = unsafe {
        NonNull::new(libc::getenv(c"COULOIR_HUGE_PAGES".as_ptr())).map(|it| CStr::from_ptr(it.as_ptr()))
    };
    let choice = value.filter(|value| !value.is_empty())?.to_str().unwrap_or_default().parse();
    choice.inspect_err(|reason| complain(format_args!("COULOIR_HUGE_PAGES is ignored: {reason}"))).ok()
}
