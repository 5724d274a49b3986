//! What a pool that stitches spends and keeps while the device has room: calls for views, pages under survivors, addresses.

use couloir_core::Request;

use super::rig::{GIB, MIB, PAGE, Rig};

#[test]
fn sizes_that_never_recur_soon_cost_few_calls() {
    let (rig, mut rng) = (Rig::stitching(None), fastrand::Rng::with_seed(1));
    let mut blocks: Vec<_> = (0..60).map(|_| rig.allocate(256 * MIB)).collect();
    let mut churn = |count| {
        let before = rig.pool.stats().driver_calls;
        for _ in 0..count {
            rig.free(blocks.swap_remove(rng.usize(..60)));
            blocks.push(rig.allocate(rng.u64(32 * MIB..512 * MIB)));
        }
        rig.pool.stats().driver_calls - before
    };
    let (first, later) = (churn(5000), churn(5000));
    assert!(first < 6000 && later < 250, "{first} calls, and then {later}");
    rig.finish();
}

#[test]
fn medium_survivors_pin_little_whether_the_pool_grows_or_reuses() {
    for earlier in [0, 16 * GIB] {
        let rig = Rig::stitching(None);
        let _base = rig.allocate(8 * GIB);
        (earlier > 0).then(|| rig.free(rig.allocate(earlier)));
        let pairs: Vec<_> = (0..100).map(|_| [150 * MIB, 7 * MIB].map(|size| rig.allocate(size))).collect();
        assert!(rig.held() < 24 * GIB + GIB / 4);
        pairs.iter().for_each(|pair| rig.free(pair[0]));
        rig.pool.trim(0).unwrap();
        assert!(rig.held() < 8 * GIB + 900 * MIB, "{} MiB", rig.held() / MIB);
        rig.finish();
    }
}

#[test]
fn many_medium_blocks_share_long_pages_and_give_them_back_to_a_large_one() {
    let rig = Rig::stitching(None);
    let cache = rig.allocate(8 * GIB);
    rig.free(cache);
    let calls = rig.pool.stats().driver_calls;
    let blocks: Vec<_> = (0..2600).map(|_| rig.allocate(3 * MIB)).collect();
    assert!(rig.held() <= 8 * GIB + 128 * MIB);
    blocks.into_iter().for_each(|block| rig.free(block));
    assert_eq!(rig.allocate(8 * GIB).addr(), cache.addr());
    assert!(rig.pool.stats().driver_calls < calls + 10);
    rig.finish();
}

#[test]
fn a_trim_gives_back_the_addresses_of_an_empty_pool_only() {
    let rig = Rig::stitching(None);
    let [large, small] = [GIB, PAGE / 8].map(|size| rig.allocate(size));
    rig.free(large);
    rig.pool.trim(0).unwrap();
    assert_eq!(rig.pool.stats().regions, 2);
    rig.free(small);
    rig.pool.trim(0).unwrap();
    assert_eq!(rig.device.machine().reserved_bytes(), 0);
    rig.finish();
}

#[test]
fn a_block_grows_in_place_into_pages_that_were_lent() {
    let rig = Rig::stitching(None);
    rig.free(rig.allocate(8 * GIB));
    let large = rig.pool.allocate(Request::new(GIB)).unwrap();
    let medium: Vec<_> = (0..100).map(|_| rig.allocate(3 * MIB)).collect();
    medium.into_iter().for_each(|block| rig.free(block));
    rig.pool.resize(large, 2 * GIB).unwrap();
}
