//! A pool's settings, and one request.

use core::time::Duration;

use crate::{Capabilities, MemoryKind, PrivateSet, Properties, Refusal, Stream};

/// What a pool gives up in order to hold less.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Reuses the idle pages whose work has finished before it grows, and keeps its pages small. Holds the least.
    Tight,
    /// Stitches if it can, and otherwise grows. It moves pages only when memory is short. A repeating
    /// workload makes no driver call.
    Steady,
}

/// A pool's settings. Start from [`PoolConfig::new`] and set what differs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolConfig {
    /// What the pool gives up in order to hold less.
    pub mode: Mode,
    /// The one size of all pages: a power of two no smaller than the backend's page. Larger pages take fewer driver
    /// calls and waste more. Default: the backend's, but a `Steady` pool that stitches takes longer ones as it grows.
    pub page_size: Option<u64>,
    /// A free, or word that a stream has finished, gives idle bytes above this back, as far as it can without
    /// waiting. Default: keep everything.
    pub idle_budget: Option<u64>,
    /// The longest that one call waits in all, for queued work and for other threads. A call that runs out of time
    /// loses nothing, and can be repeated. Default: `Duration::MAX`, which is no deadline.
    pub timeout: Duration,
    /// Every block starts on, and takes, a multiple of this power of two. Default: the backend's alignment, which
    /// is also the least.
    pub alignment: Option<u64>,
    /// Whether blocks get the backend's [tail padding](crate::Properties::tail_padding). Turn it off only under an
    /// allocator that pads its own blocks. Default: `true`.
    pub tail_padding: bool,
    /// For a framework with PyTorch's rule: any stream may use a block without saying so, provided that the block's own
    /// stream waits for that work before its next use, and a launch may follow the free. A freed block then goes to
    /// nothing but its own stream until the pool has [waited for the whole device](crate::Backend::quiesce). The free of
    /// a block with [declared uses](crate::Pool::use_on) records their fences at once. Default: `false`.
    pub undeclared_uses: bool,
    /// Whether idle pages are mapped at a second address to make a block, where the backend
    /// [can](Capabilities::ALIAS). That needs no wait or unmap, as moving them does. Default: `true`.
    pub stitch: bool,
    /// Gives each block of a pool that stitches few pages, of up to 1 GiB, so that suspending and resuming take few
    /// driver calls. Freed memory is then reused less well. It gives way to `page_size`. Default: `false`.
    pub large_pages: bool,
    /// Device memory that the pool leaves to others for as long as idle memory can serve instead. No request is
    /// refused for it. Default: on a [shared](Capabilities::SHARED) device a sixteenth of it, up to 2 GiB; else none.
    pub headroom: Option<u64>,
    /// For a heap: the small zone is for slabs, which are aligned to their size, and for nothing else.
    pub keeps_slabs_apart: bool,
}

impl PoolConfig {
    /// The defaults, in `mode`.
    #[must_use]
    pub const fn new(mode: Mode) -> Self {
        Self {
            mode,
            page_size: None,
            idle_budget: None,
            timeout: Duration::MAX,
            alignment: None,
            tail_padding: true,
            undeclared_uses: false,
            stitch: true,
            large_pages: false,

            headroom: None,
            keeps_slabs_apart: false,
        }
    }

    /// The properties of a pool with these settings on such a `backend`.
    pub(crate) fn apply_to(&self, backend: Properties) -> Result<Properties, Refusal> {
        let (page_size, fixed) =
            (self.page_size.unwrap_or(backend.page_size), backend.kind == MemoryKind::Fixed);
        let alignment = self.alignment.unwrap_or(1).max(backend.alignment);
        let tail_padding = if self.tail_padding { backend.tail_padding } else { 0 };
        let mut capabilities = backend.capabilities;
        if !self.stitch || backend.kind != MemoryKind::Pages {
            capabilities.remove(Capabilities::ALIAS);
        }
        let rules = [
            (backend.alignment.is_power_of_two(), "the backend's alignment is not a power of two"),
            (self.alignment.is_none_or(u64::is_power_of_two), "the alignment is not a power of two"),
            (alignment.max(tail_padding) <= 1 << 32, "the alignment or tail padding is above 4 GiB"),
            (page_size.is_power_of_two(), "the page size is not a power of two"),
            (backend.page_size.is_power_of_two(), "the page size is not a power of two"),
            (page_size >= backend.page_size, "the page size is below the backend's"),
            (page_size <= backend.largest_region.min(1 << 40), "the page size is too large"),
            (fixed || page_size >= alignment, "the page size is below the alignment"),
        ];
        match rules.iter().find(|(holds, _)| !holds) {
            Some(&(_, broken)) => Err(Refusal::BadConfig(broken)),
            None => Ok(Properties { capabilities, page_size, alignment, tail_padding, ..backend }),
        }
    }
}

/// What to allocate. A bare `u64` converts into a request of that size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Request {
    pub(crate) size: u64,
    pub(crate) align: u64,
    pub(crate) stream: Option<Stream>,
    pub(crate) hint: Option<u64>,
    /// Whether nothing but the hint will do.
    pub(crate) is_exact: bool,
    pub(crate) set: Option<PrivateSet>,
    pub(crate) has_own_pages: bool,
    /// Whether a block with no stream is used only on the streams that are declared.
    pub(crate) is_declared: bool,
    pub(crate) is_overwritten: bool,
    pub(crate) tag: u16,
    pub(crate) addressed: bool,
}

impl Request {
    /// `size` bytes at the backend's alignment, on no stream.
    ///
    /// On a device, such a block may be used on any stream. Once it is freed, the next request with no stream can have it
    /// at once, as in GraphEngine, so order your streams among themselves. Anything else gets it only after the pool has
    /// waited for the whole device, or after a free with [`After::Nothing`].
    #[inline]
    pub const fn new(size: u64) -> Self {
        Self {
            size,
            align: 1,
            stream: None,
            hint: None,
            is_exact: false,
            set: None,
            has_own_pages: false,
            is_declared: false,
            is_overwritten: false,
            tag: 0,
            addressed: false,
        }
    }

    /// Starts the block on a multiple of `align`, a power of two.
    #[inline]
    pub const fn align(self, align: u64) -> Self {
        Self { align, ..self }
    }

    /// Orders the block on a stream. Work queued there may use it at once; anybody else only after that work.
    #[inline]
    pub fn on(self, stream: impl Into<Option<Stream>>) -> Self {
        Self { stream: stream.into(), is_declared: false, ..self }
    }

    /// Gives the block no stream of its own, and memory whose work has finished, so that any stream or the CPU may use it
    /// at once. The caller [declares](crate::Pool::use_on) each stream that does, and the free comes after those alone.
    #[inline]
    pub const fn declared(self) -> Self {
        Self { stream: None, is_declared: true, ..self }
    }

    /// Places the block at `addr` if that is free, aligned and ready, and otherwise as usual.
    #[inline]
    pub const fn hint(self, addr: u64) -> Self {
        Self { hint: Some(addr), is_exact: false, ..self }
    }

    /// Places the block at `addr`, or refuses with [`Refusal::NoRoom`]. It waits for earlier owners' work if it must.
    /// A private set keeps its addresses, so this can bring back any block that the set once had.
    #[inline]
    pub const fn at(self, addr: u64) -> Self {
        Self { hint: Some(addr), is_exact: true, ..self }
    }

    /// Takes the block from a private set, whether or not its stream is being captured. Once it is freed, only that
    /// set gets its memory.
    #[inline]
    pub fn in_set(self, set: impl Into<Option<PrivateSet>>) -> Self {
        Self { set: set.into(), ..self }
    }

    /// Whether the block gets new pages, or a new segment, that no other block will ever have. Another process that is
    /// given its memory then sees nothing else. Each such block costs driver calls, and it cannot be part of a capture.
    #[inline]
    pub const fn own_pages(self, has_own_pages: bool) -> Self {
        Self { has_own_pages, ..self }
    }

    /// Whether the caller itself fills the whole block at once, so that a pool with [checks](crate::Check) need not poison it.
    #[inline]
    pub const fn overwritten(self, is_overwritten: bool) -> Self {
        Self { is_overwritten, ..self }
    }

    /// Keeps a number with the block, which walks and look-ups report.
    #[inline]
    pub const fn tag(self, tag: u16) -> Self {
        Self { tag, ..self }
    }

    /// Whether the block can be freed by its address alone. By default only its handle can free it.
    #[inline]
    pub const fn addressed(self, addressed: bool) -> Self {
        Self { addressed, ..self }
    }

    /// The bytes asked for.
    #[inline]
    #[must_use]
    pub const fn size(&self) -> u64 {
        self.size
    }

    /// The stream asked for.
    #[inline]
    #[must_use]
    pub const fn stream(&self) -> Option<Stream> {
        self.stream
    }

    /// The alignment, the private set and the tag asked for.
    #[inline]
    #[must_use]
    pub const fn details(&self) -> (u64, Option<PrivateSet>, u16) {
        (self.align, self.set, self.tag)
    }
}

impl From<u64> for Request {
    #[inline]
    fn from(size: u64) -> Self {
        Self::new(size)
    }
}

/// The work that a free comes after. Streams named in [`Pool::use_on`](crate::Pool::use_on) count in every case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum After {
    /// The work queued so far on the stream that the block was allocated on. If it has none, on any stream.
    #[default]
    OwnStream,
    /// The work queued so far on this stream, which the caller has ordered after its other work on the block.
    Stream(Stream),
    /// None: the caller's work on the block is done.
    Nothing,
}
