use couloir_sim::{Config, Resource, Rule, Usage, code::*};

use crate::client::*;

#[test]
fn plain_allocations_are_padded_and_rounded_to_pages() {
    let sim = opened(Config::default());
    let exact = make!(sim, aclrtMallocAlign32(PAGE, 0));
    assert_eq!((sim.physical(0).now, exact % 128), (PAGE, 64));
    let padded = make!(sim, aclrtMalloc(PAGE, 0));
    ok!(sim, aclrtMemset(padded, PAGE + 32, 0, PAGE + 32));
    ok!(sim, aclrtFree(padded));
    assert_eq!(sim.physical(0), Usage { now: PAGE, peak: 3 * PAGE });
    assert_ne!(call!(sim, aclrtMemset(exact, PAGE + 32, 0, PAGE + 32)), 0);
    assert_eq!(sim.broken_rules(), [Rule::BadAccess]);
}

#[test]
fn another_process_can_fill_the_device() {
    let sim = opened(Config::default().capacity(4 * PAGE));
    sim.other_process_takes(0, 3 * PAGE);
    let (mut free, mut total, mut block) = (0u64, 0u64, 0u64);
    ok!(sim, aclrtGetMemInfo(1, &raw mut free, &raw mut total));
    assert_eq!((free, total), (PAGE, 4 * PAGE));
    for size in [2 * PAGE, u64::MAX - 4096] {
        assert_eq!(call!(sim, aclrtMalloc(&raw mut block, size, 0)), RT_MEMORY_ALLOCATION);
    }
    sim.other_process_takes(0, 0);
    make!(sim, aclrtMalloc(2 * PAGE, 0));
}

#[test]
fn a_page_keeps_its_bytes_when_it_moves_and_lasts_until_its_last_unmap() {
    let sim = opened(Config::default());
    let base = reserve(&sim, 4);
    let handle = map_page(&sim, base);
    sim.write(base + 5, b"moved");
    ok!(sim, aclrtUnmapMem(base));
    ok!(sim, aclrtMapMem(base + PAGE, PAGE, 0, handle, 0));
    ok!(sim, aclrtFreePhysical(handle));
    assert_eq!((sim.read(base + PAGE + 5, 5), sim.physical(0).now), (b"moved".to_vec(), PAGE));
    assert_ne!(call!(sim, aclrtReleaseMemAddress(base)), 0);
    ok!(sim, aclrtUnmapMem(base + PAGE));
    ok!(sim, aclrtReleaseMemAddress(base));
    assert_eq!(sim.physical(0).now, 0);
    sim.assert_clean();
}

#[test]
fn mappings_are_whole_aligned_and_inside_a_reservation() {
    let sim = opened(Config::default().max_reservation(4 * PAGE));
    let base = reserve(&sim, 4);
    let handle = map_page(&sim, base);
    for (at, len) in
        [(base, PAGE), (base + PAGE + 4096, PAGE), (base + PAGE, 2 * PAGE), (base + 4 * PAGE, PAGE)]
    {
        assert_eq!(call!(sim, aclrtMapMem(at, len, 0, handle, 0)), RT_DRV_INTERNAL_ERROR);
    }
    assert_eq!(call!(sim, aclrtMapMem(base + PAGE, PAGE, PAGE, handle, 0)), RT_PARAM_INVALID);
    let (mut out, as_in_cuda) = (0u64, [0u32, 1, 4, 1, 0, 0, 0, 0]);
    assert_eq!(call!(sim, aclrtMallocPhysical(&raw mut out, PAGE, as_in_cuda.as_ptr(), 0)), INVALID_PARAM);
    assert_eq!(call!(sim, aclrtReserveMemAddress(&raw mut out, PAGE, PAGE, 0, 1)), RT_PARAM_INVALID);
    assert_eq!(call!(sim, aclrtReserveMemAddress(&raw mut out, 5 * PAGE, 0, 0, 1)), RT_MEMORY_ALLOCATION);
}

#[test]
fn release_by_the_wrong_call_is_caught_and_leaves_a_leak() {
    let sim = opened(Config::default());
    let (base, plain) = (reserve(&sim, 1), make!(sim, aclrtMalloc(4096, 0)));
    let (handle, pinned) = (map_page(&sim, base), make!(sim, aclrtMallocHost(64)));
    ok!(sim, aclrtFreePhysical(handle));
    let codes = [
        call!(sim, aclrtFreePhysical(handle)),
        call!(sim, aclrtFree(base)),
        call!(sim, aclrtFree(plain + 64)),
        call!(sim, aclrtFree(pinned)),
        call!(sim, aclrtFreeHost(plain)),
        call!(sim, aclrtUnmapMem(plain)),
        call!(sim, aclrtUnmapMem(base + 4096)),
        call!(sim, aclrtReleaseMemAddress(plain)),
    ];
    assert!(!codes.contains(&0));
    assert_eq!(sim.broken_rules(), [Rule::WrongRelease; 8]);
    let leaked: Vec<_> = sim.leaks().iter().map(|leak| leak.resource).collect();
    assert_eq!(leaked, [Resource::Allocation, Resource::Reservation, Resource::Mapping, Resource::Pinned]);
}

#[test]
fn peer_access_does_not_follow_a_page_that_moves() {
    let sim = opened(Config::default());
    let base = reserve(&sim, 1);
    let handle = map_page(&sim, base);
    ok!(sim, aclrtDeviceEnablePeerAccess(1, 0));
    sim.set_device(1);
    ok!(sim, aclrtDeviceEnablePeerAccess(0, 0));
    let (local, grant) = (sim.malloc(64), [3u32, 1, 1, 0, 0, 0]);
    let copy = || call!(sim, aclrtMemcpyAsync(local, 64, base, 64, 3, 0));
    ok!(sim, aclrtMemSetAccess(base, PAGE, grant.as_ptr(), 1));
    assert_eq!(copy(), 0);
    sim.sync_device();
    ok!(sim, aclrtUnmapMem(base));
    ok!(sim, aclrtMapMem(base, PAGE, 0, handle, 0));
    sim.assert_no_violations();
    assert_ne!(copy(), 0);
    assert_eq!(sim.broken_rules(), [Rule::BadAccess]);
}

#[test]
fn unconnected_devices_refuse_peer_access_and_copies() {
    let sim = opened(Config::default().peer_access(false));
    let far = sim.malloc(64);
    sim.set_device(1);
    assert_eq!(make!(sim, aclrtDeviceCanAccessPeer(1, 0)), 0);
    assert_ne!(call!(sim, aclrtDeviceEnablePeerAccess(0, 0)), 0);
    assert_ne!(call!(sim, aclrtMemcpy(sim.malloc(64), 64, far, 64, 3)), 0);
}

#[test]
fn sparse_bytes_agree_with_a_flat_array_across_a_page_boundary() {
    const LEN: u64 = 512;
    let sim = opened(Config::default());
    let (stream, base) = (sim.stream(), reserve(&sim, 2));
    map_page(&sim, base);
    map_page(&sim, base + PAGE);
    let (start, mut model, mut seed) = (base + PAGE - LEN / 2, vec![0xA5u8; LEN as usize], 1u64);
    let mut random = |bound: u64| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        seed.rotate_right(32) % bound
    };
    for _ in 0..3000 {
        let len = 1 + random(100);
        let (to, from, word) = (random(LEN - len), random(LEN - len), random(u64::MAX));
        let mut bytes: Vec<u8> = word.to_le_bytes().into_iter().cycle().take(len as usize).collect();
        match random(3) {
            0 => stream.fill(start + to, len, word),
            1 => sim.write(start + to, &bytes),
            _ => {
                stream.copy(start + to, start + from, len);
                bytes = model[from as usize..][..len as usize].to_vec();
            }
        }
        model[to as usize..][..len as usize].copy_from_slice(&bytes);
        stream.sync();
        assert_eq!(sim.read(start, LEN as usize), model);
    }
}

#[test]
fn sixty_gibibytes_hold_a_hundred_thousand_marks() {
    const PAGES: u64 = 30_720;
    let sim = opened(Config::default());
    let (streams, base) = ([sim.stream(), sim.stream()], reserve(&sim, PAGES));
    let handles: Vec<_> = (0..PAGES).map(|page| map_page(&sim, base + page * PAGE)).collect();
    let marks = || (0..100_000).map(|mark| (&streams[mark as usize % 2], base + mark * 600_000, mark));
    marks().for_each(|(stream, at, mark)| stream.fill(at, 16, mark));
    marks().for_each(|(stream, at, mark)| stream.check(at, 16, mark));
    sim.sync_device();
    for (page, handle) in (0..).zip(handles) {
        ok!(sim, aclrtUnmapMem(base + page * PAGE));
        ok!(sim, aclrtFreePhysical(handle));
    }
    ok!(sim, aclrtReleaseMemAddress(base));
    assert_eq!(sim.physical(0), Usage { now: 0, peak: 60 << 30 });
    sim.assert_clean();
}

#[test]
fn the_policy_for_ddr_takes_main_memory() {
    let (sim, mut block) = (opened(Config::default().capacity(PAGE)), 0u64);
    make!(sim, aclrtMallocAlign32(PAGE, 0x100));
    assert_eq!(call!(sim, aclrtMalloc(&raw mut block, 64, 0)), RT_MEMORY_ALLOCATION);
}

#[test]
fn a_reservation_needs_no_device_and_may_be_huge_or_at_a_chosen_address() {
    let (sim, mut out) = (couloir_sim::Sim::default(), 0u64);
    let base = make!(sim, aclrtReserveMemAddress(128u64 << 30, 0, 0, 1));
    let chosen = base + (5 << 40);
    assert_eq!(make!(sim, aclrtReserveMemAddress(PAGE, 0, chosen, 1)), chosen);
    for (size, at) in [(PAGE, chosen), ((128 << 30) + PAGE, 0)] {
        assert_eq!(call!(sim, aclrtReserveMemAddress(&raw mut out, size, 0, at, 1)), RT_MEMORY_ALLOCATION);
    }
}

#[test]
fn a_handle_is_rounded_up_to_whole_pages() {
    let (sim, properties) = (opened(Config::default()), properties(0));
    let handle = make!(sim, aclrtMallocPhysical(PAGE + 1, properties.as_ptr(), 0));
    ok!(sim, aclrtMapMem(reserve(&sim, 2), 2 * PAGE, 0, handle, 0));
    assert_eq!(sim.physical(0).now, 2 * PAGE);
}

#[test]
fn a_host_copy_keeps_its_mappings_busy_past_its_event() {
    let sim = opened(Config::default().busy_unmaps(2));
    let (stream, base, pinned) = (sim.stream(), reserve(&sim, 3), make!(sim, aclrtMallocHost(8)));
    let unmap = |page: u64| call!(sim, aclrtUnmapMem(base + page * PAGE));
    (0..3).for_each(|page| _ = map_page(&sim, base + page * PAGE));
    ok!(sim, aclrtMemcpyAsync(base + PAGE - 4, 8, pinned, 8, 1, stream.address()));
    ok!(sim, aclrtSynchronizeEvent(record(&sim, stream.address())));
    let busy = RT_DRV_INTERNAL_ERROR;
    assert_eq!([2, 0, 0, 0, 1].map(unmap), [0, busy, busy, 0, busy]);
    stream.sync();
    assert_eq!(unmap(1), 0);
    sim.assert_no_violations();
}

#[test]
fn a_process_has_5376_gibibytes_of_addresses_and_a_large_reservation_takes_whole_ones() {
    let (sim, mut out) = (opened(Config::default()), 0u64);
    let all: Vec<_> = (0..5376).map(|_| reserve(&sim, 257)).collect();
    assert_eq!(sim.reserved_addresses().now, 5376 * 257 * PAGE);
    assert_eq!(call!(sim, aclrtReserveMemAddress(&raw mut out, PAGE, 0, 0, 1)), RT_MEMORY_ALLOCATION);
    assert_eq!(call!(sim, aclrtMalloc(&raw mut out, 64, 0)), RT_MEMORY_ALLOCATION);
    ok!(sim, aclrtReleaseMemAddress(all[100]));
    assert_eq!(reserve(&sim, 512), all[100]);
    sim.assert_no_violations();
}

#[test]
fn gauges_follow_reservations_and_mappings() {
    let sim = opened(Config::default());
    let (home, view) = (reserve(&sim, 3), reserve(&sim, 1));
    ok!(sim, aclrtMapMem(view, PAGE, 0, map_page(&sim, home), 0));
    sim.malloc(64);
    ok!(sim, aclrtUnmapMem(view));
    ok!(sim, aclrtReleaseMemAddress(view));
    let read = |name: &std::ffi::CStr| {
        let mut value = 0u64;
        ok!(sim, couloirSimGet(name.as_ptr(), 0, &raw mut value));
        value
    };
    let names = [c"reserved_addresses", c"peak_reserved_addresses", c"mappings", c"peak_mappings"];
    assert_eq!(names.map(read), [3 * PAGE, 4 * PAGE, 1, 2]);
    sim.reset_device(0);
    assert_eq!(sim.mappings(), Usage { now: 0, peak: 2 });
}
