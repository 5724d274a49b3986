//! Limits and refusals that the vendor's source and users' reports show.

use couloir::acl::DeviceAllocator;
use couloir::backend::Capabilities;
use couloir::{Error, Mode, Range, Request, Shortage};

use crate::support::*;

#[test]
fn a_quota_is_met_by_reusing_idle_memory_and_then_as_out_of_memory() {
    for machine in [Machine::default(), Machine::default().virtual_memory(false)] {
        let rig = Rig::on(machine.quota(100 * MIB));
        let pool = rig.pool(0);
        let mut blocks: Vec<_> =
            (0..6).map(|_| pool.buffer(Request::new(15 * MIB).declared()).unwrap()).collect();
        blocks = blocks.into_iter().step_by(2).collect();
        blocks.push(pool.buffer(40 * MIB).unwrap());
        assert_eq!(shortage(pool.buffer(40 * MIB)), Shortage::DeviceFull);
        drop(blocks);
        rig.finish();
    }
}

#[test]
fn the_trial_finds_a_second_mapping_that_only_the_host_can_use() {
    let rig = Rig::on(Machine::default().device_aliases(false));
    assert!(!rig.pool(0).properties().capabilities.contains(Capabilities::ALIAS));
    rig.finish();
}

#[test]
fn a_trial_that_keeps_failing_is_made_once_and_turns_stitching_off() {
    let rig = Rig::new();
    rig.sim.fail_always("aclrtMemsetAsync", 207_000);
    assert!(!rig.pool(0).properties().capabilities.contains(Capabilities::ALIAS));
    rig.sim.reset_counts();
    rig.ascend.named_pool(0, "later").unwrap();
    assert_eq!(rig.sim.count("aclrtMemsetAsync"), 0);
    rig.finish();
}

#[test]
fn chips_that_are_refused_peer_access_copy_through_the_host_and_ask_once() {
    let rig = Rig::on(Machine::default().peer_enabling(false));
    let [here, there] = [0, 1].map(|device| rig.ascend.malloc(4096, Some(device)).unwrap());
    for seed in 0..2 {
        rig.upload(&pattern(4096, seed), here).and_then(|()| rig.copy(here, there, 4096)).unwrap();
        assert_eq!(rig.download(there, 4096).unwrap(), pattern(4096, seed));
    }
    assert_eq!(rig.sim.count("aclrtDeviceEnablePeerAccess"), 1);
    rig.finish();
}

#[test]
fn the_views_of_many_pools_leave_addresses_for_others() {
    const DEVICES: u32 = 16;
    let sim = Sim::new(Machine::default().devices(DEVICES.into()).capacity(128 * GIB));
    let rig = Rig::with(sim, |config| (config.mode, config.page_size) = (Some(Mode::Tight), Some(GIB)));
    let mut random = fastrand::Rng::with_seed(1);
    for device in 0..DEVICES {
        for pool in [rig.pool(device).clone(), rig.ascend.named_pool(device, "more").unwrap()] {
            let mut live = Vec::new();
            for _ in 0..2000 {
                live.push(pool.buffer(Request::new(random.u64(1..9) * GIB - 64).declared()).unwrap());
                while live.len() > 5 {
                    live.swap_remove(random.usize(..live.len()));
                }
            }
            assert!(pool.stats().stitched_bytes > 0);
        }
    }
    // The driver has 5.25 TiB.
    assert!(rig.sim.reserved_addresses().peak < 4608 * GIB, "{}", rig.sim.reserved_addresses().peak / GIB);
    rig.finish();
}

/// An exporter and an importer on one card, each on the machine that its function makes.
fn processes(owner: Machine, guest: impl FnOnce(Machine) -> Machine, has_p2p_pages: bool) -> (Rig, Rig) {
    let sim = Sim::on_new_card(owner);
    let other = sim.other_process();
    other.configure(|machine| *machine = guest(machine.clone()));
    (Rig::with(sim, |config| config.p2p_pages = has_p2p_pages), Rig::with(other, |_| {}))
}

/// Sends a block of the owner's device 0 to the guest's `device`.
fn send((owner, guest): &(Rig, Rig), device: u32) -> Result<(), Error> {
    let range = Range::new(owner.ascend.malloc(4096, Some(0))?, 4096);
    owner.upload(&pattern(4096, 1), range.addr)?;
    let export = owner.pool(0).export(range, &[guest.pool(device).process_id()?])?;
    let import = guest.pool(device).import(export.bytes())?;
    guest.ascend.runtime().set_device(device)?;
    assert_eq!(guest.download(import.range().addr, 4096)?, pattern(4096, 1));
    Ok(())
}

#[test]
fn a_310p_shares_across_devices_with_p2p_pages_and_otherwise_names_the_setting() {
    let pair = |has_p2p_pages| {
        processes(Machine::default().profile(Profile::Ascend310P), |same| same, has_p2p_pages)
    };
    send(&pair(true), 1).unwrap();
    send(&pair(false), 0).unwrap();
    assert!(send(&pair(false), 1).unwrap_err().to_string().contains("COULOIR_P2P_PAGES=1"));
}

#[test]
fn containers_that_number_their_devices_differently_can_share() {
    let pair = |theirs: [u64; 2]| {
        processes(
            Machine::default().container_devices(vec![5, 6]),
            |it| it.container_devices(theirs.into()),
            false,
        )
    };
    send(&pair([4, 5]), 1).unwrap();
    assert_eq!(send(&pair([6, 7]), 0), Err(Error::BadExport("its device is not visible to this process")));
}

#[test]
fn an_import_of_pages_that_have_gone_says_so() {
    let (owner, guest) = processes(Machine::default(), |same| same, false);
    let buffer = owner.pool(0).buffer(Request::new(MIB).declared()).unwrap();
    let (export, _) = owner.pool(0).export_for_torch_npu(Range::new(buffer.addr(), MIB)).unwrap();
    let bytes = export.bytes().to_vec();
    drop((export, buffer));
    owner.pool(0).trim(0).unwrap();
    let why = guest.pool(0).import_from_torch_npu(&bytes).unwrap_err().to_string();
    assert!(why.contains("107017") && why.contains("the export has ended"), "{why}");
}

#[test]
fn a_buffer_can_be_registered_by_key_where_a_block_was_once_exported() {
    let rig = Rig::with(Sim::on_new_card(Machine::default()), |_| {});
    let (pool, (stream, _)) = (rig.pool(0), rig.stream(0));
    let key_of = |addr: u64| {
        let mut key = [0_u8; 65];
        let key = key.as_mut_ptr() as u64;
        // SAFETY: the buffer has room for a key, and the simulator checks device addresses.
        unsafe {
            let code = rig.sim.raw("aclrtIpcMemGetExportKey", &[addr, MIB, key, 65, 1]);
            if code == 0 { rig.sim.raw("aclrtIpcMemClose", &[key]) } else { code }
        }
    };
    let sent = pool.buffer(Request::new(300 * MIB).on(stream.id())).unwrap();
    drop(pool.export_for_torch_npu(Range::new(sent.addr(), 300 * MIB)).unwrap());
    assert_eq!(key_of(sent.addr()), 507_899);
    drop(sent);

    rig.sim.configure(|machine| machine.patience = 0);
    rig.sim.reset_counts();
    let cache = pool.buffer(Request::new(300 * MIB).on(stream.id())).unwrap();
    assert_eq!(
        (key_of(cache.addr()), rig.sim.count("aclrtFreePhysical"), pool.stats().host_waits),
        (0, 1, 0)
    );
}
