use couloir_core::{Capabilities, Error, MemoryKind, PoolConfig, Refusal, Request};

use crate::device::Device;
use crate::rig::*;

fn rigs(limit: u64) -> impl Iterator<Item = Rig> {
    let kinds = [(MemoryKind::Pages, true), (MemoryKind::Pages, false), (MemoryKind::Segments, false)];
    kinds.into_iter().flat_map(move |(kind, aliases)| {
        MODES.map(|mode| {
            let mut device = Device::new(kind, u64::MAX);
            device.properties.capabilities.set(Capabilities::ALIAS, aliases);
            Rig::on(&device, PoolConfig::new(mode), &Family::new(Some(limit)))
        })
    })
}

fn own(size: u64) -> Request {
    Request::new(size).on(A).own_pages(true)
}

#[test]
fn the_memory_is_new_and_no_other_block_ever_gets_it() {
    for rig in rigs(8 * PAGE) {
        rig.free(rig.allocate(8 * PAGE - 64));
        let before = rig.pool.stats().taken_bytes;
        let block = rig.allocate(own(100));
        assert_eq!(rig.pool.stats().taken_bytes - before, PAGE);
        let other = rig.allocate(Request::new(100).hint(block.addr() + 4096));
        assert!(other.addr().abs_diff(block.addr()) >= PAGE);
        assert_eq!(rig.pool.resize(block, 2 * PAGE), Err(Error::Refused(Refusal::NoRoom)));
        rig.free(other);
        rig.pool.trim(0).unwrap();

        rig.free(block);
        let before = rig.pool.stats().taken_bytes;
        rig.free(rig.allocate(Request::new(8 * PAGE - 64).on(A)));
        assert_eq!(rig.pool.stats().taken_bytes - before, 8 * PAGE);
        rig.finish();
    }
}

#[test]
fn neither_memory_nor_regions_pile_up() {
    for rig in rigs(GIB) {
        for round in 0..200 {
            rig.free(rig.allocate(own((1 + round % 7) * PAGE - 64)));
            rig.device.machine().synchronize(A.handle);
            assert!(rig.held() <= 7 * PAGE && rig.pool.stats().regions == 1);
        }
        rig.pool.trim(0).unwrap();
        assert_eq!((rig.held(), rig.pool.stats().regions), (0, 0));
        rig.finish();
    }
}

#[test]
fn a_capture_cannot_have_them() {
    for rig in rigs(GIB) {
        let set = rig.pool.create_private_set().unwrap();
        let refused = rig.pool.allocate(own(1).in_set(set));
        assert!(matches!(refused, Err(Error::Refused(Refusal::Unsupported(_)))));
    }
}
