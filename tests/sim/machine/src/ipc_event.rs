//! Events that order work across processes.
//!
//! A record stays as lazy as any other work. A process that has to see it finished asks for that in the
//! ledger, and a thread of the recording process then runs the stream up to it.

use std::collections::BTreeMap;

use crate::args::{Args, Outcome, Stop, refuse, require};
use crate::card::{Extent, Kind, Name, Progress};
use crate::code::*;
use crate::queue::{Point, Work};
use crate::report::Rule;
use crate::state::{State, calls};

pub(crate) const IPC: u32 = 0x40;

/// This process's queued work on interprocess events, by the number of the record.
#[derive(Default)]
pub(crate) struct IpcWork {
    /// The point of each record made here.
    pub(crate) records: BTreeMap<u64, Point>,
    /// How many waits there are for each record made elsewhere. A clock names such a record as it would a
    /// stream, for as long as it is here.
    pub(crate) waits: BTreeMap<u64, u64>,
}

/// The latest record of an event, if that has not run.
pub(crate) enum Latest {
    None,
    Here(Point),
    Elsewhere(u64),
}

calls!(ipc_event_call(s, a) {
    "aclrtIpcGetEventHandle" => s.export_event(a),
    // The library passes the first word of the handle.
    "aclrtIpcOpenEventHandle" => s.open_event(a),
});

impl State {
    pub(crate) fn create_ipc_object(&self) -> Outcome<u64> {
        require(
            self.config.profile.is_910b(),
            RT_FEATURE_NOT_SUPPORT,
            "this chip has no interprocess events",
        )?;
        self.card()?.ledger(|ledger| Ok(ledger.create(Extent::default())))
    }

    fn export_event(&mut self, args: Args) -> Outcome {
        self.card()?;
        let (handle, out) = (args.nonzero(0)?, args.out::<[u64; 8]>(1)?);
        let Some(object) = self.event(handle)?.object else {
            return refuse(RT_PARAM_INVALID, "the event was not made with ACL_EVENT_IPC");
        };
        self.card()?.ledger(|ledger| {
            ledger.export(Name::of(object), Kind::Event, false, 0, 0);
            out.put([object, 0, 0, 0, 0, 0, 0, 0])
        })
    }

    fn open_event(&mut self, args: Args) -> Outcome {
        let (card, object, out, context) = (self.card()?, args[0], args.out(1)?, self.context()?);
        card.ledger(|ledger| {
            ledger.check_import(Name::of(object), Kind::Event).map(|_| ledger.hold(object))
        })?;
        out.put(self.add_ipc_event(context, object))
    }

    pub(crate) fn forbid_ipc_event_in_capture(&mut self, stream: u64) -> Outcome {
        if self.capture_of(stream).is_none() {
            return Ok(());
        }
        self.misuse(
            Rule::DuringCapture,
            RT_FEATURE_NOT_SUPPORT,
            "an interprocess event cannot be captured".into(),
        )
    }

    pub(crate) fn record_ipc_event(&mut self, object: u64, id: u64) -> Outcome {
        self.forbid_ipc_event_in_capture(id)?;
        let (card, stream) = (self.card()?, &self.streams[&id]);
        if !stream.stalled && stream.queue.len() == 0 {
            card.tell(|ledger| ledger.record_now(object));
            return Ok(());
        }
        let earlier: Vec<_> =
            stream.clock.keys().copied().filter(|key| self.ipc.waits.contains_key(key)).collect();
        let record = card.ledger(|ledger| Ok(ledger.record_later(object, &earlier)))?;
        let point = Point { stream: id, position: stream.queue.end() + 1, clock: stream.clock.clone() };
        self.ipc.records.insert(record, point);
        self.enqueue(id, Work::IpcRecord { record });
        Ok(())
    }

    pub(crate) fn latest_record(&self, object: u64) -> Outcome<Latest> {
        Ok(match self.card()?.ledger(|ledger| Ok(ledger.pending_record(object)))? {
            None => Latest::None,
            Some(record) => {
                self.ipc.records.get(&record).cloned().map_or(Latest::Elsewhere(record), Latest::Here)
            }
        })
    }

    /// Queues a wait for another process. The stream is then also after our own work that the record is after.
    pub(crate) fn wait_for_process(&mut self, id: u64, object: u64, record: u64) -> Outcome {
        let earlier = self.card()?.ledger(|ledger| {
            ledger.hold(object);
            Ok(ledger.records_before(record))
        })?;
        let mut clock = (*self.streams[&id].clock).clone();
        for point in earlier.iter().filter_map(|record| self.ipc.records.get(record)) {
            clock = point.merged_with(&clock);
        }
        *self.ipc.waits.entry(record).or_default() += 1;
        clock.insert(record, 1);
        self.set_clock(id, clock);
        self.enqueue(id, Work::IpcWait { object, record });
        Ok(())
    }

    /// Has another process run a record. It is `Blocked` until that is done, and then says whether the record
    /// ran, or was lost with its process.
    pub(crate) fn demand_record(&self, record: u64) -> Outcome<bool> {
        match self.card()?.ledger(|ledger| Ok(ledger.demand(record)))? {
            Progress::Pending => Err(Stop::Blocked),
            progress => Ok(progress == Progress::Done),
        }
    }

    /// Accounts for work that has left its stream.
    pub(crate) fn finish_ipc_work(&mut self, work: Work) {
        let Some(card) = &self.card else { return };
        match work {
            Work::IpcRecord { record } => {
                self.ipc.records.remove(&record);
                card.tell(|ledger| ledger.finish_record(record));
            }
            Work::IpcWait { object, record } => {
                if let Some(more @ 2..) = self.ipc.waits.remove(&record) {
                    self.ipc.waits.insert(record, more - 1);
                }
                card.tell(|ledger| ledger.release(object));
            }
            _ => {}
        }
    }

    /// Runs the records that other processes have asked for, as far as they can run now.
    pub(crate) fn run_demanded_records(&mut self) {
        "a wait in another process".clone_into(&mut self.call);
        for record in
            self.card().and_then(|card| card.ledger(|ledger| Ok(ledger.demanded()))).unwrap_or_default()
        {
            if let Some(&Point { stream, position, .. }) = self.ipc.records.get(&record) {
                let _ = self.run_to(stream, position);
            }
        }
    }
}
