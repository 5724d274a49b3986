//! The settings that a framework's plug-in needs.

use couloir_core::{MemoryKind, Mode, PoolConfig, Refusal};

use super::device::Device;
use super::rig::{Family, MIB, PAGE, Rig};

fn rig(device: &Device, mode: Mode, adjust: impl FnOnce(&mut PoolConfig)) -> Rig {
    let mut config = PoolConfig::new(mode);
    adjust(&mut config);
    Rig::on(device, config, &Family::new(Some(10 * PAGE)))
}

fn paged() -> Device {
    let mut device = Device::new(MemoryKind::Pages, u64::MAX);
    device.properties.tail_padding = 32;
    device
}

#[test]
fn every_block_starts_on_the_alignment_and_keeps_its_own_size() {
    let rig = rig(&paged(), Mode::Steady, |config| config.alignment = Some(4096));
    for size in [1, 100, 4064, 4065, 5000, MIB + 1] {
        let block = rig.allocate(size);
        assert_eq!((block.addr() % 4096, rig.pool.info(block).unwrap().size), (0, size));
    }
    assert_eq!(rig.pool.stats().block_bytes, (1 + 1 + 1 + 2 + 2 + 257) * 4096);
    rig.finish();
}

#[test]
fn an_alignment_that_cannot_be_honoured_is_refused() {
    for alignment in [0, 48, 2 * PAGE, 1 << 63] {
        let rig = rig(&paged(), Mode::Steady, |config| config.alignment = Some(alignment));
        assert!(matches!(rig.pool.start(), Err(Refusal::BadConfig(_))), "{alignment}");
    }
}

#[test]
fn without_tail_padding_a_page_of_bytes_takes_one_page() {
    for (tail_padding, held) in [(true, 2 * PAGE), (false, PAGE)] {
        let rig = rig(&paged(), Mode::Steady, |config| config.tail_padding = tail_padding);
        let _block = rig.pool.allocate(PAGE).unwrap();
        assert_eq!(rig.held(), held);
        rig.finish();
    }
}

#[test]
fn a_fixed_pool_may_be_aligned_beyond_its_page_size() {
    let mut config = PoolConfig::new(Mode::Steady);
    config.alignment = Some(4 * MIB);
    let rig = Rig::on(&Device::new(MemoryKind::Fixed, u64::MAX), config, &Family::new(None));
    rig.pool.add_range(couloir_core::Range::new(64 * MIB, 64 * MIB)).unwrap();
    let _block = rig.allocate(1);
    assert_eq!((rig.pool.stats().block_bytes, rig.pool.stats().idle_bytes), (4 * MIB, 0));
    rig.finish();
}
