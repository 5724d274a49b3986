//! Processes that share the devices' capacity.

use couloir_sim::{Config, Sim, code::*};

use crate::client::*;

#[test]
fn each_process_sees_what_the_others_hold() {
    let [first, second] = on_one_card(Config::default().capacity(4 * PAGE));
    let (block, mut refused) = (first.malloc(pages(3)), 0u64);
    assert_eq!([free_bytes(&second), second.card_physical(0), second.card_physical(1)], [PAGE, 3 * PAGE, 0]);
    assert_eq!(second.physical(0).now, 0);
    assert_eq!(call!(second, aclrtMalloc(&raw mut refused, pages(2), 0)), RT_MEMORY_ALLOCATION);
    first.free(block);
    second.malloc(pages(4));
    assert_eq!(free_bytes(&first), 0);
    drop(second);
    assert_eq!(free_bytes(&first), 4 * PAGE);
}

#[test]
fn racing_processes_never_take_more_than_there_is() {
    let all: [Sim; 3] = on_one_card(Config::default().capacity(100 * PAGE));
    let take_all = |sim: &Sim| {
        sim.set_device(0);
        let mut block = 0u64;
        (0..100).filter(|_| call!(sim, aclrtMalloc(&raw mut block, pages(1), 0)) == 0).count()
    };
    let taken = std::thread::scope(|scope| {
        all.each_ref().map(|sim| scope.spawn(move || take_all(sim))).map(|thread| thread.join().unwrap())
    });
    assert_eq!(taken.iter().sum::<usize>(), 100);
}

#[test]
fn the_card_knows_devices_by_the_drivers_numbers() {
    let [first] = on_one_card(Config::default());
    let second = opened(first.config().visible_devices(vec![1]));
    second.malloc(pages(1));
    assert_eq!([first.card_physical(0), first.card_physical(1), second.card_physical(0)], [0, PAGE, PAGE]);
}

#[test]
fn a_process_that_was_idle_through_many_changes_catches_up() {
    let [busy, idle] = on_one_card(Config::default());
    idle.malloc(pages(1));
    (0..4000).for_each(|_| busy.free(busy.malloc(pages(1))));
    busy.malloc(pages(2));
    assert_eq!([idle.card_physical(0), busy.card_physical(0)], [3 * PAGE; 2]);
}

#[test]
fn a_bare_tgid_is_not_the_process_id() {
    let [first, second] = on_one_card(Config::default());
    let tgids = [&first, &second, &Sim::default()].map(bare_tgid);
    assert!(tgids[0] != tgids[1] && !tgids.contains(&std::process::id()), "{tgids:?}");
}

#[test]
fn sharing_needs_a_card_that_can_be_used() {
    let alone = opened(Config::default());
    assert_eq!(export(&alone, map_page(&alone, reserve(&alone, 1)), 1), Err(RT_FEATURE_NOT_SUPPORT));
    assert_eq!((alone.card_physical(0), alone.card_exports()), (PAGE, 0));

    let file = tempfile::NamedTempFile::new().unwrap();
    let broken = Sim::new(Config::default().card(file.path().into()));
    assert_eq!(call!(broken, aclrtSetDevice(0)), RT_DRV_INTERNAL_ERROR);
}
