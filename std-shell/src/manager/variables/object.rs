//! A POSIX shared-memory object: making, joining, leaving and reclaiming it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::fs::{FallocateFlags, Mode, Stat};
use rustix::io::Errno;
use rustix::shm::{self, OFlags};

use super::locks::{self, Byte, UserLock, failed};
use super::names;
use crate::manager::{Error, Result};
use crate::os::{fork::Process, threads::wait_until};

const DIRECTORY: &str = "/dev/shm";
const PRIVATE: Mode = Mode::RUSR.union(Mode::WUSR);

/// An object that is open, for as long as it takes to map it.
pub(super) struct Object {
    file: File,
    pub(super) size: u64,
    pub(super) is_new: bool,
    /// GraphEngine takes no locks, so its objects have no users that we can count.
    pub(super) user: Option<User>,
}

/// One user of an object. Dropping it leaves, and removes the object if nobody else uses it.
pub(super) struct User {
    lock: Option<UserLock>,
    name: String,
    process: Process,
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
            file.lock(Byte::Users, libc::F_UNLCK)?;
            let lock = UserLock::take(&name).inspect_err(|_| _ = is_new.then(|| file.remove()))?;
            file.lock(Byte::Change, libc::F_UNLCK)?;
            let user = User { lock: Some(lock), name, process: file.process, timeout };
            return Ok(Some(Self { file, size, is_new, user: Some(user) }));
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
        Ok(Some(Self { file, size, is_new, user: None }))
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.file.fd.as_fd()
    }
}

impl Drop for User {
    fn drop(&mut self) {
        self.lock = None;
        // If this fails, the object is reclaimed later. A forked child was never counted.
        if !self.process.has_forked()
            && let Ok(Some(file)) = File::open_unchecked(&self.name, OFlags::empty())
        {
            let _ = file.remove_if_unused(self.timeout);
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
    fn open_unchecked(name: &str, flags: OFlags) -> Result<Option<Self>> {
        match shm::open(name, flags | OFlags::RDWR, PRIVATE) {
            Ok(fd) => Ok(Some(Self { fd, name: name.to_owned(), process: Process::current() })),
            Err(Errno::NOENT) if !flags.contains(OFlags::CREATE) => Ok(None),
            Err(Errno::EXIST) => Ok(None),
            Err(errno) => Err(failed("shm_open")(errno)),
        }
    }

    /// Also refuses an object that is not private to this user.
    fn open(name: &str, flags: OFlags) -> Result<Option<Self>> {
        let Some(file) = Self::open_unchecked(name, flags)? else { return Ok(None) };
        let stat = file.stat()?;
        let is_private = stat.st_uid == rustix::process::geteuid().as_raw() && stat.st_mode & 0o077 == 0;
        if is_private { Ok(Some(file)) } else { Err(Error::NotPrivate(name.to_owned())) }
    }

    fn stat(&self) -> Result<Stat> {
        rustix::fs::fstat(&self.fd).map_err(failed("fstat"))
    }

    fn lock(&self, byte: Byte, kind: libc::c_int) -> Result<bool> {
        locks::lock(self.fd.as_fd(), byte, kind)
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
