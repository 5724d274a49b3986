//! Which error gets which status.

use couloir_core::{Fault, Refusal};

use crate::call::Failed;
use crate::status::*;

/// What a callback means by the `code` that it returns.
pub(crate) fn answer<E>(code: i32, error: impl FnOnce(i32) -> E) -> Result<(), Fault<E>> {
    match code {
        0 => Ok(()),
        COULOIR_FAULT_EXHAUSTED => Err(Fault::Exhausted),
        COULOIR_FAULT_UNSUPPORTED => Err(Fault::Unsupported),
        code => Err(Fault::Failed(error(code))),
    }
}

impl From<Refusal> for Failed {
    #[cold]
    fn from(refusal: Refusal) -> Self {
        let status = match refusal {
            Refusal::ZeroSize | Refusal::TooLarge(_) | Refusal::BadAlignment(_) | Refusal::BadRange(_) => {
                COULOIR_INVALID_ARGUMENT
            }
            Refusal::KeyTooSmall { .. } | Refusal::KeyMisaligned { .. } | Refusal::KeyElsewhere { .. } => {
                COULOIR_INVALID_ARGUMENT
            }
            Refusal::UnknownKey => COULOIR_NOT_FOUND,
            Refusal::QuotaExceeded { .. } => COULOIR_QUOTA_EXCEEDED,
            Refusal::StaleHandle(_) | Refusal::UnknownSet | Refusal::StaleMark => COULOIR_BAD_HANDLE,
            Refusal::ForeignAddress(_)
            | Refusal::NotAllocated(_)
            | Refusal::NotBacked(_)
            | Refusal::InteriorAddress { .. }
            | Refusal::OwnedByHandle(_) => COULOIR_BAD_ADDRESS,
            Refusal::BadConfig(_) => COULOIR_BAD_CONFIG,
            Refusal::NoRoom => COULOIR_NO_ROOM,
            Refusal::TablesFull => COULOIR_TABLES_FULL,
            Refusal::Pinned => COULOIR_PINNED,
            Refusal::Suspended => COULOIR_SUSPENDED,
            Refusal::Capturing => COULOIR_CAPTURING,
            Refusal::NotPinned | Refusal::NotSuspended | Refusal::NotCapturing | Refusal::NotEmpty => {
                COULOIR_WRONG_STATE
            }
            Refusal::Busy => COULOIR_BUSY,
            Refusal::WouldBlock => COULOIR_WOULD_BLOCK,
            Refusal::BadInventory(_) => COULOIR_BAD_INVENTORY,
            Refusal::BufferTooSmall { .. } => COULOIR_OUT_OF_BOUNDS,
            Refusal::TimedOut => COULOIR_TIMED_OUT,
            Refusal::Closed => COULOIR_CLOSED,
            Refusal::Forked => COULOIR_FORKED,
            Refusal::Unsupported(_) => COULOIR_UNSUPPORTED,
            _ => COULOIR_FAILED,
        };
        Self::new(status, refusal)
    }
}

/// That of a pool whose backend fails with a callback's code.
impl From<couloir_core::Error<i32>> for Failed {
    #[cold]
    fn from(error: couloir_core::Error<i32>) -> Self {
        use couloir_core::Error;
        match error {
            Error::Refused(refusal) => refusal.into(),
            Error::OutOfMemory(figures) => Self::new(COULOIR_OUT_OF_MEMORY, figures),
            Error::Backend(code) => {
                Self::new(COULOIR_DRIVER_ERROR, format_args!("a callback failed with {code}"))
            }
            _ => Self::new(COULOIR_FAILED, "the pool failed"),
        }
    }
}

#[cfg(feature = "std")]
impl From<couloir::Error> for Failed {
    #[cold]
    fn from(error: couloir::Error) -> Self {
        use couloir::Error;
        let status = match error {
            Error::Refused(refusal) => return refusal.into(),
            Error::OutOfMemory(_) => COULOIR_OUT_OF_MEMORY,
            Error::Driver(_) => COULOIR_DRIVER_ERROR,
            Error::Load(_) => COULOIR_LOAD_ERROR,
            Error::Exported(_) => COULOIR_PINNED,
            Error::NoSuchDevice { .. } | Error::BadExport(_) => COULOIR_INVALID_ARGUMENT,
            Error::WrongDevice { .. } => COULOIR_BAD_ADDRESS,
            Error::Setting { .. } | Error::NotChecking => COULOIR_BAD_CONFIG,
            Error::MemoryBug(_) => COULOIR_MEMORY_BUG,
            Error::OutOfBounds { .. } => COULOIR_OUT_OF_BOUNDS,
            _ => COULOIR_FAILED,
        };
        let failed = Self::new(status, &error);
        crate::last_error::add_details(&error);
        failed
    }
}
