//! Telling an export that has ended from one that has not.
//!
//! ACL knows only whether a page still exists, and a page can outlive many blocks. So the exporter lists its live exports
//! in a *register*: an unnamed file, which goes when the process does, and which importers read through `/proc`.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};

/// Where an export is listed for as long as it lasts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ticket {
    pub(super) process: u64,
    pub(super) file: u64,
    /// The random number in the register's name.
    pub(super) register: u64,
    pub(super) slot: u64,
    pub(super) serial: u64,
}

impl Ticket {
    /// Whether its export is known to have ended. Of another user's or container's, nothing is known.
    pub(crate) fn has_ended(&self) -> bool {
        let path = format!("/proc/{}/fd/{}", self.process, self.file);
        let name = format!("/memfd:{} (deleted)", name_of(self.register));
        // Nothing but the register is ever opened.
        let is_register = std::fs::read_link(&path).is_ok_and(|target| target.as_os_str() == &*name);
        let mut serial = [0; 8];
        is_register
            && File::open(path)
                .and_then(|file| file.read_exact_at(&mut serial, self.slot.saturating_mul(8)))
                .is_ok()
            && serial != self.serial.to_le_bytes()
    }
}

pub(crate) fn random_number() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

fn name_of(register: u64) -> String {
    format!("couloir-exports-{register:x}")
}

pub(super) struct Register {
    file: File,
    number: u64,
    slots: u64,
    vacant: Vec<u64>,
    serial: u64,
}

impl Register {
    pub(super) fn new() -> io::Result<Self> {
        let number = random_number();
        let file = memfd_create(name_of(number), MemfdFlags::CLOEXEC)?.into();
        Ok(Self { file, number, slots: 0, vacant: Vec::new(), serial: 0 })
    }

    pub(super) fn issue(&mut self) -> io::Result<Ticket> {
        let (slot, serial) = (self.vacant.last().copied().unwrap_or(self.slots), self.serial + 1);
        self.file.write_all_at(&serial.to_le_bytes(), 8 * slot)?;
        (self.slots, self.serial) = (self.slots + u64::from(self.vacant.pop().is_none()), serial);
        let (process, file) = (std::process::id().into(), self.file.as_raw_fd() as u64);
        Ok(Ticket { process, file, register: self.number, slot, serial })
    }

    pub(super) fn revoke(&mut self, ticket: Ticket) {
        // The slot has been written before, so this needs no new memory.
        let _ = self.file.write_all_at(&[0; 8], 8 * ticket.slot);
        self.vacant.push(ticket.slot);
    }

    pub(super) fn has_issued(&self, ticket: Ticket) -> bool {
        ticket.register == self.number
    }
}
