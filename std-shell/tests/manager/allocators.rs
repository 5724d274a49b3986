//! Plain, keyed, caching and host blocks, and what the manager says about them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use couloir::manager::{Error, MemManager, MemStorageType, MemType, MemoryManager, Owner};
use couloir::{Range, Refusal, Request, Shortage};

use crate::support::*;

#[test]
fn a_known_key_refuses_a_larger_size_and_names_both() {
    let manager: &dyn MemoryManager = &on_host();
    let addr = manager.malloc_keyed(HBM, "weights", b"bert", 1000, 0).unwrap();
    let error = manager.malloc_keyed(HBM, "weights", b"bert", 1001, 0).unwrap_err();
    assert_eq!(error.to_string(), "the key's block has 1000 bytes, and 1001 were asked for");
    assert_eq!(manager.malloc_keyed(HBM, "other", b"bert", 10, 0), Ok(addr));
    for _ in 0..2 {
        assert_eq!(manager.get_memory_base(HBM, b"bert", 0), Ok(addr));
        manager.free_keyed(HBM, b"bert", 0).unwrap();
    }
    assert_eq!(refusal(manager.get_memory_addr(HBM, b"bert", 0)), Refusal::UnknownKey);
    assert_eq!(refusal(manager.free_keyed(HBM, b"bert", 0)), Refusal::UnknownKey);
}

#[test]
fn threads_that_race_for_a_key_load_it_once_in_room_for_one_copy() {
    let (sim, manager) = on_sim(64 * MIB);
    let (plain, loads) = (manager.mem_instance(HBM).unwrap(), AtomicU32::new(0));
    let use_weights = || {
        let load = |block: &mut couloir::BlockMut<'_>| {
            loads.fetch_add(1, Ordering::Relaxed);
            std::thread::sleep(std::time::Duration::from_millis(20));
            block.write(0, b"loaded").map_err(Error::from)
        };
        plain.malloc_keyed_with("weights", "", 50 * MIB, 0, load).unwrap();
        let mut seen = [0; 6];
        plain.read_keyed("", 0, &mut seen, 0).unwrap();
        assert_eq!(&seen, b"loaded");
    };
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(use_weights))));
    assert_eq!((loads.into_inner(), plain.get_keyed("", 0).unwrap().count), (1, 4));
    drop(plain);
    finish(&sim, manager);
}

#[test]
fn a_keyed_block_outlasts_the_work_of_every_user() {
    let (sim, manager) = on_sim(16 * MIB);
    let ((first, reader), (second, _), (third, writer)) = (stream(&sim), stream(&sim), stream(&sim));
    let plain = manager.mem_instance(HBM).unwrap();
    let addr = plain.malloc_keyed("w", "w", Request::new(10 * MIB).on(first.id()), 0).unwrap().addr();
    plain.malloc_keyed("w", "w", Request::new(10 * MIB).on(second.id()), 0).unwrap();
    reader.fill(addr, 4096, 1);
    reader.check(addr, 4096, 1);
    assert_eq!((plain.free_keyed("w", 0), plain.free_keyed("w", 0)), (Ok(1), Ok(0)));
    assert_eq!(plain.malloc("next", Request::new(10 * MIB).on(third.id()), 0), Ok(addr));
    writer.fill(addr, 4096, 2);
    drop((first, second, third, plain));
    finish(&sim, manager);
}

#[test]
fn releasing_a_device_spares_other_devices_and_keys_in_use() {
    let (sim, manager) = on_sim(GIB);
    let keyed = [0, 1].map(|device| {
        let idle = manager.malloc_memory(HBM, "idle", 100 * MIB, device).unwrap();
        manager.free_memory(HBM, idle, device).unwrap();
        manager.malloc_keyed(HBM, "weights", b"w", MIB / 2, device).unwrap()
    });
    let other = sim.physical(1).now;
    let still_live = manager.release_resource(0).unwrap();
    assert_eq!((sim.physical(0).now, sim.physical(1).now), (2 * MIB, other));
    assert_eq!(still_live.to_string(), "512.00 KiB: key \"w\" for \"weights\", count 1 (HBM on device 0)\n");
    assert_eq!([0, 1].map(|device| manager.get_memory_addr(HBM, b"w", device).unwrap()), keyed);
    finish(&sim, manager);
}

#[test]
fn the_device_number_selects_the_device_in_every_allocator() {
    let (sim, manager) = on_sim(GIB);
    sim.set_device(0);
    let cached = manager.caching_instance(HBM).unwrap().malloc(10 * MIB, 0).unwrap();
    manager.free_memory(HBM, cached, 0).unwrap();
    let on_first = sim.physical(0).now;
    let calls: [&dyn Fn(); 5] = [
        &|| _ = manager.malloc_memory(HBM, "", 8 * MIB, 1).unwrap(),
        &|| _ = manager.malloc_keyed(HBM, "", b"k", 8 * MIB, 1).unwrap(),
        &|| _ = manager.caching_instance(HBM).unwrap().malloc(8 * MIB, 1).unwrap(),
        &|| _ = manager.session_scope_mem_instance(HBM).unwrap().malloc(8 * MIB, 7, 1).unwrap(),
        &|| manager.init_rdma_pool(8 * MIB, HBM, 1).unwrap(),
    ];
    for call in calls {
        let before = sim.physical(1).now;
        call();
        assert!(sim.physical(1).now >= before + 8 * MIB);
    }
    assert_eq!((sim.physical(0).now, sim.current_device()), (on_first, Some(0)));
    assert_eq!(manager.get_rdma_pool_memory(HBM, 1, 0), Err(Error::NoRdmaPool));

    let wrong = manager.free_session_memory(7, 0).unwrap_err().to_string();
    assert_eq!(wrong, "session 7 has its memory on device 1, not on device 0");
    manager.free_session_memory(8, 0).unwrap();
    assert!(manager.usage().unwrap().holdings.iter().any(|held| held.owner == Owner::Session(7)));
    let addr = manager.malloc_memory(HBM, "", 1, 1).unwrap();
    let wrong = manager.free_memory(HBM, addr, 0).unwrap_err().to_string();
    assert!(wrong.ends_with("is on device 1, not on device 0"), "{wrong}");
    let absent = manager.malloc_memory(HBM, "", 1, 2);
    assert!(matches!(absent, Err(Error::Pool(couloir::Error::NoSuchDevice { device: 2, count: 2, .. }))));
    finish(&sim, manager);
}

#[test]
fn an_unknown_type_is_an_error_everywhere() {
    let manager = on_host();
    let errors = |manager: &MemManager, memory| {
        [
            manager.mem_instance(memory).err(),
            manager.caching_instance(memory).err(),
            manager.rdma_pool_instance(memory).err(),
            manager.host_mem_instance(memory).err(),
            manager.session_scope_mem_instance(memory).err(),
            manager.malloc_keyed(memory, "", b"k", 1, 0).err(),
        ]
    };
    assert_eq!(errors(&manager, MemType(0x100)), [const { Some(Error::UnknownType(0x100)) }; 6]);
    assert_eq!(errors(&manager, MemType::DDR), [const { Some(Error::TypeNotInitialized(MemType::DDR)) }; 6]);
    assert_eq!(manager.initialize(&[MemType::DDR, MemType(5)]), Err(Error::UnknownType(5)));
    assert!(manager.mem_instance(MemType::DDR).is_err());
    for unpoolable in [0x40, 0x802] {
        assert!(matches!(refusal(manager.initialize(&[MemType(unpoolable)])), Refusal::Unsupported(_)));
    }
    assert_eq!(MemStorageType::try_from(3), Err(Error::UnknownType(3)));
}

#[test]
fn each_type_reaches_the_driver_as_its_own_kind_of_memory() {
    let (sim, manager) = on_sim(GIB);
    for (memory, call, policy) in [
        (HBM, "aclrtMapMem", None),
        (MemType::DEFAULT, "aclrtMapMem", None),
        (MemType::DDR, "aclrtMallocAlign32", Some(0x100)),
        (MemType::DDR_NC, "aclrtMallocAlign32", Some(0x100)),
        (MemType::P2P_HBM, "aclrtMallocAlign32", Some(3)),
        (MemType::P2P_DDR, "aclrtMallocAlign32", Some(3)),
        (MemType::HOST, "aclrtMallocHost", None),
    ] {
        manager.initialize(&[memory]).unwrap();
        manager.mem_instance(memory).unwrap().pool(0).unwrap();
        sim.reset_counts();
        manager.malloc_memory(memory, "", MIB, 0).unwrap();
        let record = sim.log().into_iter().find(|record| &*record.name == call);
        assert!(
            record.is_some_and(|record| policy.is_none_or(|policy| record.args[2] as u32 == policy)),
            "{memory}"
        );
    }
    finish(&sim, manager);
}

#[test]
fn storage_types_go_to_the_cache_the_rdma_pool_and_the_host() {
    let (sim, manager) = on_sim(GIB);
    manager.init_rdma_pool(MIB, HBM, 0).unwrap();
    let kinds = [0, 1, 2].map(|value| MemStorageType::try_from(value).unwrap());
    let blocks = kinds.map(|kind| manager.malloc_storage(kind, "tensor", 100, 0).unwrap());
    assert_eq!(blocks.map(|addr| sim.is_mapped(addr)), [true, true, false]);
    assert_eq!(manager.get_memory_base(MemType::RDMA_HBM, b"", 0), Ok(blocks[1]));
    kinds.into_iter().zip(blocks).for_each(|(kind, addr)| manager.free_storage(kind, addr, 0).unwrap());
    finish(&sim, manager);
}

#[test]
fn what_one_allocator_has_freed_any_other_can_have() {
    let (sim, manager) = on_sim(GIB);
    let (caching, nearly_all) = (manager.caching_instance(HBM).unwrap(), GIB - 4 * MIB);
    caching.free(caching.malloc(GIB - 32, 0).unwrap(), 0).unwrap();
    assert_eq!(sim.physical(0).now, GIB);
    caching.free(caching.malloc(1, 0).unwrap(), 0).unwrap();
    manager.malloc_keyed(HBM, "", b"k", nearly_all, 0).unwrap();
    manager.free_keyed(HBM, b"k", 0).unwrap();
    let other_type = manager.malloc_memory(MemType::P2P_DDR, "", nearly_all, 0).unwrap();
    manager.free_memory(MemType::P2P_DDR, other_type, 0).unwrap();
    manager.init_rdma_pool(nearly_all, HBM, 0).unwrap();
    drop(caching);
    finish(&sim, manager);
}

#[test]
fn a_block_just_over_a_round_size_holds_less_than_a_page_more() {
    for size in [MIB / 2 + 1, 8 * MIB + 513, GIB + 1] {
        let (sim, manager) = on_sim(4 * GIB);
        manager.caching_instance(HBM).unwrap().malloc(size, 0).unwrap();
        assert_eq!(sim.physical(0).now, size.next_multiple_of(2 * MIB));
        finish(&sim, manager);
    }
}

#[test]
fn a_hint_is_honoured_when_it_can_be_and_never_hides_a_hole() {
    let (_sim, manager) = on_sim(32 * MIB);
    let (caching, size) = (manager.caching_instance(HBM).unwrap(), 8 * MIB - 32);
    let blocks = [(); 4].map(|()| caching.malloc(size, 0).unwrap());
    [0, 2].into_iter().for_each(|index| caching.free(blocks[index], 0).unwrap());
    assert_eq!(caching.malloc(Request::new(size).hint(blocks[2]), 0), Ok(blocks[2]));
    assert_eq!(caching.malloc(Request::new(size).hint(blocks[3]), 0), Ok(blocks[0]));
}

#[test]
fn the_cache_waits_for_a_stream_that_it_was_never_told_of() {
    let (sim, manager) = on_sim(GIB);
    let ((stream, kernels), caching) = (stream(&sim), manager.caching_instance(HBM).unwrap());
    let addr = caching.malloc(4 * MIB - 32, 0).unwrap();
    kernels.fill(addr, 4096, 1);
    caching.free(addr, 0).unwrap();
    assert_eq!(caching.free_blocks_after_synchronize(stream.id(), 0), Ok(4 * MIB));
    drop((stream, caching));
    finish(&sim, manager);
}

#[test]
fn freeing_by_address_cannot_release_a_key_a_session_or_a_pool() {
    let (sim, manager) = on_sim(GIB);
    let keyed = manager.malloc_keyed(HBM, "", b"k", 1000, 0).unwrap();
    let session = manager.session_scope_mem_instance(HBM).unwrap().malloc(1000, 1, 0).unwrap();
    manager.init_rdma_pool(MIB, HBM, 0).unwrap();
    let (rdma, host) =
        (manager.get_rdma_pool_memory(HBM, 1, 0).unwrap(), manager.get_host_pool_memory(HBM, 1).unwrap());
    let before = manager.usage();
    for addr in [keyed, session] {
        assert_eq!(refusal(manager.free_memory(HBM, addr, 0)), Refusal::OwnedByHandle(addr));
    }
    for addr in [rdma, host, 0] {
        assert_eq!(refusal(manager.free_memory(HBM, addr, 0)), Refusal::ForeignAddress(addr));
    }
    assert_eq!(manager.usage(), before);
    finish(&sim, manager);
}

#[test]
fn one_mistake_gives_one_error_in_every_allocator() {
    let manager = on_host();
    manager.init_rdma_pool(MIB, HBM, 0).unwrap();
    for storage in [MemStorageType::Hbm, MemStorageType::RdmaHbm, MemStorageType::HostDdr] {
        let free = |addr| manager.free_storage(storage, addr, 0);
        assert_eq!(refusal(manager.malloc_storage(storage, "", 0, 0)), Refusal::ZeroSize);
        assert_eq!(refusal(free(0)), Refusal::ForeignAddress(0));
        let block = manager.malloc_storage(storage, "", 1000, 0).unwrap();
        assert_eq!(refusal(free(block + 64)), Refusal::InteriorAddress { addr: block + 64, block });
        free(block).unwrap();
        assert_eq!(refusal(free(block)), Refusal::NotAllocated(block));
        assert_eq!(free(block).unwrap_err().ge_status(), 0x5010_0001);
    }
}

#[test]
fn out_of_memory_names_the_largest_holders_of_its_device() {
    let (_sim, manager) = on_sim(256 * MIB);
    manager.malloc_keyed(HBM, "weights", b"llama", 100 * MIB, 0).unwrap();
    manager.session_scope_mem_instance(HBM).unwrap().malloc(60 * MIB, 42, 0).unwrap();
    (0..3).for_each(|_| _ = manager.malloc_memory(MemType::P2P_DDR, "halo", 10 * MIB, 0).unwrap());
    manager.malloc_memory(HBM, "elsewhere", 200 * MIB, 1).unwrap();
    let error = out_of_memory(manager.malloc_memory(HBM, "kv cache", 100 * MIB, 0));
    assert_eq!(error.figures.cause, Shortage::DeviceFull);
    let text = error.to_string();
    assert!(text.starts_with("\"kv cache\": device 0 is out of memory for 100.00 MiB"), "{text}");
    let holders = [
        "  100.00 MiB: key \"llama\" for \"weights\", count 1 (HBM on device 0)",
        "  60.00 MiB: session 42 (HBM on device 0)",
        "  30.00 MiB: 3 blocks for \"halo\" (P2P_DDR on device 0)",
    ];
    assert_eq!(text.lines().skip(1).collect::<Vec<_>>(), holders);
}

#[test]
fn purposes_beyond_the_last_tag_are_still_counted() {
    let manager = on_host();
    (0..66_000).for_each(|number| _ = manager.malloc_memory(HBM, &number.to_string(), 1, 0).unwrap());
    let usage = manager.usage().unwrap();
    assert_eq!((usage.by_purpose()["other purposes"], usage.by_purpose().values().sum()), (470, 66_000));
}

#[test]
fn an_adopted_buffer_is_shared_until_it_is_freed() {
    let (manager, bytes) = (on_host(), Arc::new([0_u8; 100]));
    let (host, buffer) = (manager.host_mem_instance(HBM).unwrap(), Range::new(bytes.as_ptr() as u64, 100));
    for _ in 0..2 {
        assert_eq!(host.adopt(buffer, bytes.clone()), Ok(buffer.addr));
    }
    assert_eq!((Arc::strong_count(&bytes), manager.usage().unwrap().by_purpose()["adopted"]), (2, 100));
    host.free(buffer.addr).unwrap();
    assert_eq!(refusal(host.free(buffer.addr)), Refusal::ForeignAddress(buffer.addr));
    host.adopt(buffer, bytes.clone()).unwrap();
    manager.finalize().unwrap();
    assert_eq!(Arc::strong_count(&bytes), 1);
}
