//! The part of a heap that threads point to. It has a mapping of its own, so the `HostHeap` is free to move.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use couloir_core::internal::{BadFree, ClassMap, Geometry, HeapPlatform, ThreadedHeap};
use couloir_core::{Budget, Bytes, Mode, Platform, Pool, PoolConfig, Range, Refusal, TableSource};

use super::checker::Checker;
use super::settings;
use super::shared::Claim;
use crate::drivers::host::{HOST_PAGE, HostBackend};
use crate::os::fork::{Link, Member, Rank, holds_every_lock};
use crate::os::{complain, lock::HeapLock, memory::OsTables, threads};
use crate::{HostMemory, profile};

/// A heap with a limit has at least this many pages, so that partly used ones are a small share of it.
const PAGES_PER_LIMIT: u64 = 128;

/// A pool that has its budget to itself, and can sleep.
pub(super) struct Host(Budget<HeapLock>);

impl Platform for Host {
    type Lock = HeapLock;

    fn budget(&self) -> &Budget<HeapLock> {
        &self.0
    }

    /// During a fork no other thread can go on.
    fn pause(&self, time: std::time::Duration) -> bool {
        !holds_every_lock() && threads::pause(time)
    }
}

impl HeapPlatform for Host {
    #[cold]
    fn stop(&self, why: BadFree, block: NonNull<u8>) -> ! {
        match why {
            BadFree::Double => complain(format_args!("double free: {block:p} is free already")),
            BadFree::NoBlock => {
                complain(format_args!("invalid pointer: no live block of the heap starts at {block:p}"))
            }
        }
        std::process::abort()
    }

    fn is_sampling(&self) -> bool {
        profile::is_on()
    }

    fn calls_until_sample(&self, size: usize) -> u32 {
        profile::calls_until_sample(size)
    }

    fn add_sample(&self, block: NonNull<u8>, size: usize) -> bool {
        profile::add(block.addr().get(), size)
    }

    fn remove_sample(&self, block: NonNull<u8>) -> bool {
        profile::remove(block.addr().get())
    }
}

/// The heap comes first, since its address is the key of its thread caches.
#[repr(C)]
pub(super) struct Engine {
    pub(super) heap: ThreadedHeap<HostBackend, Host>,
    pub(super) checker: Checker,
    claim: Option<Claim>,
    /// Whether the calling thread is in the middle of a call into any heap.
    is_inside: fn() -> bool,
    /// The requests that the limit has refused.
    refusals: AtomicU64,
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
        (when_lost, is_inside): (fn(), fn() -> bool),
    ) -> Result<NonNull<Self>, Refusal> {
        let page = 1 << (limit.unwrap_or(u64::MAX) / PAGES_PER_LIMIT).clamp(1, HOST_PAGE).ilog2();
        let backend =
            if given.is_some() { HostBackend::fixed() } else { HostBackend::new(page, memory, limit)? };
        let claim = given.map(|range| Claim::take(range.addr, when_lost)).transpose()?.flatten();
        let (given, mut config) = (given.or(backend.fixed_range()), PoolConfig::new(Mode::Tight));
        config.keeps_slabs_apart = true;
        let pool = Pool::new(backend, Host(Budget::new(limit)), config, &OsTables);
        given.map_or(Ok(()), |range| pool.add_range(range))?;
        let engine = OsTables.allocate(Layout::new::<Self>()).ok_or(Refusal::TablesFull)?.cast::<Self>();
        // SAFETY: the mapping fits an engine, which stays there until `destroy` has left the registry. Tables are zeroed.
        unsafe {
            ThreadedHeap::init(&raw mut (*engine.as_ptr()).heap, pool, geometry, (classes, &OsTables));
            (&raw mut (*engine.as_ptr()).checker).write(Checker::default());
            (&raw mut (*engine.as_ptr()).claim).write(claim);
            (&raw mut (*engine.as_ptr()).is_inside).write(is_inside);
            (&raw mut (*engine.as_ptr()).refusals).write(AtomicU64::new(0));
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

    /// Makes an `attempt` to get `size` bytes. If the limit refuses it, that is said, and the profile written.
    #[inline]
    pub(super) fn reporting(
        &self,
        size: usize,
        attempt: impl Fn() -> Option<NonNull<u8>>,
    ) -> Option<NonNull<u8>> {
        attempt().or_else(|| {
            let limit = self.heap.limit()?;
            if profile::is_writing_here() {
                return self.heap.past_limit(attempt);
            }
            self.report_limit(limit, size);
            None
        })
    }

    #[cold]
    fn report_limit(&self, limit: usize, size: usize) {
        let count = self.refusals.fetch_add(1, Relaxed) + 1;
        if count.is_power_of_two() && !settings::is_log_off() {
            let held = self.heap.pool().platform().budget().held();
            let [limit, size, held, used] =
                [limit as u64, size as u64, held, self.heap.used_bytes() as u64].map(Bytes);
            complain(format_args!(
                "the heap's limit of {limit} is reached: {size} was refused, with {used} in use of {held} held (refusal {count})"
            ));
        }
        profile::write_at_limit();
    }

    /// Comes before the heap is dropped, with whatever is still live in it.
    pub(super) fn forget_samples(&self) {
        if profile::is_on() {
            self.heap.for_each_region(|region| profile::remove_if(|addr| region.contains(addr as u64)));
        }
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

    fn is_interrupted(&self) -> bool {
        (self.is_inside)()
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
