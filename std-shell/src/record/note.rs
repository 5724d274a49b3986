//! What a recording keeps beyond the core's events.

use std::cell::Cell;

use couloir_core::{PrivateSet, Request, Stream};

thread_local! {
    /// Those of the request that this thread is making. The core emits each event on the thread that caused it.
    static CURRENT: Cell<Details> = const { Cell::new(Details::NONE) };
}

/// What a request asks for beyond its size and stream. 0 stands for nothing.
#[derive(Clone, Copy)]
pub(crate) struct Details {
    pub(super) align: u64,
    /// The private set's number.
    pub(super) set: u64,
    pub(super) tag: u64,
}

impl Details {
    pub(super) const NONE: Self = Self { align: 0, set: 0, tag: 0 };

    /// Whether a request has none.
    #[inline(always)]
    pub(crate) fn is_plain(request: Request) -> bool {
        matches!(request.details(), (1, None, 0))
    }

    pub(crate) fn of(request: Request) -> Self {
        let (align, set, tag) = request.details();
        let align = if Self::is_plain(request) { 0 } else { align };
        Self { align, set: set.map_or(0, PrivateSet::number), tag: tag.into() }
    }

    /// Gives these details to the block that `allocate` gets.
    pub(crate) fn during<T>(self, allocate: impl FnOnce() -> T) -> T {
        let outer = CURRENT.replace(self);
        let result = allocate();
        CURRENT.set(outer);
        result
    }

    pub(super) fn current() -> Self {
        CURRENT.get()
    }
}

/// Something that the pool's handle tells the recorder.
pub(crate) enum Note {
    Step,
    /// The pool's name, which tags its blocks from now on.
    Name(Box<str>),
    /// Requests on the stream come from this set from now on.
    Capture(Stream, Option<PrivateSet>),
    Release(PrivateSet),
    Withdrawal {
        addr: u64,
        stream: Stream,
        waiter: Stream,
    },
    Failure(Box<Failure>),
}

/// A request that ran out of memory, and how things stood then.
pub(crate) struct Failure {
    pub(crate) request: Request,
    pub(crate) held: u64,
    pub(crate) peak_held: u64,
    pub(crate) pending: u64,
    /// What more the pool could have had, if that is known.
    pub(crate) free: Option<u64>,
    /// What others held of the limit or the device, whichever ran short.
    pub(crate) outside: u64,
}
