//! What can go wrong in the shell.

use std::{fmt, io};

use couloir_core::{OutOfMemory, Range, Refusal};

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
            couloir_core::Error::OutOfMemory(figures) => figures.into(),
            couloir_core::Error::Refused(refusal) => refusal.into(),
            couloir_core::Error::Backend(error) if error.name == "ACL_ERROR_RT_WAIT_TIMEOUT" => {
                Refusal::TimedOut.into()
            }
            couloir_core::Error::Backend(error) => error.into(),
            _ => Refusal::Unsupported("an error from a newer couloir-core").into(),
        }
    }
}

/// A failed call into a driver or the OS.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DriverError {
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
    /// An error with no message.
    #[must_use]
    pub const fn new(call: &'static str, code: i64, name: &'static str) -> Self {
        Self { call, code, name, message: None }
    }

    /// The error of an OS call that has just failed. It does not allocate.
    pub(crate) fn last_os(call: &'static str) -> Self {
        Self::os(call, &io::Error::last_os_error())
    }

    pub(crate) fn os(call: &'static str, error: &io::Error) -> Self {
        Self::new(call, error.raw_os_error().unwrap_or(libc::EIO).into(), ERRNO)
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
