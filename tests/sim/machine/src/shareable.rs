//! Physical handles that other processes import by number.

use crate::args::{Args, Outcome, require};
use crate::card::{FIRST_NUMBER, Kind, Name};
use crate::code::*;
use crate::report::Resource;
use crate::sharing::has_allow_list;
use crate::state::{State, calls};

calls!(shareable_call(s, a) {
    "aclrtMemExportToShareableHandle" => s.with_shareable_handles()?.export_handle(a),
    "aclrtMemSetPidToShareableHandle" => s.with_shareable_handles()?.allow(name_of(a[0]), Kind::Handle, a),
    "aclrtMemImportFromShareableHandle" => s.with_shareable_handles()?.import_handle(a),
});

/// A shareable handle has the exporter's logical device number above an id of this many bits.
const ID_BITS: u32 = 32;

fn name_of(shareable: u64) -> Name {
    Name::of(FIRST_NUMBER + (shareable & ((1 << ID_BITS) - 1)))
}

impl State {
    fn with_shareable_handles(&mut self) -> Outcome<&mut Self> {
        self.card()?;
        self.with_virtual_memory()
    }

    fn export_handle(&mut self, args: Args) -> Outcome {
        let (handle, out) = (args.nonzero(0)?, args.out(3)?);
        require(args.int(1) == 0, INVALID_PARAM, "the handle type must be 0")?;
        let has_allow_list = has_allow_list(args[2])?;
        let Some(memory) = self.physical.get(&handle).filter(|memory| memory.owned) else {
            return self.stale("physical handle", handle);
        };
        require(
            memory.share.is_none(),
            RT_DRV_INTERNAL_ERROR,
            "the handle is already exported, or is imported",
        )?;
        let logical = self.logic_id(memory.device) as u64;
        let (len, object) = (memory.len, self.share(handle)?);
        self.card()?.ledger(|ledger| {
            ledger.export(Name::of(object), Kind::Handle, has_allow_list, 0, len);
            out.put(logical << ID_BITS | (object - FIRST_NUMBER))
        })
    }

    fn import_handle(&mut self, args: Args) -> Outcome {
        let (out, device) = (args.out(2)?, self.device_index(args.int(1))?);
        require(self.devices[device].contexts > 0, RT_CONTEXT_NULL, "the device has not been opened")?;
        // The driver looks on the device that has that number in the importer's container.
        let (name, named) = (name_of(args[0]), self.physical_number(args[0] >> ID_BITS));
        let found = self.card()?.ledger(|ledger| Ok(ledger.device_of_handle(name)))?;
        require(found == Some(named), RT_INVALID_HANDLE, "that device has no such export, or it has ended")?;
        let handle = self.import(name, Kind::Handle, device, true)?;
        self.hold(Resource::PhysicalHandle, handle, self.physical[&handle].len);
        out.put(handle)
    }
}
