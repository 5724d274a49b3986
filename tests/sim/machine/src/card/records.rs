//! The ledger's account of interprocess events: which records have not run, and which of those are needed.

use super::ledger::Ledger;
use super::tables::Table;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    Done,
    Pending,
    /// Its process died first, so it will never run.
    Lost,
}

impl Ledger<'_> {
    /// The latest record of an event, unless that has run.
    pub(crate) fn pending_record(&self, event: u64) -> Option<u64> {
        Some(self.tables.number(Table::Latest, event, 0)).filter(|&record| self.is_pending(record))
    }

    fn is_pending(&self, record: u64) -> bool {
        self.tables.get(Table::Pending, record, 0).is_some()
    }

    /// Notes a record on an idle stream, which runs at once.
    pub(crate) fn record_now(&mut self, event: u64) {
        self.tables.remove(Table::Latest, event, 0);
    }

    /// Notes a queued record that is ordered after the `earlier` ones. It holds its event until it has run.
    pub(crate) fn record_later(&mut self, event: u64, earlier: &[u64]) -> u64 {
        let record = self.new_number();
        self.hold(event);
        self.tables.set(Table::Latest, event, 0, &[record]);
        self.tables.set(Table::Pending, record, 0, &[event, self.tgid]);
        for &direct in earlier {
            for before in self.records_before(direct).into_iter().chain([direct]) {
                if self.is_pending(before) {
                    self.tables.set(Table::After, record, before, &[]);
                }
            }
        }
        record
    }

    pub(crate) fn records_before(&self, record: u64) -> Vec<u64> {
        self.tables.under(Table::After, record).into_iter().map(|(before, _)| before).collect()
    }

    pub(crate) fn finish_record(&mut self, record: u64) {
        let event = self.tables.number(Table::Pending, record, 0);
        self.forget_record(record);
        self.release(event);
    }

    fn forget_record(&mut self, record: u64) {
        self.tables.remove(Table::Pending, record, 0);
        self.tables.remove_under(Table::After, record);
    }

    pub(super) fn forget_records_of(&mut self, event: u64) {
        self.tables.remove(Table::Latest, event, 0);
        for (record, ..) in self.tables.all(Table::Pending).into_iter().filter(|row| row.2[0] == event) {
            self.forget_record(record);
        }
    }

    /// Asks a record's process to run it, and says how far it has come.
    pub(crate) fn demand(&mut self, record: u64) -> Progress {
        match self.tables.get(Table::Pending, record, 0) {
            None => Progress::Done,
            Some([_, tgid, ..]) if self.tables.get(Table::Process, tgid, 0).is_none() => Progress::Lost,
            Some([event, tgid, ..]) => {
                self.tables.set(Table::Pending, record, 0, &[event, tgid, 1]);
                Progress::Pending
            }
        }
    }

    /// The records of this process that others have asked it to run.
    pub(crate) fn demanded(&self) -> Vec<u64> {
        let pending = self.tables.all(Table::Pending).into_iter();
        pending
            .filter(|&(.., [_, tgid, demanded, ..])| tgid == self.tgid && demanded == 1)
            .map(|row| row.0)
            .collect()
    }
}
