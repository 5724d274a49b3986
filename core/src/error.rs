//! What can go wrong. Every failure leaves live blocks and invariants intact.

use core::fmt;

use crate::Range;

/// A failed pool call. `E` is the backend's own error.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error<E> {
    /// Everything was tried, and the request does not fit.
    #[error(transparent)]
    OutOfMemory(#[from] OutOfMemory),
    /// The call was not carried out.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The backend failed.
    #[error(transparent)]
    Backend(E),
}

/// Why a call was not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// A block of no bytes was asked for.
    #[error("a block must have at least one byte")]
    ZeroSize,
    /// The size overflows once it is padded and rounded.
    #[error("a size of {0} bytes is beyond any address space")]
    TooLarge(u64),
    /// The alignment is not a power of two.
    #[error("an alignment of {0} is not a power of two")]
    BadAlignment(u64),
    /// The range wraps, holds no whole unit, or overlaps one that is already managed.
    #[error("the range of {} bytes at {:#x} is too short, wraps or overlaps another", .0.len, .0.addr)]
    BadRange(Range),
    /// A setting cannot be honoured.
    #[error("bad configuration: {0}")]
    BadConfig(&'static str),
    /// No hole fits: from a [`Placer`](crate::Placer), or for a resize in place.
    #[error("no hole fits the request")]
    NoRoom,
    /// The bookkeeping tables are full and their source has no more.
    #[error("the bookkeeping tables are full")]
    TablesFull,
    /// The handle's block was already freed, or comes from elsewhere.
    #[error("the handle of the block at {0:#x} is stale, or belongs to another pool")]
    StaleHandle(u64),
    /// The address lies outside all managed ranges.
    #[error("address {0:#x} does not belong to this pool")]
    ForeignAddress(u64),
    /// The address lies in free memory, as after a double free.
    #[error("address {0:#x} is not allocated: was it freed twice?")]
    NotAllocated(u64),
    /// The address lies inside a block, not at its start.
    #[error("address {addr:#x} is inside the block at {block:#x}, not at its start")]
    InteriorAddress {
        /// The address given.
        addr: u64,
        /// The start of the block around it.
        block: u64,
    },
    /// The block can be reached only through its handle.
    #[error("the block at {0:#x} is owned by a handle and cannot be freed by address")]
    OwnedByHandle(u64),
    /// A pinned block is in the way.
    #[error("memory is pinned: borrowed, in a copy or registered for remote access")]
    Pinned,
    /// The block has no pin to remove.
    #[error("the block is not pinned")]
    NotPinned,
    /// The pool has given its pages back.
    #[error("the pool is suspended: resume it first")]
    Suspended,
    /// There is nothing to resume.
    #[error("the pool is not suspended")]
    NotSuspended,
    /// The call would wait, query or unmap, which a graph capture forbids.
    #[error("a graph capture is under way")]
    Capturing,
    /// The stream has no capture to end.
    #[error("the stream is not capturing")]
    NotCapturing,
    /// The private set was released, or never made.
    #[error("no such private set")]
    UnknownSet,
    /// Another thread is in the middle of work that this call would disturb.
    #[error("the pool is busy on another thread")]
    Busy,
    /// [`Pool::try_allocate`](crate::Pool::try_allocate) found the lock held, or no memory ready.
    #[error("the request cannot be served without blocking")]
    WouldBlock,
    /// The address has no memory behind it to retire.
    #[error("no memory is mapped at {0:#x}")]
    NotBacked(u64),
    /// The buffer cannot hold the list.
    #[error("the list needs a buffer of {needed} bytes")]
    BufferTooSmall {
        /// The length of the list.
        needed: u64,
    },
    /// A saved list is damaged, contradicts itself, or was saved with other settings.
    #[error("the saved list cannot be used: {0}")]
    BadInventory(&'static str),
    /// There already are ranges, reservations or keys.
    #[error("a list can be restored only before any range, block or key is added")]
    NotEmpty,
    /// Queued work did not finish within the timeout that the caller set.
    #[error("timed out waiting for queued work")]
    TimedOut,
    /// The arena's blocks would take more than its quota.
    #[error("the arena would need {needed} bytes, and its quota is {quota}")]
    QuotaExceeded {
        /// The quota.
        quota: u64,
        /// What the blocks would take with this one.
        needed: u64,
    },
    /// The arena has been reset or rewound to before the mark, or the mark is another arena's.
    #[error("the mark is stale, or belongs to another arena")]
    StaleMark,
    /// No block has the key.
    #[error("no block has this key")]
    UnknownKey,
    /// The key is known, and its block is smaller than asked.
    #[error("the key's block has {size} bytes, and {requested} were asked for")]
    KeyTooSmall {
        /// The block's size.
        size: u64,
        /// The size asked for.
        requested: u64,
    },
    /// The key is known, and its block is not aligned as asked.
    #[error("the key's block at {addr:#x} is not aligned to {align}")]
    KeyMisaligned {
        /// The block's address.
        addr: u64,
        /// The alignment asked for.
        align: u64,
    },
    /// The key is known, and its block is not at the address asked for.
    #[error("the key's block is at {addr:#x}, and {requested:#x} was asked for")]
    KeyElsewhere {
        /// The block's address.
        addr: u64,
        /// The address asked for.
        requested: u64,
    },
    /// The pool was closed.
    #[error("the pool is closed")]
    Closed,
    /// Device memory does not survive `fork`.
    #[error("device memory cannot be used in a forked child: start the process with spawn instead")]
    Forked,
    /// The backend, or this kind of memory, cannot do it.
    #[error("not supported: {0}")]
    Unsupported(&'static str),
}

/// What ran short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Shortage {
    /// The budget's own limit was reached.
    Limit,
    /// The backend has no more memory that is left to others.
    DeviceFull,
    /// Enough bytes are free, but not in one piece, and they cannot be moved together.
    Fragmentation,
    /// Enough bytes were freed, but the work that uses them has not finished.
    WorkQueued,
    /// The backend has no more addresses to reserve.
    Addresses,
    /// The block is larger than the backend can ever supply in one piece.
    BlockTooLarge,
}

/// An allocation that failed for lack of memory, with the pool's figures at that moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// What ran short.
    pub cause: Shortage,
    /// The bytes asked for.
    pub requested: u64,
    /// Bytes in this pool's live blocks.
    pub live_bytes: u64,
    /// Bytes that this pool holds from the backend.
    pub held_bytes: u64,
    /// Freed bytes whose work is not known to have finished.
    pub pending_bytes: u64,
    /// Bytes that the other pools of the budget hold.
    pub held_by_siblings: u64,
    /// The budget's limit.
    pub limit: Option<u64>,
    /// What the backend reports as free, if it can tell.
    pub device_free: Option<u64>,
}

impl core::error::Error for OutOfMemory {}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = match self.cause {
            Shortage::Limit => "the limit is reached",
            Shortage::DeviceFull => "the device is full",
            Shortage::Fragmentation => "the free memory is fragmented",
            Shortage::WorkQueued => "freed memory is still in use by queued work",
            Shortage::Addresses => "no more addresses can be reserved",
            Shortage::BlockTooLarge => "that is more than this machine can supply in one block",
        };
        write!(f, "out of memory for {}: {cause} (", Bytes(self.requested))?;
        write!(
            f,
            "live {}, held {}, pending {}",
            Bytes(self.live_bytes),
            Bytes(self.held_bytes),
            Bytes(self.pending_bytes)
        )?;
        let siblings = Some(self.held_by_siblings).filter(|&held| held > 0);
        for (name, bytes) in
            [("other pools", siblings), ("limit", self.limit), ("device free", self.device_free)]
        {
            if let Some(bytes) = bytes {
                write!(f, ", {name} {}", Bytes(bytes))?;
            }
        }
        f.write_str(")")
    }
}

/// A broken invariant, found by a self-check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("broken invariant: {0}")]
pub struct Corruption(pub(crate) &'static str);

/// Passes if `holds`, and otherwise names the `rule` that was broken.
pub(crate) fn require(holds: bool, rule: &'static str) -> Result<(), Corruption> {
    if holds { Ok(()) } else { Err(Corruption(rule)) }
}

/// Displays a byte count in binary units, such as `1.50 GiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.checked_ilog2().unwrap_or(0) / 10;
        let Some(unit) = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"].get((power as usize).wrapping_sub(1))
        else {
            return write!(f, "{} B", self.0);
        };
        // Integer arithmetic keeps float formatting out of firmware.
        let hundredths = ((u128::from(self.0) * 200) >> (10 * power)).div_ceil(2) as u32;
        write!(f, "{}.{:02} {unit}", hundredths / 100, hundredths % 100)
    }
}
