//! What shareable handles and keys have in common: memory whose bytes and lifetime are the card's.

use std::cell::RefCell;
use std::path::Path;

use crate::args::{Args, Outcome, refuse, require};
use crate::bytes::{Run, Sparse};
use crate::card::{Card, Extent, FIRST_TGID, Journal, Kind, Name};
use crate::code::*;
use crate::config::Profile;
use crate::memory::Physical;
use crate::state::State;

const MAX_ALLOWED: u64 = 65_535;

/// The tie between a `Physical` and an object on the card.
pub(crate) struct Share {
    pub(crate) object: u64,
    pub(crate) import: Option<Import>,
    bytes: RefCell<Journal<Sparse>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Import {
    pub(crate) name: Name,
    /// Where in the object the imported bytes start.
    offset: u64,
    pub(crate) from_peer: bool,
}

impl Physical {
    pub(crate) fn import(&self) -> Option<Import> {
        self.share.as_ref()?.import
    }
}

/// Whether an export with these flags has an allow-list.
pub(crate) fn has_allow_list(flags: u64) -> Outcome<bool> {
    require(flags <= 1, RT_PARAM_INVALID, "flags must be 0 or 1").map(|()| flags == 0)
}

impl State {
    /// Joins the card that the settings name, the first time that they name one.
    pub(crate) fn join_card(&mut self) -> Outcome {
        if self.card.is_some() || self.config.card == Path::new("") {
            return Ok(());
        }
        let card = Card::join(&self.config.card)?;
        card.tell(|ledger| {
            for device in 0..self.device_count() as usize {
                ledger.charge(self.card_device(device), self.devices[device].physical.now as i64);
            }
        });
        self.card = Some(card);
        Ok(())
    }

    pub(crate) fn card(&self) -> Outcome<&Card> {
        self.card
            .as_ref()
            .map_or_else(|| refuse(RT_FEATURE_NOT_SUPPORT, "sharing needs the setting `card`"), Ok)
    }

    pub(crate) fn bare_tgid(&self) -> u32 {
        self.card.as_ref().map_or(FIRST_TGID, |card| card.tgid) as u32
    }

    /// Processes may number the devices differently, so the card uses the machine's numbers.
    pub(crate) fn card_device(&self, device: usize) -> u64 {
        self.physical_number(self.logic_id(device) as u64)
    }

    pub(crate) fn physical_number(&self, logical: u64) -> u64 {
        self.config.container_devices.get(logical as usize).copied().unwrap_or(logical)
    }

    pub(crate) fn visible_device(&self, card_device: u64) -> Option<usize> {
        (0..self.device_count() as usize).find(|&device| self.card_device(device) == card_device)
    }

    /// The bytes that all processes hold on a device.
    pub(crate) fn used_bytes(&self, device: usize) -> Outcome<u64> {
        match &self.card {
            Some(card) => card.ledger(|ledger| Ok(ledger.used(self.card_device(device)))),
            None => Ok(self.devices[device].physical.now),
        }
    }

    pub(crate) fn live_exports(&self) -> Outcome<u64> {
        self.card.as_ref().map_or(Ok(0), |card| card.ledger(|ledger| Ok(ledger.exports())))
    }

    /// Moves memory to the card with what has been written to it, and gives the object's number.
    pub(crate) fn share(&mut self, handle: u64) -> Outcome<u64> {
        let (card, memory) = (self.card()?, &self.physical[&handle]);
        if let Some(share) = &memory.share {
            return Ok(share.object);
        }
        let Physical { len, page, is_for_peers, .. } = *memory;
        let extent = Extent { device: self.card_device(memory.device), offset: 0, len, page, is_for_peers };
        let object = card.ledger(|ledger| Ok(ledger.create(extent)))?;
        let share = Share { object, import: None, bytes: card.bytes_of(object).into() };
        let memory = self.memory(handle);
        memory.share = Some(Box::new(share));
        let written = std::mem::take(&mut memory.bytes).into_runs();
        self.write_memory(handle, written).or_else(|why| refuse(RT_DRV_INTERNAL_ERROR, why))?;
        Ok(object)
    }

    /// Adds the array of process ids in the second and third arguments to an allow-list.
    pub(crate) fn allow(&self, name: Name, kind: Kind, args: Args) -> Outcome {
        let count = args.nonzero(2)?;
        require(count <= MAX_ALLOWED, RT_PARAM_INVALID, "too many process ids")?;
        let tgids = (0..count).map(|index| args.read::<u32>(1, index).map(u64::from));
        let tgids = tgids.collect::<Outcome<Vec<_>>>()?;
        self.card()?.ledger(|ledger| ledger.allow(name, kind, &tgids))
    }

    /// Imports memory for use by `device`, and gives its handle here.
    pub(crate) fn import(
        &mut self,
        name: Name,
        kind: Kind,
        device: usize,
        enable_peer: bool,
    ) -> Outcome<u64> {
        let (card, own) = (self.card()?, self.card_device(device));
        let Extent { device: source, offset, len, page, .. } = card.ledger(|ledger| {
            let extent = ledger.check_import(name, kind)?;
            let enabled = self
                .visible_device(extent.device)
                .is_some_and(|peer| self.devices[device].peers >> peer & 1 == 1);
            let reachable = extent.device == own
                || enabled
                || (enable_peer && self.config.peer_access && self.config.peer_enabling);
            require(reachable, RT_DRV_INTERNAL_ERROR, "memory of another device needs peer access")?;
            let is_open =
                extent.device == own || extent.is_for_peers || self.config.profile != Profile::Ascend310P;
            require(is_open, RT_DRV_INTERNAL_ERROR, "a 310P reaches only the P2P memory of another")?;
            ledger.import(name);
            Ok(extent)
        })?;
        let import = Some(Import { name, offset, from_peer: source != own });
        let share = Share { object: name.object, import, bytes: card.bytes_of(name.object).into() };
        if let Some(peer) = self.visible_device(source).filter(|&peer| peer != device) {
            self.devices[device].peers |= 1 << peer;
        }
        let handle = self.new_handle();
        self.physical
            .insert(handle, Physical { share: Some(Box::new(share)), ..Physical::new(device, len, page) });
        Ok(handle)
    }

    /// A handle must be imported before its owner frees it, even if a mapping or an importer keeps the memory.
    pub(crate) fn end_export_of(&self, handle: u64) {
        if let Some((card, share)) = self.card.as_ref().zip(self.physical[&handle].share.as_ref()) {
            card.tell(|ledger| _ = ledger.end_export(Name::of(share.object)));
        }
    }

    /// Tells the card that this process has no more use for the memory.
    pub(crate) fn return_to_card(&self, memory: &Physical) {
        let Some(card) = &self.card else { return };
        card.tell(|ledger| match memory.share.as_deref() {
            Some(Share { import: Some(import), .. }) => ledger.end_import(import.name),
            Some(share) => ledger.release(share.object),
            None => ledger.charge(self.card_device(memory.device), -(memory.len as i64)),
        });
    }

    pub(crate) fn read_memory(
        &self,
        handle: u64,
        at: u64,
        len: u64,
        out: &mut Vec<Run>,
    ) -> Result<(), String> {
        let memory = &self.physical[&handle];
        let Some((share, card)) = memory.share.as_ref().zip(self.card.as_ref()) else {
            memory.bytes.read(at, len, out);
            return Ok(());
        };
        let mut bytes = share.bytes.borrow_mut();
        card.locked(|| bytes.catch_up())?;
        bytes.value.read(share.import.map_or(0, |import| import.offset) + at, len, out);
        Ok(())
    }

    /// Writes runs, each at its offset.
    pub(crate) fn write_memory(
        &mut self,
        handle: u64,
        runs: impl IntoIterator<Item = (u64, Run)>,
    ) -> Result<(), String> {
        let memory = self.physical.get_mut(&handle).expect("mapped or owned memory exists");
        let Some((share, card)) = memory.share.as_mut().zip(self.card.as_ref()) else {
            runs.into_iter().for_each(|(at, run)| memory.bytes.write(at, run));
            return Ok(());
        };
        let (bytes, offset) = (share.bytes.get_mut(), share.import.map_or(0, |import| import.offset));
        card.locked(|| {
            let (file, mut changes) = (bytes.catch_up()?, Vec::new());
            for (at, run) in runs {
                run.encode(offset + at, &mut changes);
                bytes.value.write(offset + at, run);
            }
            bytes.publish(&file, &changes)
        })
    }
}
