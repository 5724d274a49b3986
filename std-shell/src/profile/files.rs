//! Which file a profile goes to, when many processes, and several libraries in each, have the same `COULOIR_PROFILE`.
//!
//! The first to start owns that file. Any other has its process id in the name. The calls are `rustix`'s, none of which is a
//! cancellation point.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{FileType, FlockOperation, OFlags};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use rustix::path::Arg;

use crate::os::file::File;
use crate::os::threads::now;

pub(super) const VARIABLE: &CStr = c"COULOIR_PROFILE";

/// The absolute path that the variable named at the start. Making one does not allocate.
pub(super) struct Target {
    path: [u8; libc::PATH_MAX as usize],
    len: usize,
    /// Whether this process has the file's lock.
    is_owned: bool,
    /// Where its first profile went.
    first: Option<PathBuf>,
}

impl Target {
    pub(super) const fn new() -> Self {
        Self { path: [0; libc::PATH_MAX as usize], len: 0, is_owned: false, first: None }
    }

    pub(super) fn open(&mut self, name: &CStr) -> Result<()> {
        let (name, mut start) = (name.to_bytes_with_nul(), 0);
        if name[0] != b'/' {
            // SAFETY: the call writes at most that many bytes.
            if unsafe { libc::getcwd(self.path.as_mut_ptr().cast(), self.path.len()) }.is_null() {
                return Err(Errno::NOENT);
            }
            start = self.path.iter().take_while(|&&byte| byte != 0).count() + 1;
            self.path[start - 1] = b'/';
        }
        self.path.get_mut(start..start + name.len()).ok_or(Errno::NAMETOOLONG)?.copy_from_slice(name);
        let path = CStr::from_bytes_until_nul(&self.path).map_err(|_| Errno::INVAL)?;
        self.is_owned = is_stream(path) || lock(&create(path, OFlags::RDWR)?);
        self.len = path.count_bytes();
        Ok(())
    }

    pub(super) fn is_open(&self) -> bool {
        self.len > 0
    }

    pub(super) fn path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.path[..self.len]))
    }

    pub(super) fn is_owned(&self) -> bool {
        self.is_owned
    }

    /// For a forked child.
    pub(super) fn leave_to_parent(&mut self) {
        self.is_owned = false;
        // Another thread may have been half way through storing it.
        std::mem::forget(self.first.take());
    }

    /// The file for a process's first profile, or for a later one the same with `label` in its name.
    pub(super) fn next(&mut self, label: &str) -> Result<PathBuf> {
        if is_stream(self.path()) {
            return Ok(self.path().into());
        }
        if let Some(first) = &self.first {
            return Ok(labelled(first, label));
        }
        let is_free = self.is_owned() && !is_from_this_run(self.path());
        let first = if is_free { self.path().into() } else { create_numbered(self.path())? };
        Ok(self.first.insert(first).clone())
    }
}

/// A pipe or a device has no directory to put neighbours in.
fn is_stream(path: impl Arg) -> bool {
    let kind = rustix::fs::stat(path).map(|status| FileType::from_raw_mode(status.st_mode));
    matches!(kind, Ok(FileType::Fifo | FileType::CharacterDevice))
}

fn create(path: impl Arg, flags: OFlags) -> Result<File> {
    File::open_with(path, flags | OFlags::CREATE)
}

/// Takes the file's lock until this process exits or runs another program. A mapping keeps the lock, since a descriptor
/// is the program's to close.
fn lock(file: &File) -> bool {
    // Some network file systems have no locks, which is no reason not to write.
    if rustix::fs::flock(file, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK) {
        return false;
    }
    // SAFETY: a new mapping disturbs nothing, and this one is never used.
    let _ = unsafe {
        rustix::mm::mmap(std::ptr::null_mut(), 1, ProtFlags::empty(), MapFlags::PRIVATE, file, 0)
            .and_then(|mapping| rustix::mm::madvise(mapping, 1, Advice::LinuxDontFork))
    };
    true
}

/// `heap.pb` becomes `heap.<label>.pb`.
fn labelled(path: &Path, label: &str) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    for part in [Some(label.as_ref()), path.extension()].into_iter().flatten() {
        name.push(".");
        name.push(part);
    }
    path.with_file_name(name)
}

/// Makes a new file, with the process id in its name.
fn create_numbered(path: &Path) -> Result<PathBuf> {
    let (id, mut number) = (std::process::id(), 1);
    loop {
        let path = labelled(path, &if number == 1 { format!("{id}") } else { format!("{id}-{number}") });
        match create(&path, OFlags::WRONLY | OFlags::EXCL) {
            Err(Errno::EXIST) => number += 1,
            file => return file.map(|_| path),
        }
    }
}

/// Whether the file has a profile that was written since the variable was given to one of this process's ancestors, as when
/// a script runs one program after another. One from an earlier run is replaced.
fn is_from_this_run(path: &Path) -> bool {
    let Some(status) = rustix::fs::stat(path).ok().filter(|status| status.st_size > 0) else { return false };
    let written = Duration::new(status.st_mtime as u64, status.st_mtime_nsec as u32);
    let written = now(libc::CLOCK_BOOTTIME).saturating_sub(now(libc::CLOCK_REALTIME).saturating_sub(written));
    let has_variable = |id: u64| {
        let is_it = |entry: &[u8]| entry.split(|&byte| byte == b'=').next() == Some(VARIABLE.to_bytes());
        read(&format!("/proc/{id}/environ")).is_ok_and(|all| all.split(|&byte| byte == 0).any(is_it))
    };
    let parent = |&(id, _): &(u64, Duration)| has_variable(id).then(|| parent_and_start(id))?;
    let line = std::iter::successors(parent_and_start(std::process::id().into()), parent);
    // A start is rounded down to a tick, and no profile is written in its run's first.
    line.last().is_some_and(|(_, start)| start + tick() < written)
}

fn tick() -> Duration {
    // SAFETY: it only reads a constant. Unlike `rustix`'s, this call works under valgrind.
    Duration::from_secs(1) / unsafe { libc::sysconf(libc::_SC_CLK_TCK) } as u32
}

/// A process's parent, and its own start since boot.
fn parent_and_start(id: u64) -> Option<(u64, Duration)> {
    let text = read(&format!("/proc/{id}/stat")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let mut fields = text.rsplit_once(") ")?.1.split(' ').map(|field| field.parse::<u64>().ok());
    Some((fields.nth(1)??, Duration::from_nanos(fields.nth(17)?? * tick().as_nanos() as u64)))
}

pub(super) fn read(path: &str) -> Result<Vec<u8>> {
    let file = File::open_with(path, OFlags::RDONLY)?;
    let mut bytes = Vec::new();
    loop {
        bytes.reserve(4096);
        if retry_on_intr(|| rustix::io::read(&file, rustix::buffer::spare_capacity(&mut bytes)))? == 0 {
            return Ok(bytes);
        }
    }
}

pub(super) fn write(path: &Path, mut bytes: &[u8]) -> Result<()> {
    // A pipe that nobody reads is an error, not a wait.
    let file = create(path, OFlags::WRONLY | OFlags::TRUNC | OFlags::NONBLOCK)?;
    rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
    while !bytes.is_empty() {
        bytes = &bytes[retry_on_intr(|| rustix::io::write(&file, bytes))?..];
    }
    Ok(())
}
