//! What can go wrong in the shell.

use std::{fmt, io};

use couloir_core::{Range, Refusal};

use crate::size::format_size;

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed call. Live blocks are intact after any of these.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Everything was tried, and the request does not fit.
    #[error(transparent)]
    OutOfMemory(#[from] OutOfMemory),
    /// The call was not carried out.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// A driver or the OS failed.
    #[error(transparent)]
    Driver(#[from] DriverError),
    /// A driver's library is absent or broken.
    #[cfg(feature = "acl")]
    #[error(transparent)]
    Load(#[from] crate::LoadError),
    /// A device's number is out of range.
    #[error("there is no device {device}: {count} can be seen, numbered from 0")]
    #[non_exhaustive]
    NoSuchDevice {
        /// The number given.
        device: u32,
        /// How many devices there are.
        count: u32,
    },
    /// A block is not on the device that the caller named.
    #[error("address {addr:#x} is on device {device}, not on device {named}")]
    #[non_exhaustive]
    WrongDevice {
        /// The address given.
        addr: u64,
        /// The device that it is on.
        device: u32,
        /// The device that was named.
        named: u32,
    },
    /// An environment variable has a value that makes no sense.
    #[error("{name}={value:?}: {reason}")]
    #[non_exhaustive]
    Setting {
        /// The variable.
        name: &'static str,
        /// Its value.
        value: String,
        /// What is wrong with it.
        reason: String,
    },
    /// A copy would run past the end of a block.
    #[error("{len} bytes at offset {offset} do not fit in a block of {size} bytes")]
    #[non_exhaustive]
    OutOfBounds {
        /// Where in the block it starts.
        offset: u64,
        /// How long it is.
        len: u64,
        /// The block's size.
        size: u64,
    },
    /// The pool cannot be suspended while these ranges of it are exported.
    #[error("the pool cannot sleep while other processes may use {}: end those exports first", list(.0))]
    Exported(Box<[Range]>),
    /// The bytes are not those of an export that can be imported here.
    #[error("the export cannot be imported: {0}")]
    BadExport(&'static str),
    /// A [check](crate::Check) has found that something wrote where it must not. This is the report, or several.
    #[error("{0}")]
    MemoryBug(Box<str>),
    /// Memory was to be checked, but the [checks](crate::Check) are off.
    #[error(
        "nothing was checked, since no pool with checks has been opened: that takes COULOIR_CHECK=1 at the start of the program, or the setting `check`"
    )]
    NotChecking,
}

fn list(ranges: &[Range]) -> String {
    const MOST_NAMED: usize = 16;
    let named = ranges.iter().take(MOST_NAMED).map(|it| format!("{} at {:#x}", format_size(it.len), it.addr));
    let rest = (ranges.len() > MOST_NAMED).then(|| format!("and {} more", ranges.len() - MOST_NAMED));
    named.chain(rest).collect::<Vec<_>>().join(", ")
}

/// Refuses unless `len` bytes at `offset` lie inside `size` bytes.
pub(crate) fn check_bounds(offset: u64, len: u64, size: u64) -> Result<()> {
    let fits = offset.checked_add(len).is_some_and(|end| end <= size);
    if fits { Ok(()) } else { Err(Error::OutOfBounds { offset, len, size }) }
}

impl From<couloir_core::Error<DriverError>> for Error {
    #[cold]
    fn from(error: couloir_core::Error<DriverError>) -> Self {
        match error {
            couloir_core::Error::OutOfMemory(figures) => OutOfMemory::from(figures).into(),
            couloir_core::Error::Refused(refusal) => refusal.into(),
            couloir_core::Error::Backend(error) if error.kind == DriverErrorKind::TimedOut => {
                Refusal::TimedOut.into()
            }
            couloir_core::Error::Backend(error) => error.into(),
            _ => Refusal::Unsupported("an error from a newer couloir-core").into(),
        }
    }
}

/// Why a request did not fit. It dereferences to the figures of the pool that was asked.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Deref)]
#[non_exhaustive]
pub struct OutOfMemory {
    #[deref]
    figures: couloir_core::OutOfMemory,
    /// The number of the pool's device. The host has none.
    pub device: Option<u32>,
    /// The named pools on that device, each with the bytes that it holds unless it is asleep.
    pub regions: Vec<(String, Option<u64>)>,
}

impl From<couloir_core::OutOfMemory> for OutOfMemory {
    fn from(figures: couloir_core::OutOfMemory) -> Self {
        Self { figures, device: None, regions: Vec::new() }
    }
}

impl std::error::Error for OutOfMemory {}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.device.map_or(Ok(()), |device| write!(f, "device {device} is "))?;
        self.figures.fmt(f)?;
        self.regions.iter().try_for_each(|(name, held)| match *held {
            Some(held) => write!(f, "; region {name:?} holds {}", format_size(held)),
            None => write!(f, "; region {name:?} is asleep"),
        })
    }
}

/// What sort of failure a [`DriverError`] is, whichever driver it comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DriverErrorKind {
    /// The driver has no more memory or addresses.
    OutOfMemory,
    /// The device, or this release of its driver, lacks the call.
    Unsupported,
    /// The work did not finish in time. The call can be repeated.
    TimedOut,
    /// The driver still holds on to the memory. The call can be repeated.
    Busy,
    /// The call would spoil a capture.
    Capturing,
    /// Anything else.
    Other,
}

/// A failed call into a driver or the OS.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DriverError {
    /// What to go by, rather than the call or the code.
    pub kind: DriverErrorKind,
    /// The function that was called.
    pub call: &'static str,
    /// What it returned, or `errno`.
    pub code: i64,
    /// The code's name, or an empty string if it has none that we know.
    pub name: &'static str,
    /// The driver's own explanation.
    pub message: Option<Box<str>>,
}

const ERRNO: &str = "errno";

impl DriverError {
    /// An error with no message, of the kind [`Other`](DriverErrorKind::Other).
    #[must_use]
    pub const fn new(call: &'static str, code: i64, name: &'static str) -> Self {
        Self { kind: DriverErrorKind::Other, call, code, name, message: None }
    }

    /// The same error, of another kind.
    #[must_use]
    pub fn of_kind(self, kind: DriverErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// The same error, with the driver's own explanation.
    #[must_use]
    pub fn with_message(self, message: impl fmt::Display) -> Self {
        Self { message: Some(message.to_string().into()), ..self }
    }

    /// The error of an OS call that has just failed. It does not allocate.
    pub(crate) fn last_os(call: &'static str) -> Self {
        Self::os(call, &io::Error::last_os_error())
    }

    pub(crate) fn os(call: &'static str, error: &io::Error) -> Self {
        let kind = if error.kind() == io::ErrorKind::OutOfMemory {
            DriverErrorKind::OutOfMemory
        } else {
            DriverErrorKind::Other
        };
        Self::new(call, error.raw_os_error().unwrap_or(libc::EIO).into(), ERRNO).of_kind(kind)
    }
}

impl std::error::Error for DriverError {}

impl fmt::Display for DriverError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name {
            ERRNO => write!(f, "{} failed: {}", self.call, io::Error::from_raw_os_error(self.code as i32)),
            "" => write!(f, "{} failed with {}", self.call, self.code),
            name => write!(f, "{} failed with {} ({name})", self.call, self.code),
        }?;
        self.message.as_ref().map_or(Ok(()), |message| write!(f, ": {message}"))
    }
}
