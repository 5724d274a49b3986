//! The folder through which processes share their devices. It plays the kernel's driver, with no server.
//!
//! It holds `lock`, `ledger`, and a file for the bytes of each shared piece of memory. Whoever next opens the
//! ledger takes back what a dead process held.

mod journal;
mod ledger;
mod lock;
mod records;
mod tables;

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

pub(crate) use journal::{Journal, Replica, put_words, take_words};
pub(crate) use ledger::{Extent, FIRST_NUMBER, FIRST_TGID, Kind, Ledger, Name};
use lock::{Guard, Presence};
pub(crate) use records::Progress;
use tables::{Table, Tables};

use crate::args::{Outcome, refuse};
use crate::bytes::Sparse;
use crate::code::RT_DRV_INTERNAL_ERROR;

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

/// One process's place on a card.
pub(crate) struct Card {
    folder: PathBuf,
    pub(crate) tgid: u64,
    pid: u32,
    presence: Option<Presence>,
    ledger: RefCell<Journal<Tables>>,
}

impl Card {
    pub(crate) fn join(folder: &Path) -> Outcome<Self> {
        let made = std::fs::create_dir_all(folder).and_then(|()| folder.canonicalize());
        let folder = made.or_else(|why| unusable(folder, &why))?;
        let ledger = RefCell::new(Journal::new(folder.join("ledger")));
        let mut card = Self { folder, tgid: 0, pid: std::process::id(), presence: None, ledger };
        let (tgid, presence) = card.ledger(|ledger| {
            let tgid = ledger.add_process();
            Ok((tgid, Presence::new(&card.lock_path(), tgid).or_else(|why| unusable(&card.folder, &why))?))
        })?;
        (card.tgid, card.presence) = (tgid, Some(presence));
        Ok(card)
    }

    fn lock_path(&self) -> PathBuf {
        self.folder.join("lock")
    }

    /// Reads or changes the ledger, from which the dead have been removed.
    pub(crate) fn ledger<T>(&self, act: impl FnOnce(&mut Ledger<'_>) -> Outcome<T>) -> Outcome<T> {
        let attempt = || {
            let (guard, mut journal) = (Guard::take(&self.lock_path())?, self.ledger.borrow_mut());
            let file = journal.catch_up()?;
            let mut ledger = Ledger { tables: &mut journal.value, folder: &self.folder, tgid: self.tgid };
            for (tgid, ..) in ledger.tables.all(Table::Process) {
                if tgid != self.tgid && !guard.is_alive(tgid)? {
                    ledger.remove_process(tgid);
                }
            }
            let outcome = act(&mut ledger);
            let changes = std::mem::take(&mut journal.value.unpublished);
            journal.publish(&file, &changes).map(|()| outcome)
        };
        attempt().unwrap_or_else(|why| unusable(&self.folder, &why))
    }

    /// As `ledger`, for giving things back, which cannot fail even if the folder is gone.
    pub(crate) fn tell(&self, change: impl FnOnce(&mut Ledger<'_>)) {
        let _ = self.ledger(|ledger| {
            change(ledger);
            Ok(())
        });
    }

    pub(crate) fn bytes_of(&self, object: u64) -> Journal<Sparse> {
        Journal::new(ledger::bytes_path(&self.folder, object))
    }

    /// Does something with a journal of bytes, under the lock.
    pub(crate) fn locked<T>(&self, act: impl FnOnce() -> io::Result<T>) -> Result<T, String> {
        Guard::take(&self.lock_path()).and_then(|_guard| act()).map_err(|why| describe(&self.folder, &why))
    }
}

fn describe(folder: &Path, why: &io::Error) -> String {
    format!("the card {} cannot be used: {why}", folder.display())
}

fn unusable<T>(folder: &Path, why: &io::Error) -> Outcome<T> {
    refuse(RT_DRV_INTERNAL_ERROR, describe(folder, why))
}

impl Drop for Card {
    fn drop(&mut self) {
        if self.pid == std::process::id() {
            self.tell(|ledger| ledger.remove_process(self.tgid));
        } else {
            std::mem::forget(self.presence.take());
        }
    }
}
