//! The part of a heap that threads point to. It has a mapping of its own, so the `HostHeap` is free to move.

use std::alloc::Layout;
use std::ptr::NonNull;

use couloir_core::heap_parts::{Geometry, ThreadedHeap};
use couloir_core::{Budget, Mode, Platform, Pool, PoolConfig, Range, TableSource};

use crate::drivers::host::{HOST_PAGE, HostBackend};
use crate::os::fork::{Link, Member, OsLock, Rank};
use crate::os::{memory::OsTables, threads};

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
    link: Link,
}

impl Engine {
    /// A heap over the `given` range, or over at most `limit` bytes of the host.
    pub(super) fn create(
        geometry: Geometry,
        limit: Option<u64>,
        given: Option<Range>,
    ) -> Option<NonNull<Self>> {
        let page = 1 << (limit.unwrap_or(u64::MAX) / PAGES_PER_LIMIT).clamp(1, HOST_PAGE).ilog2();
        let memory = if given.is_some() { HostBackend::FIXED } else { HostBackend::paged(page) };
        let pool =
            Pool::new(memory, HeapPlatform(Budget::new(limit, 0)), PoolConfig::new(Mode::Tight), &OsTables);
        given.map_or(Ok(()), |range| pool.add_range(range)).ok()?;
        let engine = OsTables.allocate(Layout::new::<Self>())?.cast::<Self>();
        // SAFETY: the mapping fits an engine, which stays there until `destroy` has left the registry.
        unsafe {
            ThreadedHeap::init(&raw mut (*engine.as_ptr()).heap, pool, geometry);
            (&raw mut (*engine.as_ptr()).link).write(Link::new());
            engine.as_ref().link.join(engine.as_ref());
        }
        Some(engine)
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
        self.heap.before_fork();
    }

    unsafe fn after_fork(&self, in_child: bool) {
        // SAFETY: the caller's promise.
        unsafe { self.heap.after_fork(in_child) };
    }
}
