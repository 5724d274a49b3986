//! A POSIX shared-memory object, and the count of its users that the kernel keeps for us.
//!
//! Every user holds a shared lock on one byte of the object, which the kernel drops when the user dies, however it
//! dies. So whoever can lock that byte exclusively is alone. A second byte is a lock that is taken to create,
//! join, leave or reclaim, so nobody sees an object that is half made or half removed.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::fs::{FallocateFlags, Mode, Stat};
use rustix::io::Errno;
use rustix::shm::{self, OFlags};

use super::names;
use crate::DriverError;
use crate::manager::{Error, Result};
use crate::os::{fork::Process, threads::wait_until};

const DIRECTORY: &str = "/dev/shm";
const PRIVATE: Mode = Mode::RUSR.union(Mode::WUSR);

#[derive(Clone, Copy)]
enum Byte {
    Change,
    Users,
}

pub(super) fn failed(call: &'static str) -> impl Fn(Errno) -> Error {
    move |errno| DriverError::os(call, &errno.into()).into()
}

/// An open object. Dropping it leaves, and removes the object if nobody else uses it.
pub(super) struct Object {
    file: File,
    pub(super) size: u64,
    pub(super) is_new: bool,
    /// GraphEngine takes no locks, so we cannot tell who uses its objects.
    counted: bool,
    timeout: Duration,
}

impl Object {
    /// Joins the users of `name`. If there are none it makes the object with `size` bytes, or without a size
    /// returns `None`.
    pub(super) fn open(name: String, size: Option<u64>, timeout: Duration) -> Result<Option<Self>> {
        loop {
            let flags = if size.is_some() { OFlags::CREATE } else { OFlags::empty() };
            let Some(file) = File::open(&name, flags)? else { return Ok(None) };
            file.lock_for_change(timeout)?;
            let stat = file.stat()?;
            if stat.st_nlink == 0 {
                continue;
            }
            let is_new = file.lock(Byte::Users, libc::F_WRLCK)?;
            let size = match size {
                _ if !is_new => same_size(&stat, size)?,
                Some(size) if stat.st_size == 0 => file.make(size).map(|()| size)?,
                // What a dead process left is not handed on.
                _ => {
                    file.remove()?;
                    continue;
                }
            };
            file.lock(Byte::Users, libc::F_RDLCK)?;
            file.lock(Byte::Change, libc::F_UNLCK)?;
            return Ok(Some(Self { file, size, is_new, counted: true, timeout }));
        }
    }

    /// Like [`open`](Self::open), for an object that we never remove once it has a size.
    pub(super) fn open_uncounted(name: String, size: Option<u64>) -> Result<Option<Self>> {
        let created = size.map_or(Ok(None), |_| File::open(&name, OFlags::CREATE | OFlags::EXCL))?;
        let (file, size, is_new) = match created.zip(size) {
            Some((file, size)) => file.make(size).map(|()| (file, size, true))?,
            None => {
                let Some(file) = File::open(&name, OFlags::empty())? else { return Ok(None) };
                let size = same_size(&file.stat()?, size)?;
                if size == 0 {
                    return Ok(None);
                }
                // Its maker may have left holes.
                file.fill(size).map(|()| (file, size, false))?
            }
        };
        Ok(Some(Self { file, size, is_new, counted: false, timeout: Duration::ZERO }))
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.file.fd.as_fd()
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // If this fails, the object is reclaimed later. A forked child shares its parent's locks, and keeps off them.
        if self.counted && !self.file.process.has_forked() {
            let _ = self.file.remove_if_unused(self.timeout);
        }
    }
}

/// Removes the objects of this user, in any job, whose users have all died.
pub(super) fn reclaim() {
    let prefix = names::prefix();
    let entries = std::fs::read_dir(DIRECTORY).into_iter().flatten().flatten();
    for name in entries.filter_map(|entry| entry.file_name().into_string().ok()) {
        if name.starts_with(&prefix)
            && let Ok(Some(file)) = File::open(&name, OFlags::empty())
        {
            // Whoever holds the change lock is alive, so there is nothing to wait for.
            let _ = file.remove_if_unused(Duration::ZERO);
        }
    }
}

fn same_size(stat: &Stat, requested: Option<u64>) -> Result<u64> {
    let size = stat.st_size as u64;
    requested
        .filter(|&requested| requested != size)
        .map_or(Ok(size), |requested| Err(Error::SizeMismatch { size, requested }))
}

struct File {
    fd: OwnedFd,
    name: String,
    process: Process,
}

impl File {
    /// `None` if the object is absent and `flags` do not create it, or present and they insist on creating it.
    fn open(name: &str, flags: OFlags) -> Result<Option<Self>> {
        let file = match shm::open(name, flags | OFlags::RDWR, PRIVATE) {
            Ok(fd) => Self { fd, name: name.to_owned(), process: Process::current() },
            Err(Errno::NOENT) if !flags.contains(OFlags::CREATE) => return Ok(None),
            Err(Errno::EXIST) => return Ok(None),
            Err(errno) => return Err(failed("shm_open")(errno)),
        };
        let stat = file.stat()?;
        let is_private = stat.st_uid == rustix::process::geteuid().as_raw() && stat.st_mode & 0o077 == 0;
        if is_private { Ok(Some(file)) } else { Err(Error::NotPrivate(name.to_owned())) }
    }

    fn stat(&self) -> Result<Stat> {
        rustix::fs::fstat(&self.fd).map_err(failed("fstat"))
    }

    /// Takes, changes or drops a lock without waiting. These locks belong to the open file, so two managers of one
    /// process count as two users.
    fn lock(&self, byte: Byte, kind: libc::c_int) -> Result<bool> {
        // SAFETY: all zeros are a valid `flock`.
        let mut lock: libc::flock = unsafe { std::mem::zeroed() };
        (lock.l_type, lock.l_start, lock.l_len) = (kind as _, byte as _, 1);
        // SAFETY: the descriptor is open, and the call only reads `lock`.
        if unsafe { libc::fcntl(self.fd.as_raw_fd(), libc::F_OFD_SETLK, &raw const lock) } == 0 {
            return Ok(true);
        }
        let error = DriverError::last_os("fcntl");
        if [libc::EAGAIN, libc::EACCES].map(i64::from).contains(&error.code) {
            Ok(false)
        } else {
            Err(error.into())
        }
    }

    fn lock_for_change(&self, timeout: Duration) -> Result<()> {
        wait_until(timeout, || {
            self.lock(Byte::Change, libc::F_WRLCK).map(|got| got.then_some(())).transpose()
        })?
    }

    /// Gives an empty object its size, or removes it.
    fn make(&self, size: u64) -> Result<()> {
        // A strict umask must not lock this user's other processes out.
        let made = rustix::fs::fchmod(&self.fd, PRIVATE)
            .map_err(failed("fchmod"))
            // GraphEngine's names have no change lock, so nobody may see a size on the way to the final one.
            .and_then(|()| rustix::fs::ftruncate(&self.fd, size).map_err(failed("ftruncate")))
            .and_then(|()| self.fill(size));
        made.inspect_err(|_| _ = self.remove())
    }

    /// Takes every page now, since one that is refused when it is first touched kills the process.
    fn fill(&self, size: u64) -> Result<()> {
        // One long call would start again from nothing after each signal.
        const STEP: u64 = 16 << 20;
        let available = || {
            let volume = rustix::fs::fstatvfs(&self.fd).ok().filter(|volume| volume.f_blocks > 0);
            volume.map_or(u64::MAX, |volume| volume.f_bavail.saturating_mul(volume.f_frsize))
        };
        let full = |available| Err(Error::SharedMemoryFull { requested: size, available });
        let missing = size.saturating_sub(self.stat()?.st_blocks as u64 * 512);
        if missing > available() {
            reclaim();
        }
        let room = available();
        if missing > room {
            return full(room);
        }
        for start in (0..size).step_by(STEP as usize) {
            let step =
                || rustix::fs::fallocate(&self.fd, FallocateFlags::empty(), start, STEP.min(size - start));
            match rustix::io::retry_on_intr(step) {
                Err(Errno::NOSPC | Errno::NOMEM) => return full(start.saturating_add(available())),
                taken => taken.map_err(failed("fallocate"))?,
            }
        }
        Ok(())
    }

    fn remove(&self) -> Result<()> {
        shm::unlink(&*self.name).map_err(failed("shm_unlink"))
    }

    fn remove_if_unused(&self, timeout: Duration) -> Result<()> {
        self.lock_for_change(timeout)?;
        // With no link, the name may be another object's by now.
        if self.stat()?.st_nlink > 0 && self.lock(Byte::Users, libc::F_WRLCK)? {
            self.remove()
        } else {
            Ok(())
        }
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // Closing is not enough: a mapping, or a child that was forked meanwhile, keeps the file open.
        if !self.process.has_forked() {
            let _ = [Byte::Users, Byte::Change].map(|byte| self.lock(byte, libc::F_UNLCK));
        }
    }
}
