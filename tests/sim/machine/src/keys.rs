//! Plain allocations, and single mappings, that other processes import by key.

use crate::addresses::{PAGE, WINDOW};
use crate::args::{Args, Outcome, refuse, require};
use crate::card::{Kind, Name};
use crate::code::*;
use crate::memory::{Backing, Mapping, SMALL_PAGE};
use crate::report::{Resource, Rule};
use crate::sharing::has_allow_list;
use crate::state::{State, calls};

/// With its NUL.
const KEY_LEN: u64 = 65;

/// A key that this process has exported or imported, and not closed.
#[derive(Clone, Copy)]
pub(crate) struct OpenKey {
    /// The start of the allocation, or of the imported range.
    start: u64,
    imported: bool,
}

calls!(key_call(s, a) {
    "aclrtIpcMemGetExportKey" => s.with_keys()?.export_key(a),
    "aclrtIpcMemSetImportPid" => s.with_keys()?.allow(read_key(a, 0)?, Kind::Key, a),
    "aclrtIpcMemImportByKey" => s.with_keys()?.import_key(a),
    "aclrtIpcMemClose" => s.with_keys()?.close_key(a),
});

/// A key fills its buffer, so that a client that keeps less of it is found out.
fn key_text(name: Name) -> String {
    format!("{:032x}{:032x}", name.object, name.export)
}

fn read_key(args: Args, index: usize) -> Outcome<Name> {
    let text = args.text(index)?;
    let number = |digits| u64::from_str_radix(digits, 16).ok();
    let halves = text.split_at_checked(32).filter(|_| text.len() as u64 == KEY_LEN - 1);
    let name =
        halves.and_then(|(object, export)| Some(Name { object: number(object)?, export: number(export)? }));
    name.map_or_else(|| refuse(RT_DRV_INTERNAL_ERROR, "this is not a key"), Ok)
}

impl State {
    fn with_keys(&mut self) -> Outcome<&mut Self> {
        self.card()?;
        self.context()?;
        Ok(self)
    }

    fn export_key(&mut self, args: Args) -> Outcome {
        let (address, len) = (args.nonzero(0)?, args.nonzero(1)?);
        args.nonzero(2)?;
        require(args[3] >= KEY_LEN, RT_PARAM_INVALID, "a key needs 65 bytes")?;
        let has_allow_list = has_allow_list(args[4])?;
        let Some((
            start,
            Mapping {
                backing: backing @ (Backing::Plain(handle) | Backing::Virtual(handle)),
                len: whole,
                ..
            },
        )) = self.mapping_around(address)
        else {
            return refuse(RT_DRV_INTERNAL_ERROR, "the address is not in device memory");
        };
        let (memory, offset) = (&self.physical[&handle], address - start);
        let driver = |holds, why| require(holds, RT_DRV_INTERNAL_ERROR, why);
        driver(memory.import().is_none(), "imported memory cannot be exported")?;
        let is_exported = backing == Backing::Virtual(handle)
            && self.card()?.ledger(|ledger| {
                Ok(memory
                    .share
                    .as_ref()
                    .and_then(|share| ledger.device_of_handle(Name::of(share.object)))
                    .is_some())
            })?;
        driver(!is_exported, "the address is on a handle that has been exported")?;
        driver(offset % memory.page == 0, "the range does not start at one of the allocation's pages")?;
        driver(len <= whole - offset, "the range ends outside the allocation")?;
        let object = self.share(handle)?;
        let name = self.card()?.ledger(|ledger| {
            let name = Name { object, export: ledger.new_number() };
            ledger.export(name, Kind::Key, has_allow_list, offset, len);
            Ok(name)
        })?;
        self.keys.insert(name, OpenKey { start, imported: false });
        self.hold(Resource::Key, name.export, len);
        args.put_text(2, &key_text(name))
    }

    fn import_key(&mut self, args: Args) -> Outcome {
        let (out, name, device) = (args.out(0)?, read_key(args, 1)?, self.context()?.device);
        require(args[2] <= 1, RT_PARAM_INVALID, "flags must be 0 or 1")?;
        let handle = self.import(name, Kind::Key, device, args[2] == 1)?;
        let len = self.physical[&handle].len;
        let taken = self.addresses.take(len + SMALL_PAGE, PAGE);
        let start = taken.inspect_err(|_| self.release_physical(handle, |memory| memory.owned = false))?
            + self.skew();
        self.mappings.insert(start, Mapping::new(len, device, Backing::Plain(handle)));
        self.keys.insert(name, OpenKey { start, imported: true });
        self.hold(Resource::Key, name.export, len);
        out.put(start)
    }

    fn close_key(&mut self, args: Args) -> Outcome {
        let name = read_key(args, 0)?;
        match self.keys.get(&name).copied() {
            Some(OpenKey { start, imported: true }) => self.remove_mapping(start),
            Some(_) if self.forget_key(name) => {
                self.violation(
                    Rule::WrongRelease,
                    "the exporter closed a key that an importer still has open",
                );
            }
            Some(_) => {}
            None => {
                return self.misuse(Rule::WrongRelease, RT_DRV_INTERNAL_ERROR, "the key is not open".into());
            }
        }
        Ok(())
    }

    /// Says whether that ended an export that another process has open.
    fn forget_key(&mut self, name: Name) -> bool {
        self.let_go(Resource::Key, name.export);
        self.keys.remove(&name);
        self.card().and_then(|card| card.ledger(|ledger| Ok(ledger.end_export(name)))).unwrap_or(false)
    }

    /// Closes the keys of a range that is going away.
    pub(crate) fn forget_keys_at(&mut self, start: u64) {
        while let Some((&name, _)) = self.keys.iter().find(|(_, key)| key.start == start) {
            self.forget_key(name);
        }
    }

    pub(crate) fn forbid_free_under_key(&mut self, start: u64) -> Outcome {
        let detail = match self.keys.values().find(|key| key.start == start) {
            Some(key) if key.imported => format!("{start:#x} is imported, so its key is closed instead"),
            Some(_) => format!("{start:#x} is exported, and its key has not been closed"),
            None => return Ok(()),
        };
        self.misuse(Rule::WrongRelease, RT_DRV_INTERNAL_ERROR, detail)
    }

    /// What a key brings from another device is for kernels and for queued copies on the device.
    pub(crate) fn check_copy_by_key(&self, ends: [u64; 2], blocking: bool) -> Outcome {
        let from_peer = |address| match self.mapping_around(address) {
            Some((_, Mapping { backing: Backing::Plain(handle), .. })) => {
                self.physical[&handle].import().is_some_and(|import| import.from_peer)
            }
            _ => false,
        };
        let allowed = self.keys.is_empty()
            || !ends.into_iter().any(from_peer)
            || (!blocking && ends.iter().all(|end| WINDOW.contains(end)));
        require(allowed, RT_FEATURE_NOT_SUPPORT, "a key from another device allows only queued device copies")
    }
}
