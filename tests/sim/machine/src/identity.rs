//! What the software and the chip say about themselves: releases, cores and caches.

use crate::args::{Args, Outcome, refuse, require};
use crate::code::*;
use crate::config::Profile;
use crate::state::{State, calls};

/// Frameworks choose their calls by these, so they name the release whose calls the simulator has.
const TOOLKIT_RELEASE: [&str; 3] = ["8", "5", "0"];
const DRIVER_RELEASE: [&str; 3] = ["25", "5", "0"];
const DRIVER_PACKAGE: i32 = 7;

struct Chip {
    cube_cores: i64,
    vector_cores: i64,
    l2_bytes: i64,
}

calls!(identity_call(s, a) {
    "aclsysGetCANNVersion" => package_version(a),
    "aclsysGetVersionStr" => {
        a.put_text(1, &if a.text(0)? == "driver" { DRIVER_RELEASE } else { TOOLKIT_RELEASE }.join("."))
    },
    "aclGetDeviceCapability" => {
        let chip = s.chip(a.int(0))?;
        a.out(2)?.put(pick(&[chip.cube_cores, chip.vector_cores, chip.l2_bytes], a.int(1))?)
    },
    "aclrtGetDeviceInfo" => s.device_attribute(a),
    "aclrtGetDeviceResLimit" => a.out(2)?.put(s.chip(a.int(0))?.cores(a.int(1))?),
    "aclrtGetResInCurrentThread" => a.out(1)?.put(s.chip(s.context()?.device as i32)?.cores(a.int(0))?),
    "aclrtDeviceGetUuid" => {
        let mut uuid = *b"couloir-sim-npu\0";
        uuid[15] = s.logic_id(s.device_index(a.int(0))?) as u8;
        a.out(1)?.put(uuid)
    },
});

fn pick(values: &[i64], index: i32) -> Outcome<i64> {
    values.get(index as usize).map_or_else(|| refuse(INVALID_PARAM, "no such property"), |&value| Ok(value))
}

impl Chip {
    fn cores(&self, kind: i32) -> Outcome<u32> {
        pick(&[self.cube_cores, self.vector_cores], kind).map(|count| count as u32)
    }
}

/// Fills an `aclCANNPackageVersion`: the whole text in 128 bytes, four parts in 64 each, and 128 spare.
fn package_version(args: Args) -> Outcome {
    require((0..=DRIVER_PACKAGE).contains(&args.int(0)), INVALID_PARAM, "no such package")?;
    let parts = if args.int(0) == DRIVER_PACKAGE { DRIVER_RELEASE } else { TOOLKIT_RELEASE };
    let (mut version, whole) = ([0u8; 512], parts.join("."));
    for (at, text) in [(0, whole.as_str()), (128, parts[0]), (192, parts[1]), (256, parts[2])] {
        version[at..at + text.len()].copy_from_slice(text.as_bytes());
    }
    args.out(1)?.put(version)
}

impl State {
    fn chip(&self, device: i32) -> Outcome<Chip> {
        self.device_index(device)?;
        let (cube_cores, vector_cores, l2_mib) = match self.config.profile {
            Profile::Ascend910B | Profile::NoAlias => (24, 48, 192),
            Profile::Ascend310P => (8, 7, 16),
            Profile::Old => (32, 0, 32),
        };
        Ok(Chip { cube_cores, vector_cores, l2_bytes: l2_mib << 20 })
    }

    fn device_attribute(&self, args: Args) -> Outcome {
        let chip = self.chip(args.int(0))?;
        let value = match args.int(1) {
            101 | 102 => chip.cube_cores,
            201 => chip.vector_cores,
            301 => self.config.capacity as i64,
            302 => chip.l2_bytes,
            _ => return refuse(RT_FEATURE_NOT_SUPPORT, "the simulator does not model this attribute"),
        };
        args.out(2)?.put(value)
    }
}
