//! What the driver knows of all processes: who holds which memory, and who may import what.

use std::path::{Path, PathBuf};

use super::tables::{Table, Tables};
use crate::args::{Outcome, refuse, require};
use crate::code::*;

/// Stands for a process in `Table::Used`. Shared memory is counted once, here, however many hold it.
const SHARED: u64 = 0;
/// Above every Linux process id, so that a client that uses `getpid()` is refused.
pub(crate) const FIRST_TGID: u64 = 5_000_000;
/// Objects, exports and records are numbered from here, clear of addresses and of a process's handles.
pub(crate) const FIRST_NUMBER: u64 = 0x50 << 40;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Handle,
    Key,
    Event,
}

/// Memory as the card knows it. The device has the machine's number.
#[derive(Clone, Copy, Default)]
pub(crate) struct Extent {
    pub(crate) device: u64,
    pub(crate) offset: u64,
    pub(crate) len: u64,
    pub(crate) page: u64,
    pub(crate) is_for_peers: bool,
}

/// Names an export. An allocation can have many keys; a handle or an event has one export, with its own number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Name {
    pub(crate) object: u64,
    pub(crate) export: u64,
}

impl Name {
    pub(crate) fn of(object: u64) -> Self {
        Self { object, export: object }
    }
}

/// The ledger while this process has the card's lock. Others see all of its changes or none.
pub(crate) struct Ledger<'a> {
    pub(super) tables: &'a mut Tables,
    pub(super) folder: &'a Path,
    pub(super) tgid: u64,
}

pub(super) fn bytes_path(folder: &Path, object: u64) -> PathBuf {
    folder.join(format!("{object:x}.bytes"))
}

impl Ledger<'_> {
    pub(super) fn add_process(&mut self) -> u64 {
        let tgid = FIRST_TGID + self.tables.add(Table::Counter, 0, 0, 1);
        self.tables.set(Table::Process, tgid, 0, &[]);
        tgid
    }

    /// Takes back all that a process held.
    pub(super) fn remove_process(&mut self, tgid: u64) {
        self.tables.remove(Table::Process, tgid, 0);
        for (object, export, [_, exporter, ..]) in self.tables.all(Table::Export) {
            if exporter == tgid {
                self.withdraw(Name { object, export });
            }
        }
        for table in [Table::Used, Table::Allowed, Table::Importer, Table::Holder] {
            for (first, ..) in self.tables.all(table).into_iter().filter(|row| row.1 == tgid) {
                self.tables.remove(table, first, tgid);
                if matches!(table, Table::Holder) {
                    self.destroy_if_unheld(first);
                }
            }
        }
    }

    pub(crate) fn new_number(&mut self) -> u64 {
        FIRST_NUMBER + self.tables.add(Table::Counter, 1, 0, 1)
    }

    pub(crate) fn used(&self, device: u64) -> u64 {
        self.tables.under(Table::Used, device).iter().map(|(_, row)| row[0]).sum()
    }

    pub(crate) fn exports(&self) -> u64 {
        self.tables.all(Table::Export).len() as u64
    }

    /// Counts more or fewer bytes that this process alone holds.
    pub(crate) fn charge(&mut self, device: u64, bytes: i64) {
        self.tables.add(Table::Used, device, self.tgid, bytes);
    }

    /// Makes an object of memory that this process alone held, and holds that.
    pub(crate) fn create(&mut self, Extent { device, len, page, is_for_peers, .. }: Extent) -> u64 {
        let object = self.new_number();
        self.charge(device, -(len as i64));
        self.tables.add(Table::Used, device, SHARED, len as i64);
        self.tables.set(Table::Object, object, 0, &[device, len, page, is_for_peers.into()]);
        self.hold(object);
        object
    }

    pub(crate) fn hold(&mut self, object: u64) {
        self.tables.add(Table::Holder, object, self.tgid, 1);
    }

    pub(crate) fn release(&mut self, object: u64) {
        self.tables.add(Table::Holder, object, self.tgid, -1);
        self.destroy_if_unheld(object);
    }

    fn destroy_if_unheld(&mut self, object: u64) {
        let unheld = |_: &_| self.tables.under(Table::Holder, object).is_empty();
        let Some([device, len, ..]) = self.tables.get(Table::Object, object, 0).filter(unheld) else {
            return;
        };
        // The file goes before the rows do, so that being killed in between leaves no file behind.
        let _ = std::fs::remove_file(bytes_path(self.folder, object));
        self.tables.remove(Table::Object, object, 0);
        self.tables.add(Table::Used, device, SHARED, -(len as i64));
        self.forget_records_of(object);
    }

    pub(crate) fn export(&mut self, name: Name, kind: Kind, has_allow_list: bool, offset: u64, len: u64) {
        if self.tables.get(Table::Export, name.object, name.export).is_none() {
            let row = [kind as u64, self.tgid, has_allow_list.into(), offset, len];
            self.tables.set(Table::Export, name.object, name.export, &row);
        }
    }

    /// Ends an export if this process made it, and says whether another still had it imported.
    pub(crate) fn end_export(&mut self, name: Name) -> bool {
        let row = self.tables.get(Table::Export, name.object, name.export);
        row.is_some_and(|[_, exporter, ..]| exporter == self.tgid) && self.withdraw(name)
    }

    fn withdraw(&mut self, name: Name) -> bool {
        let imported = !self.tables.under(Table::Importer, name.export).is_empty();
        self.tables.remove(Table::Export, name.object, name.export);
        self.tables.remove_under(Table::Allowed, name.export);
        self.tables.remove_under(Table::Importer, name.export);
        imported
    }

    /// An export's process, whether it has an allow-list, and its memory.
    fn find(&self, name: Name, kind: Kind) -> Outcome<(u64, bool, Extent)> {
        let export = self.tables.get(Table::Export, name.object, name.export);
        match export.filter(|row| row[0] == kind as u64).zip(self.tables.get(Table::Object, name.object, 0)) {
            Some(([_, exporter, has_allow_list, offset, len], [device, _, page, for_peers, ..])) => Ok((
                exporter,
                has_allow_list == 1,
                Extent { device, offset, len, page, is_for_peers: for_peers == 1 },
            )),
            None => refuse(RT_DRV_INTERNAL_ERROR, "there is no such export, or it has ended"),
        }
    }

    /// The device of a handle whose export has not ended.
    pub(crate) fn device_of_handle(&self, name: Name) -> Option<u64> {
        self.find(name, Kind::Handle).ok().map(|(.., extent)| extent.device)
    }

    /// Adds to an allow-list. An id that no live process has is dropped: the driver would refuse a process
    /// that started after its id was listed.
    pub(crate) fn allow(&mut self, name: Name, kind: Kind, tgids: &[u64]) -> Outcome {
        let (exporter, has_allow_list, _) = self.find(name, kind)?;
        require(exporter == self.tgid, RT_DRV_INTERNAL_ERROR, "only the exporter sets the allow-list")?;
        require(has_allow_list, RT_DRV_INTERNAL_ERROR, "the export has no allow-list")?;
        require(tgids.iter().any(|&tgid| tgid != 0), RT_DRV_INTERNAL_ERROR, "every process id is 0")?;
        for &tgid in tgids {
            if self.tables.get(Table::Process, tgid, 0).is_some() {
                self.tables.set(Table::Allowed, name.export, tgid, &[]);
            }
        }
        Ok(())
    }

    /// What an import would give this process, or why it may not import.
    pub(crate) fn check_import(&self, name: Name, kind: Kind) -> Outcome<Extent> {
        let (exporter, has_allow_list, extent) = self.find(name, kind)?;
        let has = |table| self.tables.get(table, name.export, self.tgid).is_some();
        let driver = |holds, why| require(holds, RT_DRV_INTERNAL_ERROR, why);
        driver(exporter != self.tgid, "a process cannot import its own export")?;
        driver(!has_allow_list || has(Table::Allowed), "the process is not on the allow-list")?;
        driver(!has(Table::Importer), "the process has imported this already")?;
        Ok(extent)
    }

    pub(crate) fn import(&mut self, name: Name) {
        self.tables.set(Table::Importer, name.export, self.tgid, &[]);
        self.hold(name.object);
    }

    pub(crate) fn end_import(&mut self, name: Name) {
        self.tables.remove(Table::Importer, name.export, self.tgid);
        self.release(name.object);
    }
}
