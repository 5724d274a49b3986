//! Which file each recording gets.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use once_cell::race::OnceBox;
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use crate::os::lock::ForkLock;
use crate::{DriverError, Error};

/// How many pools have asked for each configured path.
static CLAIMS: OnceBox<ForkLock<BTreeMap<PathBuf, u64>>> = OnceBox::new();

pub(crate) fn open(path: &Path) -> Result<File, Error> {
    create(path).map_err(|cause| error("open", path, &cause))
}

/// Opens the file that a new pool's settings ask for. A full disk does not stop the pool from opening.
pub(crate) fn open_configured(path: &Path) -> Result<Option<(PathBuf, File)>, Error> {
    match create_unique(path) {
        Err(cause) if matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
            let _ = writeln!(io::stderr(), "couloir: cannot record to {}: {cause}", path.display());
            Ok(None)
        }
        opened => opened.map(Some).map_err(|cause| error("opening the trace file", path, &cause)),
    }
}

/// Opens and empties a file, unless a recording in any process is writing to it.
fn create(path: &Path) -> io::Result<File> {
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
fn create_unique(path: &Path) -> io::Result<(PathBuf, File)> {
    let number =
        *CLAIMS.get_or_init(Box::default).lock().entry(path.to_owned()).and_modify(|n| *n += 1).or_insert(1);
    // A pipe or a device has no directory to put neighbours in.
    if number == 1 || path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        match create(path) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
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
