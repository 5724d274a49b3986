//! What can go wrong in the manager.

use std::fmt;

use couloir_core::{Range, Refusal};

use super::{Holding, MemType};
use crate::DriverError;

/// The result of a manager's call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed call. One mistake gives the same error in every allocator, and live blocks are intact after any.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request does not fit.
    #[error(transparent)]
    OutOfMemory(Box<OutOfMemory>),
    /// A pool refused the call, or a driver failed.
    #[error(transparent)]
    Pool(#[from] crate::Error),
    /// The manager is not initialized, or the handle comes from before it was last finalized.
    #[error("the memory manager is not initialized, or was finalized after this handle was made")]
    NotInitialized,
    /// The value is not a memory type.
    #[error("{0:#x} is not a known memory type")]
    UnknownType(u32),
    /// The type was not given to `initialize`.
    #[error("memory type {0} has not been initialized")]
    TypeNotInitialized(MemType),
    /// The session has nothing in this type on this device.
    #[error("session {0} has no memory of this type on this device")]
    UnknownSession(u64),
    /// The session has nothing on the device named, and has blocks on another.
    #[error("session {session} has its memory on device {device}, not on device {named}")]
    #[non_exhaustive]
    SessionElsewhere {
        /// The session's number.
        session: u64,
        /// A device that it has blocks on.
        device: u32,
        /// The device that was named.
        named: u32,
    },
    /// The session has been opened, or has allocated, already.
    #[error("session {0} is already open")]
    SessionExists(u64),
    /// The type has an RDMA pool on this device already.
    #[error("the RDMA pool exists already")]
    RdmaPoolExists,
    /// The type has no RDMA pool on this device.
    #[error("there is no RDMA pool of this type on this device: initialize it first")]
    NoRdmaPool,
    /// A range cannot be registered for remote access.
    #[error("cannot register {} bytes at {:#x}: {reason}", .range.len, .range.addr)]
    #[non_exhaustive]
    BadRange {
        /// The range.
        range: Range,
        /// What is wrong with it.
        reason: &'static str,
    },
    /// The transport takes only so many ranges.
    #[error("{total} ranges would be registered in all, and the transport takes {limit}")]
    #[non_exhaustive]
    TooManyRanges {
        /// Those registered before, and the new ones.
        total: usize,
        /// The most that it takes.
        limit: usize,
    },
    /// The transport failed, with a code of its own.
    #[error(transparent)]
    Transport(DriverError),
    /// An allocator manager's hook failed, with a code of its own.
    #[error(transparent)]
    Hook(DriverError),
    /// A tensor has no valid size.
    #[error("the tensor has no size: {0}")]
    BadTensor(&'static str),
    /// This manager has a variable of that name already.
    #[error("the variable {0:?} exists already")]
    VariableExists(String),
    /// There is no variable of that name.
    #[error("there is no variable {name:?} in {scope}")]
    #[non_exhaustive]
    UnknownVariable {
        /// The name, shortened if it is long.
        name: String,
        /// Where it was looked for.
        scope: String,
    },
    /// The handle's variable was freed, or its manager finalized.
    #[error("the variable was freed, or its manager finalized")]
    VariableFreed,
    /// Another process has the variable with another size.
    #[error("the variable exists with {size} bytes, and {requested} were asked for")]
    #[non_exhaustive]
    SizeMismatch {
        /// Its size.
        size: u64,
        /// The size asked for.
        requested: u64,
    },
    /// The shared-memory object is another user's, or others can open it.
    #[error("the shared-memory object {0} is not private to this user")]
    NotPrivate(String),
    /// `/dev/shm` has no room.
    #[error("/dev/shm has {available} bytes free, and {requested} were asked for")]
    #[non_exhaustive]
    SharedMemoryFull {
        /// The size asked for.
        requested: u64,
        /// What is free.
        available: u64,
    },
    /// The chip or the kernel cannot map host memory for the device.
    #[error("the device cannot map shared host memory, so ask for a host-only variable: {0}")]
    CannotRegister(DriverError),
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::Pool(refusal.into())
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Pool(error.into())
    }
}

impl Error {
    /// The nearest of GraphEngine's `Status` values, for callers that can pass on only a number. A driver's or
    /// a transport's own code is never mixed in: it stays in the error.
    #[must_use]
    pub fn ge_status(&self) -> u32 {
        const FAILED: u32 = 0xFFFF_FFFF;
        const PARAM_INVALID: u32 = 0x5010_0001;
        const RT_FAILED: u32 = 0x5010_0003;
        const INTERNAL_ERROR: u32 = 0x5010_0004;
        const GE_MULTI_INIT: u32 = 0x5010_2000;
        const GE_GRAPH_MALLOC_FAILED: u32 = 0x5010_4005;

        use Refusal::{Busy, Capturing, Closed, Forked, Pinned, Suspended, TablesFull, TimedOut};
        match self {
            Self::OutOfMemory(_) | Self::SharedMemoryFull { .. } => GE_GRAPH_MALLOC_FAILED,
            Self::Pool(crate::Error::OutOfMemory(_)) => GE_GRAPH_MALLOC_FAILED,
            Self::Pool(crate::Error::Refused(refusal)) => match refusal {
                Refusal::QuotaExceeded { .. } | TablesFull => GE_GRAPH_MALLOC_FAILED,
                Busy | Capturing | Closed | Forked | Pinned | Suspended | TimedOut => INTERNAL_ERROR,
                _ => PARAM_INVALID,
            },
            Self::Pool(crate::Error::Driver(_)) | Self::CannotRegister(_) => RT_FAILED,
            Self::RdmaPoolExists | Self::SessionExists(_) => GE_MULTI_INIT,
            Self::NotInitialized | Self::NoRdmaPool | Self::VariableFreed => INTERNAL_ERROR,
            #[cfg(feature = "acl")]
            Self::Pool(crate::Error::Load(_)) => FAILED,
            Self::Transport(_) | Self::Hook(_) | Self::NotPrivate(_) => FAILED,
            Self::BadTensor(_) | Self::SizeMismatch { .. } => FAILED,
            Self::VariableExists(_) | Self::UnknownVariable { .. } => FAILED,
            _ => PARAM_INVALID,
        }
    }
}

/// An allocation that failed for lack of memory, and who had that memory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// What ran short, and the pool's figures.
    pub figures: crate::OutOfMemory,
    /// What the memory was wanted for.
    pub purpose: String,
    /// The largest holders, largest first.
    pub holders: Vec<Holding>,
}

impl std::error::Error for OutOfMemory {}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.purpose, self.figures)?;
        if !self.holders.is_empty() {
            f.write_str(". Largest holders:")?;
        }
        self.holders.iter().try_for_each(|holder| write!(f, "\n  {holder}"))
    }
}
