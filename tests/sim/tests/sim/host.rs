use couloir_sim::{Config, Profile, Rule, Sim, code::*};

use crate::client::*;

/// A buffer of ones, and the offset of a page boundary that has this many whole pages after it.
fn host_pages(pages: u64) -> (Vec<u8>, usize) {
    let buffer = vec![1u8; ((pages + 1) * PAGE) as usize];
    let offset = buffer.as_ptr().align_offset(PAGE as usize);
    (buffer, offset)
}

#[test]
fn pinned_memory_is_capped_and_read_late() {
    let sim = opened(Config::default().max_pinned(4096));
    let (mut refused, block) = (0u64, sim.malloc(8));
    assert_eq!(call!(sim, aclrtMallocHost(&raw mut refused, 4097)), RT_MEMORY_ALLOCATION);
    let pinned = make!(sim, aclrtMallocHost(4096));
    ok!(sim, aclrtMemcpyAsync(block, 8, pinned, 8, 1, 0));
    // SAFETY: the allocation is live host memory.
    unsafe { (pinned as *mut u8).write(9) };
    sim.sync_device();
    assert_eq!(sim.read(block, 1), [9]);
    ok!(sim, aclrtMemcpyAsync(pinned, 8, block, 8, 2, 0));
    ok!(sim, aclrtFreeHost(pinned));
    assert_eq!(call!(sim, aclrtSynchronizeStream(0)), RT_AICORE_EXCEPTION);
    assert_eq!(sim.broken_rules(), [Rule::ReleaseUnderWork, Rule::BadAccess]);
}

#[test]
fn kernels_reach_registered_host_memory_on_a_chip_that_can() {
    let sim = opened(Config::default());
    let ((mut buffer, offset), stream, mut view) = (host_pages(1), sim.stream(), 0u64);
    let start = buffer[offset..].as_mut_ptr();
    ok!(sim, aclrtHostRegister(start, 4096, 0, &raw mut view));
    assert_eq!(call!(sim, aclrtHostRegister(start, 4096, 0, &raw mut view)), HOST_MEMORY_ALREADY_REGISTERED);
    stream.fill(view + 1, 1, 7);
    stream.sync();
    ok!(sim, aclrtHostUnregister(start));
    sim.assert_clean();
    sim.configure(|config| config.profile = Profile::Ascend310P);
    assert_eq!(call!(sim, aclrtHostRegister(start, 4096, 0, &raw mut view)), RT_FEATURE_NOT_SUPPORT);
    assert_eq!(buffer[offset..][..3], [1, 7, 1]);
}

#[test]
fn eager_free_drops_whole_pages_only() {
    let (sim, (mut buffer, offset)) = (Sim::default(), host_pages(3));
    let start = buffer[offset..].as_mut_ptr() as u64;
    sim.fail_nth(1);
    assert_eq!(call!(sim, gmemFreeEager(start, 3 * PAGE, 0)), -1);
    ok!(sim, gmemFreeEager(start + 1, 3 * PAGE - 2, 0));
    assert_eq!([0, 1, 2].map(|page| buffer[offset + page * PAGE as usize + 1]), [1, 0, 1]);
    assert_eq!((sim.eagerly_freed(), sim.count("gmemFreeEager")), (PAGE, 2));
    sim.configure(|config| config.gmem = false);
    assert_eq!(call!(sim, gmemFreeEager(start, 0, 0)), -1);
}

#[test]
fn hccl_takes_thirty_two_ranges_whose_pages_must_stay() {
    let sim = opened(Config::default().profile(Profile::Ascend310P).hccl_answer(5));
    let base = reserve(&sim, 1);
    map_page(&sim, base);
    let ranges = [[base + 64, 64]; 33];
    let register = |count: u32| call!(sim, HcomRegRemoteAccessMem(ranges.as_ptr(), count));
    assert_eq!(register(1), HCCL_E_NOT_SUPPORT);
    sim.configure(|config| config.hccl_answer = 0);
    assert_eq!([33, 31, 2, 1].map(register), [HCCL_E_PARA, 0, HCCL_E_PARA, 0]);
    assert_eq!(sim.rdma_ranges(), [(base + 64, 64); 32]);
    ok!(sim, aclrtUnmapMem(base));
    assert_eq!(sim.broken_rules(), [Rule::RegisteredMemoryMoved]);
}
