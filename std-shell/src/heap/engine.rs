//! The part of a heap that threads point to. It has a mapping of its own, so the `HostHeap` is free to move.

use std::alloc::Layout;
use std::ptr::NonNull;

use couloir_core::heap_parts::{Geometry, ThreadedHeap};
use couloir_core::{Budget, Mode, Pool, PoolConfig, Range, TableSource};

use super::backend::{Alone, Memory};
use crate::fork::{Link, Member, Rank};
use crate::host::OsTables;

/// The heap comes first, since its address is the key of its thread caches.
#[repr(C)]
pub(super) struct Engine {
    pub(super) heap: ThreadedHeap<Memory, Alone>,
    link: Link,
}

impl Engine {
    /// A heap over the `given` range, or over at most `limit` bytes of the host.
    pub(super) fn create(
        geometry: Geometry,
        limit: Option<u64>,
        given: Option<Range>,
    ) -> Option<NonNull<Self>> {
        let memory = Memory::new(limit.unwrap_or(u64::MAX), given.is_some());
        let pool = Pool::new(memory, Alone(Budget::new(limit, 0)), PoolConfig::new(Mode::Tight), &OsTables);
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
    fn before_fork(&self, rank: Rank) {
        if rank == Rank::Heap {
            self.heap.before_fork();
        }
    }

    unsafe fn after_fork(&self, rank: Rank, in_child: bool) {
        if rank == Rank::Heap {
            // SAFETY: the caller's promise.
            unsafe { self.heap.after_fork(in_child) };
        }
    }
}
