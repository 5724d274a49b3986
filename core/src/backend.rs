//! The one trait between policy and platform.

use core::time::Duration;

use crate::Range;

/// How a backend supplies memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryKind {
    /// The caller adds ranges to the pool, and the backend supplies none.
    Fixed,
    /// Plain allocations, each given back whole.
    Segments,
    /// Pages behind reserved addresses.
    Pages,
}

bitflags::bitflags! {
    /// What a backend can do beyond its kind of memory.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Capabilities: u32 {
        /// [`Backend::move_page`] works. Without it the pool unmaps one page and maps another.
        const MOVE = 1;
        /// `map` and `unmap` take a run of pages, all or nothing. Without it they get one page a call.
        const RUNS = 1 << 1;
        /// Work is asynchronous and the fence calls work. Without it streams are ignored.
        const FENCES = 1 << 2;
        /// The CPU touches this memory, so even its own stream reuses a hole only once its work has finished.
        const CPU_ACCESS = 1 << 4;
        /// Newly mapped pages read as zero.
        const ZEROED = 1 << 5;
        /// [`Backend::alias`] and [`Backend::unalias`] work, and a page may be any multiple of the backend's. The pool
        /// then [stitches](crate::PoolConfig::stitch), and gives `map` and `unmap` one page a call.
        const ALIAS = 1 << 6;
        /// Others allocate from this device too, so the pool leaves them a
        /// [headroom](crate::PoolConfig::headroom). Needs [`Backend::memory_info`].
        const SHARED = 1 << 7;
    }
}

/// The fixed facts about a backend. Start from [`Properties::new`] and set what differs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Properties {
    /// How memory is supplied.
    pub kind: MemoryKind,
    /// What else the backend can do. Default: nothing.
    pub capabilities: Capabilities,
    /// Every block starts on, and takes, a multiple of this power of two. Default: 64.
    pub alignment: u64,
    /// Bytes that every block owns beyond its size. Default: 0.
    pub tail_padding: u64,
    /// The smallest page, or the unit of segment sizes: a power of two. Default: 2 MiB.
    pub page_size: u64,
    /// How many addresses to reserve at a time. The pool asks for more only for a larger block, and for
    /// less when refused. Default: 64 GiB.
    pub reservation: u64,
    /// The most that one reservation or segment can be. Default: no limit.
    pub largest_region: u64,
    /// Where a mapped page costs memory only as it is touched, the unit of that. Such a backend has no fences. Else 0.
    pub os_page: u64,
    /// Whether the pool is to ask for huge pages where memory is used densely.
    pub earns_huge_pages: bool,
}

impl Properties {
    /// The defaults for a kind of memory.
    #[must_use]
    pub const fn new(kind: MemoryKind) -> Self {
        Self {
            kind,
            capabilities: Capabilities::empty(),
            alignment: 64,
            tail_padding: 0,
            page_size: 2 << 20,
            reservation: 64 << 30,
            largest_region: u64::MAX,
            os_page: 0,
            earns_huge_pages: false,
        }
    }
}

/// A queue of device work, as the backend knows it.
///
/// A pool learns of a stream when a call first names it. Retire the stream from the pool before destroying
/// it; a later stream with the same handle then inherits nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Stream {
    /// The driver's handle. Zero is as good as any other value.
    pub handle: u64,
    /// The context that owns the stream, where the driver has contexts.
    pub context: u64,
}

impl Stream {
    /// A stream of a driver that has no contexts.
    #[must_use]
    pub const fn new(handle: u64) -> Self {
        Self { handle, context: 0 }
    }
}

/// A point in a stream's work. The value means something to the backend alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fence(pub u64);

/// A backend's view of its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// Bytes that nobody holds.
    pub free: u64,
    /// The capacity.
    pub total: u64,
}

impl MemoryInfo {
    /// A device on which `free` of `total` bytes are free.
    #[must_use]
    pub const fn new(free: u64, total: u64) -> Self {
        Self { free, total }
    }
}

/// How a backend call failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault<E> {
    /// No memory or addresses are left. The pool makes room, or asks for less, and tries again.
    Exhausted,
    /// The backend lacks the call.
    Unsupported,
    /// Anything else. The pool rolls back and passes the error to its caller.
    Failed(E),
}

impl<E> From<E> for Fault<E> {
    fn from(error: E) -> Self {
        Self::Failed(error)
    }
}

/// A failed move, after which the destination is not backed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MoveFault<E> {
    /// What went wrong.
    pub fault: Fault<E>,
    /// Whether the page could not be put back, and was released instead.
    pub source_lost: bool,
}

impl<E> MoveFault<E> {
    /// A move that failed with `fault`.
    pub const fn new(fault: Fault<E>, source_lost: bool) -> Self {
        Self { fault, source_lost }
    }
}

/// Supplies memory and fences to a pool. Implement the calls of your [`MemoryKind`] and [`Capabilities`].
///
/// The pool holds no lock during these calls, so they may block, run on several threads at once (never on
/// the same addresses or fence), and even allocate from the same pool. Unless it says otherwise, a call that
/// fails must have changed nothing. The pool gives memory back only after it has seen its work finish.
#[allow(unused_variables)]
pub trait Backend {
    /// The backend's own failures.
    type Error;

    /// The fixed facts, read once when the pool is made.
    fn properties(&self) -> Properties;

    /// Free and total bytes, if the backend can tell. Used for headroom and in error reports.
    fn memory_info(&self) -> Option<MemoryInfo> {
        None
    }

    /// Segments: allocates `len` bytes. The pool copes with any base address, but a base that is a multiple
    /// of [`Properties::alignment`] wastes nothing.
    fn allocate_segment(&self, len: u64) -> Result<u64, Fault<Self::Error>> {
        Err(Fault::Unsupported)
    }

    /// Segments: frees one whole segment.
    fn free_segment(&self, segment: Range) -> Result<(), Fault<Self::Error>> {
        Err(Fault::Unsupported)
    }

    /// Pages: reserves `len` addresses, starting on a multiple of [`Properties::page_size`].
    fn reserve(&self, len: u64) -> Result<u64, Fault<Self::Error>> {
        Err(Fault::Unsupported)
    }

    /// Pages: releases one whole reservation, in which nothing is mapped.
    fn release(&self, reservation: Range) -> Result<(), Fault<Self::Error>> {
        Err(Fault::Unsupported)
    }

    /// Pages, to [restore](crate::Pool::restore) a pool: takes a reservation from before a restart again, and leaves what is
    /// mapped in it as it is. If the restore fails it is not released, and may be asked for again.
    fn reserve_at(&self, reservation: Range) -> Result<(), Fault<Self::Error>> {
        Err(Fault::Unsupported)
    }

    /// Pages, to restore a pool: whether one `page` of such a reservation still has the memory that [`map`](Self::map)
    /// put there.
    fn is_mapped(&self, page: Range) -> Result<bool, Fault<Self::Error>> {
        Err(Fault::Unsupported)
    }

    /// Pages: whether others, such as the pools of other devices, may soon lack addresses. The pool then gives up the views
    /// that it keeps before it makes another.
    fn is_short_of_addresses(&self) -> bool {
        false
    }

    /// Pages: puts memory behind `pages`. Without [`Capabilities::RUNS`] that is one page of the pool's size,
    /// which may be a multiple of the backend's, and it is later moved and unmapped whole.
    fn map(&self, pages: Range) -> Result<(), Fault<Self::Error>> {
        Err(Fault::Unsupported)
    }

    /// Pages: gives the memory behind `pages` back to the device, and keeps the addresses.
    fn unmap(&self, pages: Range) -> Result<(), Fault<Self::Error>> {
        Err(Fault::Unsupported)
    }

    /// Pages: for a backend whose `unmap` can take memory from its addresses and then fail to give it back. Tries
    /// again, and returns the bytes that are still stranded. The pool counts them as held.
    fn release_stranded(&self) -> u64 {
        0
    }

    /// Pages: takes the memory from behind the one page `from` and puts it behind `to`. Its contents do not matter.
    fn move_page(&self, from: Range, to: u64) -> Result<(), MoveFault<Self::Error>> {
        Err(MoveFault::new(Fault::Unsupported, false))
    }

    /// Pages: maps the one `page`, as it was given to [`map`](Self::map), at the reserved addresses from `to` as well.
    ///
    /// Each byte is used through one address at a time, in stream order, and what is written through one address is
    /// never read through another. Different bytes of a page may be in use through different addresses at once, if
    /// they lie in different 4 KiB blocks. This may be called during a graph capture. After `Unsupported` the
    /// pool moves pages from then on.
    fn alias(&self, page: Range, to: u64) -> Result<(), Fault<Self::Error>> {
        Err(Fault::Unsupported)
    }

    /// Pages: removes the one mapping that [`alias`](Self::alias) made at `alias`. The page stays where else it is
    /// mapped, and may be in use there. The pool removes all of a page's aliases before it unmaps the page.
    fn unalias(&self, alias: Range) -> Result<(), Fault<Self::Error>> {
        Err(Fault::Unsupported)
    }

    /// With OS pages: how many bytes of these, which need not be mapped, are in memory.
    fn resident(&self, os_pages: Range) -> u64 {
        os_pages.len
    }

    /// With OS pages: gives back the memory of these, which stay usable and read as zero. Returns whether it did.
    fn purge(&self, os_pages: Range) -> bool {
        false
    }

    /// With OS pages: says whether a touch of these mapped pages is to bring in a whole huge page.
    fn advise_huge(&self, pages: Range, is_huge: bool) {}

    /// Records a fence after all the work queued on `stream` so far.
    fn record(&self, stream: Stream) -> Result<Fence, Fault<Self::Error>> {
        Err(Fault::Unsupported)
    }

    /// Whether `fence` has passed, without blocking. Several threads may query and wait for one fence at once.
    fn query(&self, fence: Fence) -> Result<bool, Fault<Self::Error>> {
        Err(Fault::Unsupported)
    }

    /// Blocks until `fence` has passed (`true`) or `timeout` is over (`false`). `Unsupported` says that it cannot pass
    /// while the caller waits, as on a stream that is being captured.
    fn wait(&self, fence: Fence, timeout: Duration) -> Result<bool, Fault<Self::Error>> {
        Err(Fault::Unsupported)
    }

    /// The pool is done with `fence`, which may not have passed.
    fn discard(&self, fence: Fence) {}

    /// Waits for all the work queued so far, on streams that the pool was never told of too. The pool calls it before a
    /// suspend or close, and before memory that any stream may have used goes to another owner or back to the backend.
    /// A backend whose streams are all named to the pool needs none.
    fn quiesce(&self) -> Result<(), Fault<Self::Error>> {
        Ok(())
    }
}
