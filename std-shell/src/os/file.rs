//! Using a file inside `malloc`. The C library's calls would let a thread be cancelled there.

use std::ffi::CStr;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::{Mode, OFlags};

pub(crate) struct File(ManuallyDrop<OwnedFd>);

impl File {
    pub(crate) fn open(path: &CStr) -> Option<Self> {
        Self::open_with(path, OFlags::RDONLY).ok()
    }

    pub(crate) fn open_with(path: impl rustix::path::Arg, flags: OFlags) -> rustix::io::Result<Self> {
        let flags = flags | OFlags::CLOEXEC | OFlags::NOCTTY;
        rustix::fs::open(path, flags, Mode::from(0o666)).map(ManuallyDrop::new).map(Self)
    }

    pub(crate) fn read(&self, buffer: &mut [u8]) -> Option<usize> {
        rustix::io::retry_on_intr(|| rustix::io::read(&*self.0, &mut *buffer)).ok()
    }

    pub(crate) fn read_at(&self, buffer: &mut [u8], offset: u64) -> Option<usize> {
        rustix::io::retry_on_intr(|| rustix::io::pread(&*self.0, &mut *buffer, offset)).ok()
    }

    /// Whether the kernel can write to `addr`, which a load or a store could only find out by crashing.
    ///
    /// # Safety
    ///
    /// The byte there must be the caller's, if it is mapped.
    pub(crate) unsafe fn can_read_into(&self, addr: *mut std::ffi::c_void) -> bool {
        // SAFETY: the caller's promise.
        unsafe { libc::syscall(libc::SYS_read, self.0.as_raw_fd(), addr, 1_usize) == 1 }
    }
}

impl AsFd for File {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours, and is not used again.
        unsafe { rustix::io::close(self.0.as_raw_fd()) }
    }
}
