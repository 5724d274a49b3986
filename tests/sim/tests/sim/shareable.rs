//! Physical handles in more than one process.

use couloir_sim::{Config, Sim, code::*};

use crate::client::*;

const REFUSED: Result<u64, i32> = Err(RT_DRV_INTERNAL_ERROR);

/// Maps and exports a page. Gives the handle, the address and the shareable handle.
fn exported_page(sim: &Sim, flags: u64) -> (u64, u64, u64) {
    let address = reserve(sim, 1);
    let handle = map_page(sim, address);
    (handle, address, export(sim, handle, flags).unwrap())
}

#[test]
fn bytes_are_shared_both_ways_and_counted_once() {
    let [owner, importer] = on_one_card(Config::default());
    let home = reserve(&owner, 1);
    let handle = map_page(&owner, home);
    owner.write(home, b"before");
    let (imported, view) = map_import(&importer, export(&owner, handle, 1).unwrap());
    assert_eq!(importer.read(view, 6), b"before");

    let stream = importer.stream();
    stream.fill(view + 3, PAGE - 3, u64::from_le_bytes(*b"01234567"));
    assert_eq!(owner.read(home, 6), b"before", "the fill has not run");
    stream.sync();
    assert_eq!(owner.read(home, 6), b"bef012");
    assert_eq!([owner.card_physical(0), owner.card_exports(), importer.physical(0).now], [PAGE, 1, 0]);

    drop_page(&importer, imported, view);
    drop_page(&owner, handle, home);
    assert_eq!([owner.card_physical(0), owner.card_exports()], [0, 0]);
    [owner, importer].iter().for_each(Sim::assert_clean);
}

#[test]
fn rewritten_bytes_do_not_pile_up_in_the_card() {
    let [owner, importer] = on_one_card(Config::default());
    let (_, home, shared) = exported_page(&owner, 1);
    let (_, view) = map_import(&importer, shared);
    importer.write(view + PAGE - 4, b"kept");
    (1..=200).for_each(|round| owner.write(home, &vec![round; 64 << 10]));
    assert_eq!(importer.read(view, 64 << 10), vec![200; 64 << 10]);
    assert_eq!(importer.read(view + PAGE - 4, 4), b"kept");
    let files = std::fs::read_dir(owner.config().card).unwrap();
    assert!(files.map(|file| file.unwrap().metadata().unwrap().len()).sum::<u64>() < 1 << 20);
}

#[test]
fn a_handle_is_exported_once_and_imported_once_in_each_other_process() {
    let [owner, first, second] = on_one_card(Config::default());
    let (handle, _, shared) = exported_page(&owner, 1);
    assert_eq!([export(&owner, handle, 1), import(&owner, shared, 0)], [REFUSED; 2]);
    let imported = import(&first, shared, 0).unwrap();
    assert_eq!([import(&first, shared, 0), export(&first, imported, 1)], [REFUSED; 2]);
    assert_eq!(import(&second, shared + 1, 0), Err(RT_INVALID_HANDLE));
    assert!(import(&second, shared, 0).is_ok());
    assert_eq!(first.leaks().len(), 1, "an import must be freed");
    ok!(first, aclrtFreePhysical(imported));
    assert!(import(&first, shared, 0).is_ok());
}

#[test]
fn the_allow_list_takes_bare_tgids() {
    let [owner, friend, stranger] = on_one_card(Config::default());
    let (handle, _, shared) = exported_page(&owner, 0);
    let allow =
        |sim: &Sim, shared, id: u32| call!(sim, aclrtMemSetPidToShareableHandle(shared, &raw const id, 1));
    assert_eq!(allow(&owner, shared, std::process::id()), 0);
    assert_eq!(import(&friend, shared, 0), REFUSED);
    assert_eq!(allow(&friend, shared, bare_tgid(&friend)), RT_DRV_INTERNAL_ERROR);
    assert_eq!(allow(&owner, shared, bare_tgid(&friend)), 0);
    assert!(import(&friend, shared, 0).is_ok());
    assert_eq!(import(&stranger, shared, 0), REFUSED);

    assert_eq!(allow(&owner, exported_page(&owner, 1).2, bare_tgid(&friend)), RT_DRV_INTERNAL_ERROR);
    assert_eq!(export(&owner, handle, 2), Err(RT_PARAM_INVALID));
}

#[test]
fn an_export_ends_with_the_owners_handle_and_the_memory_with_its_last_holder() {
    let [owner, early, late] = on_one_card(Config::default());
    let (handle, home, shared) = exported_page(&owner, 1);
    let (imported, view) = map_import(&early, shared);
    ok!(owner, aclrtFreePhysical(handle));
    assert_eq!(import(&late, shared, 0), Err(RT_INVALID_HANDLE));
    owner.write(home, b"last");
    ok!(owner, aclrtUnmapMem(home));
    ok!(early, aclrtFreePhysical(imported));
    assert_eq!((early.read(view, 4), late.card_physical(0)), (b"last".into(), PAGE));
    ok!(early, aclrtUnmapMem(view));
    assert_eq!(late.card_physical(0), 0);
}

#[test]
fn resetting_a_device_gives_back_exports_and_imports() {
    let [owner, importer] = on_one_card(Config::default());
    map_import(&importer, exported_page(&owner, 1).2);
    owner.reset_device(0);
    assert_eq!([owner.card_physical(0), owner.card_exports()], [PAGE, 0]);
    importer.reset_device(0);
    assert_eq!(owner.card_physical(0), 0);
}

#[test]
fn another_device_needs_peer_access_which_the_import_enables() {
    let [owner, importer] = on_one_card(Config::default());
    let (_, home, shared) = exported_page(&owner, 1);
    assert_eq!(import(&importer, shared, 1), Err(RT_CONTEXT_NULL));
    importer.set_device(1);
    importer.configure(|machine| machine.peer_enabling = false);
    assert_eq!(import(&importer, shared, 1), REFUSED);
    importer.configure(|machine| machine.peer_enabling = true);
    let (view, stream) = (reserve(&importer, 1), importer.stream());
    ok!(importer, aclrtMapMem(view, PAGE, 0, import(&importer, shared, 1).unwrap(), 0));
    stream.fill(view, 8, 7);
    stream.sync();
    assert_eq!((owner.read(home, 1), owner.card_physical(1)), (vec![7], 0));
}

#[test]
fn a_reservation_does_not_mix_own_and_imported_handles() {
    let [owner, importer] = on_one_card(Config::default());
    let (imported, base) = (import(&importer, exported_page(&owner, 1).2, 0).unwrap(), reserve(&importer, 2));
    map_page(&importer, base);
    assert_eq!(call!(importer, aclrtMapMem(base + PAGE, PAGE, 0, imported, 0)), RT_DRV_INTERNAL_ERROR);
}

#[test]
fn a_failed_import_is_logged_and_has_no_effect() {
    let [owner, importer] = on_one_card(Config::default());
    let (.., shared) = exported_page(&owner, 1);
    importer.fail_next("aclrtMemImportFromShareableHandle", RT_MEMORY_ALLOCATION);
    assert_eq!(import(&importer, shared, 0), Err(RT_MEMORY_ALLOCATION));
    assert!(import(&importer, shared, 0).is_ok());
    assert_eq!(Vec::from_iter(importer.log().iter().map(|call| call.code)), [RT_MEMORY_ALLOCATION, 0]);
    assert_eq!([&owner, &importer].map(|sim| sim.count("aclrtMemImportFromShareableHandle")), [0, 2]);
}
