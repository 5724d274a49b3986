//! The process's recordings: which file each gets, and finishing them when it exits.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use super::Recorder;
use crate::fork::{Link, Member, Rank};
use crate::sync::Mutex;
use crate::{DriverError, Error};

struct Recordings {
    open: Vec<Weak<Recorder>>,
    /// Each configured path, and how many pools have asked for it.
    claims: Vec<(PathBuf, u64)>,
    finishes_at_exit: bool,
}

struct Registry(Mutex<Recordings>, Link);

static REGISTRY: Registry = Registry(
    Mutex::new(Recordings { open: Vec::new(), claims: Vec::new(), finishes_at_exit: false }),
    Link::new(),
);

impl Member for Registry {
    fn before_fork(&self, rank: Rank) {
        if rank == Rank::Shell {
            std::mem::forget(self.0.lock());
        }
    }

    unsafe fn after_fork(&self, rank: Rank, _: bool) {
        if rank == Rank::Shell {
            // SAFETY: `before_fork` took the lock on this thread.
            unsafe { self.0.force_unlock() };
        }
    }
}

fn with_recordings<T>(action: impl FnOnce(&mut Recordings) -> T) -> T {
    // SAFETY: a static never moves and is never dropped.
    unsafe { REGISTRY.1.join(&REGISTRY) };
    action(&mut REGISTRY.0.lock())
}

/// Pools in statics, in C and in Python are seldom dropped.
pub(super) fn finish_at_exit(recorder: &Arc<Recorder>) {
    extern "C" fn finish_all() {
        let open = with_recordings(|recordings| std::mem::take(&mut recordings.open));
        for recorder in open.iter().filter_map(Weak::upgrade).filter(|recorder| !recorder.is_inherited()) {
            recorder.finish(&mut recorder.lock());
        }
    }

    let is_hooked = with_recordings(|recordings| {
        recordings.open.retain(|recorder| recorder.strong_count() > 0);
        recordings.open.push(Arc::downgrade(recorder));
        std::mem::replace(&mut recordings.finishes_at_exit, true)
    });
    if !is_hooked {
        // SAFETY: the handler is a plain function, which the C library runs before this library is unloaded.
        unsafe { libc::atexit(finish_all) };
    }
}

/// Opens and empties a file, unless a recording in any process is writing to it.
pub(super) fn create(path: &Path) -> io::Result<File> {
    let file = File::options().write(true).create(true).truncate(false).open(path)?;
    if file.metadata()?.is_file() {
        // Some network file systems have no locks, which is no reason not to record.
        if flock(&file, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK) {
            return Err(Errno::BUSY.into());
        }
        file.set_len(0)?;
    }
    Ok(file)
}

/// Opens a file for a pool whose settings name `path`, as those of other pools and processes may too. The first
/// gets `trace.csv`, and the others `trace.<process id>-<number>.csv`.
pub(super) fn create_unique(path: &Path) -> io::Result<(PathBuf, File)> {
    let number = with_recordings(|Recordings { claims, .. }| {
        let index = claims.iter().position(|(claimed, _)| claimed == path).unwrap_or_else(|| {
            claims.push((path.to_owned(), 0));
            claims.len() - 1
        });
        claims[index].1 += 1;
        claims[index].1
    });
    // A pipe or a device has no directory to put neighbours in.
    if number == 1 || path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        match create(path) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
            file => return Ok((path.to_owned(), file?)),
        }
    }
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!(".{}-{number}", std::process::id()));
    if let Some(extension) = path.extension() {
        name.push(".");
        name.push(extension);
    }
    let path = path.with_file_name(name);
    create(&path).map(|file| (path, file))
}

pub(crate) fn error(call: &'static str, path: &Path, error: &io::Error) -> Error {
    DriverError { message: Some(path.display().to_string().into()), ..DriverError::os(call, error) }.into()
}
