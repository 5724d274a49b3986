//! A given mapping that is shared, so that a forked child has the same memory and not a copy. Only one process may hand
//! it out. Nothing here allocates.

use std::io::Write;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use couloir_core::Refusal;

use crate::os::limits::shared_file_at;
use crate::os::lock::Mutex;

pub(super) const TAKEN: Refusal =
    Refusal::Unsupported("a heap over a shared mapping that another process uses, as after a fork");

/// This process's right to a shared mapping.
pub(super) struct Claim {
    /// A socket whose abstract name stands for the mapping. The kernel frees the name when the process ends, and a heap that
    /// first allocates after a fork finds it taken.
    name: Mutex<Option<OwnedFd>>,
    is_lost: AtomicBool,
    when_lost: fn(),
}

impl Claim {
    /// `None` if the mapping at `addr` is private, or if `/proc` does not say.
    pub(super) fn take(addr: u64, when_lost: fn()) -> Result<Option<Self>, Refusal> {
        let Some([major, minor, inode]) = shared_file_at(addr) else { return Ok(None) };
        // SAFETY: zeros are a valid address, and the call touches no memory.
        let (mut address, socket): (libc::sockaddr_un, _) = unsafe {
            (std::mem::zeroed(), libc::socket(libc::AF_UNIX, libc::SOCK_DGRAM | libc::SOCK_CLOEXEC, 0))
        };
        // SAFETY: a new descriptor is ours.
        let socket = (socket >= 0).then(|| unsafe { OwnedFd::from_raw_fd(socket) });
        let mut text = [0; 100];
        let _always_fits = write!(&mut text[1..], "couloir-heap-{major:x}-{minor:x}-{inode:x}-{addr:x}");
        address.sun_family = libc::AF_UNIX as _;
        address.sun_path.iter_mut().zip(text).for_each(|(to, byte)| *to = byte as _);
        // SAFETY: the address is as long as is said.
        let is_bound = |socket: &OwnedFd| unsafe {
            libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as _) == 0
        };
        // A process that may not have sockets is still kept apart from the children that it forks later.
        if !socket.as_ref().is_some_and(is_bound)
            && std::io::Error::last_os_error().raw_os_error() == Some(libc::EADDRINUSE)
        {
            return Err(TAKEN);
        }
        Ok(Some(Self { name: Mutex::new(socket), is_lost: AtomicBool::new(false), when_lost }))
    }

    /// In a forked child, whose parent keeps the mapping.
    pub(super) fn lose(&self) {
        self.is_lost.store(true, Relaxed);
        *self.name.lock() = None;
        (self.when_lost)();
    }

    pub(super) fn is_lost(&self) -> bool {
        self.is_lost.load(Relaxed)
    }
}
