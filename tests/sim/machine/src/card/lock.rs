//! Locks on the bytes of one file, which the kernel drops when their process dies.
//!
//! Byte 0 guards the card's files, and each process holds the byte at its bare tgid while it lives. A lock
//! belongs to an open file and not to a process, so two machines in one process are as two processes.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

fn request(file: &File, command: i32, kind: i32, byte: u64) -> io::Result<i32> {
    // SAFETY: all zeros is a valid `flock`.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    (lock.l_type, lock.l_start, lock.l_len) = (kind as _, byte as _, 1);
    // SAFETY: the descriptor is open, and each command that is used here takes a `flock`.
    while unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } != 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(lock.l_type.into())
}

/// The sole right to read and change the card's files.
pub(super) struct Guard(File);

impl Guard {
    pub(super) fn take(path: &Path) -> io::Result<Self> {
        let file = super::open(path)?;
        request(&file, libc::F_OFD_SETLKW, libc::F_WRLCK, 0)?;
        Ok(Self(file))
    }

    pub(super) fn is_alive(&self, tgid: u64) -> io::Result<bool> {
        Ok(request(&self.0, libc::F_OFD_GETLK, libc::F_WRLCK, tgid)? != libc::F_UNLCK)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        // Closing is not enough, because another thread may have forked and so copied the descriptor.
        let _ = request(&self.0, libc::F_OFD_SETLK, libc::F_UNLCK, 0);
    }
}

/// Shows that a process lives. A mapping keeps the file open, because a forked child would inherit a
/// descriptor, and so keep its dead parent's memory.
pub(super) struct Presence {
    mapping: usize,
}

impl Presence {
    pub(super) fn new(path: &Path, tgid: u64) -> io::Result<Self> {
        let file = super::open(path)?;
        request(&file, libc::F_OFD_SETLK, libc::F_WRLCK, tgid)?;
        // QEMU will not map an empty file.
        file.set_len(1)?;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing, and is never accessed.
        unsafe {
            let mapping =
                libc::mmap(std::ptr::null_mut(), 1, libc::PROT_NONE, libc::MAP_SHARED, file.as_raw_fd(), 0);
            if mapping == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            libc::madvise(mapping, 1, libc::MADV_DONTFORK);
            Ok(Self { mapping: mapping as usize })
        }
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours. `Card` does not drop this in a forked child, which lacks the mapping.
        unsafe { libc::munmap(self.mapping as *mut _, 1) };
    }
}
