//! The locks on a shared-memory object, by which the kernel counts its users for us.
//!
//! Every user holds a shared lock on one byte of the object, which the kernel drops when the user dies, however it
//! dies. So whoever can lock that byte exclusively is alone. A second byte is a lock that is taken to create,
//! join, remove or reclaim, so nobody sees an object that is half made or half removed.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr;

use couloir_core::Refusal;
use once_cell::race::OnceBox;
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::shm::{self, OFlags};

use crate::DriverError;
use crate::manager::{Error, Result};
use crate::os::{fork::Process, lock::ForkLock};

#[derive(Clone, Copy)]
pub(super) enum Byte {
    Change,
    Users,
}

pub(super) fn failed(call: &'static str) -> impl Fn(Errno) -> Error {
    move |errno| DriverError::os(call, &errno.into()).into()
}

/// Takes, changes or drops a lock without waiting. These locks belong to the open file, so two managers of one
/// process count as two users.
pub(super) fn lock(file: BorrowedFd<'_>, byte: Byte, kind: libc::c_int) -> Result<bool> {
    // SAFETY: all zeros are a valid `flock`.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    (lock.l_type, lock.l_start, lock.l_len) = (kind as _, byte as _, 1);
    // SAFETY: the descriptor is open, and the call only reads `lock`.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const lock) } == 0 {
        return Ok(true);
    }
    let error = DriverError::last_os("fcntl");
    if [libc::EAGAIN, libc::EACCES].map(i64::from).contains(&error.code) {
        Ok(false)
    } else {
        Err(error.into())
    }
}

/// A shared lock on [`Byte::Users`] that takes up no descriptor: a mapping of one page keeps its file open.
///
/// Only closing the file can drop such a lock. So the variable's own mapping, which may outlast its user, is of
/// another open file, and a forked child does not inherit this one.
pub(super) struct UserLock {
    page: usize,
    process: Process,
}

impl UserLock {
    /// The caller must hold the change lock, so that `name` stays the same object's.
    pub(super) fn take(name: &str) -> Result<Self> {
        static NO_FORK: OnceBox<ForkLock<()>> = OnceBox::new();
        let process = Process::current();
        // A child that was forked while the descriptor is open would hold the lock for as long as it lived.
        let _guard = NO_FORK.get_or_init(Box::default).lock();
        let file = shm::open(name, OFlags::RDONLY, Mode::empty()).map_err(failed("shm_open"))?;
        if !lock(file.as_fd(), Byte::Users, libc::F_RDLCK)? {
            return Err(Refusal::Busy.into());
        }
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let page = unsafe { mm::mmap(ptr::null_mut(), 1, ProtFlags::empty(), MapFlags::SHARED, &file, 0) }
            .map_err(failed("mmap"))?;
        let taken = Self { page: page.addr(), process };
        // SAFETY: advice on our own mapping, which nothing reads.
        unsafe { mm::madvise(page, 1, Advice::LinuxDontFork) }.map_err(failed("madvise"))?;
        Ok(taken)
    }
}

impl Drop for UserLock {
    fn drop(&mut self) {
        // In a forked child the address may be something else's.
        if !self.process.has_forked() {
            // SAFETY: the mapping is ours, and nothing refers to it.
            let _ = unsafe { mm::munmap(ptr::without_provenance_mut(self.page), 1) };
        }
    }
}
