//! Plain allocations in more than one process.

use couloir_sim::{Config, Rule, Sim, code::*};

use crate::client::*;

type Key = [u8; 65];

fn export_key(sim: &Sim, address: u64, len: u64, flags: u64) -> Result<Key, i32> {
    let mut key = [0xFF; 65];
    match call!(sim, aclrtIpcMemGetExportKey(address, len, key.as_mut_ptr(), 65, flags)) {
        0 => Ok(key),
        code => Err(code),
    }
}

fn import_key(sim: &Sim, key: &Key, flags: u64) -> Result<u64, i32> {
    let mut address = 0u64;
    match call!(sim, aclrtIpcMemImportByKey(&raw mut address, key.as_ptr(), flags)) {
        0 => Ok(address),
        code => Err(code),
    }
}

fn close(sim: &Sim, key: &Key) -> i32 {
    call!(sim, aclrtIpcMemClose(key.as_ptr()))
}

#[test]
fn a_key_shares_part_of_an_allocation() {
    let [owner, importer] = on_one_card(Config::default());
    let block = owner.malloc(2 * PAGE);
    owner.write(block + PAGE, b"ping");
    let key = export_key(&owner, block + PAGE, PAGE, 1).unwrap();
    let view = import_key(&importer, &key, 0).unwrap();
    assert_eq!(importer.read(view, 4), b"ping");
    importer.write(view + 1, b"o");
    assert_eq!(owner.read(block + PAGE, 4), b"pong");
    assert_eq!([owner.leaks().len(), importer.leaks().len()], [1, 1], "each side must close");

    assert_eq!([close(&importer, &key), close(&owner, &key)], [0, 0]);
    assert!(!importer.is_mapped(view));
    assert_eq!(import_key(&importer, &key, 0), Err(RT_DRV_INTERNAL_ERROR));
    owner.free(block);
    assert_eq!([owner.card_physical(0), owner.card_exports()], [0, 0]);
    [owner, importer].iter().for_each(Sim::assert_clean);
}

#[test]
fn only_pages_of_ones_own_memory_have_keys_and_none_of_an_exported_handle() {
    let [owner, importer] = on_one_card(Config::default());
    let (block, mapped) = (owner.malloc(PAGE), reserve(&owner, 1));
    let mut name = 0u64;
    ok!(owner, aclrtMemExportToShareableHandle(map_page(&owner, mapped), 0, 1, &raw mut name));
    for (address, len) in [(block + 512, 512), (block, 2 * PAGE + 1), (mapped, PAGE)] {
        assert_eq!(export_key(&owner, address, len, 1), Err(RT_DRV_INTERNAL_ERROR));
    }
    let mut short = [0u8; 64];
    assert_eq!(
        call!(owner, aclrtIpcMemGetExportKey(block, PAGE, short.as_mut_ptr(), 64, 1)),
        RT_PARAM_INVALID
    );
    let view = import_key(&importer, &export_key(&owner, block, PAGE, 1).unwrap(), 0).unwrap();
    assert_eq!(export_key(&importer, view, PAGE, 1), Err(RT_DRV_INTERNAL_ERROR));
}

#[test]
fn a_whole_key_is_imported_once_by_an_allowed_process() {
    let [owner, importer] = on_one_card(Config::default());
    let (key, tgid) = (export_key(&owner, owner.malloc(PAGE), PAGE, 0).unwrap(), bare_tgid(&importer));
    assert_eq!(import_key(&importer, &key, 0), Err(RT_DRV_INTERNAL_ERROR));
    ok!(owner, aclrtIpcMemSetImportPid(key.as_ptr(), [tgid, bare_tgid(&owner)].as_ptr(), 2));
    let mut cut = key;
    cut[63] = 0;
    assert_eq!(
        [import_key(&importer, &cut, 0), import_key(&owner, &key, 0)],
        [Err(RT_DRV_INTERNAL_ERROR); 2]
    );
    assert!(import_key(&importer, &key, 0).is_ok());
    assert_eq!(import_key(&importer, &key, 0), Err(RT_DRV_INTERNAL_ERROR));
}

#[test]
fn importers_close_first_and_the_owner_frees_last() {
    let [owner, importer] = on_one_card(Config::default());
    let block = owner.malloc(PAGE);
    let key = export_key(&owner, block, PAGE, 1).unwrap();
    let view = import_key(&importer, &key, 0).unwrap();
    assert_eq!(
        [call!(owner, aclrtFree(block)), call!(importer, aclrtFree(view))],
        [RT_DRV_INTERNAL_ERROR; 2]
    );
    assert_eq!([close(&owner, &key), close(&owner, &key)], [0, RT_DRV_INTERNAL_ERROR]);
    assert_eq!(owner.broken_rules(), [Rule::WrongRelease; 3]);

    importer.stream().fill(view, 8, 1);
    assert_eq!(close(&importer, &key), 0);
    assert_eq!(importer.broken_rules(), [Rule::WrongRelease, Rule::ReleaseUnderWork]);
}

#[test]
fn an_import_outlives_its_owner() {
    let [owner, importer] = on_one_card(Config::default());
    let block = owner.malloc(pages(1));
    owner.write(block, b"left");
    let key = export_key(&owner, block, pages(1), 1).unwrap();
    let view = import_key(&importer, &key, 0).unwrap();
    drop(owner);
    assert_eq!((importer.read(view, 4), importer.card_physical(0)), (b"left".into(), PAGE));
    assert_eq!((close(&importer, &key), importer.card_physical(0)), (0, 0));
}

#[test]
fn a_key_from_another_device_needs_peer_access_and_queued_device_copies() {
    let [owner, importer] = on_one_card(Config::default());
    let block = owner.malloc(PAGE);
    owner.write(block, b"peer");
    let key = export_key(&owner, block, PAGE, 1).unwrap();
    importer.set_device(1);
    assert_eq!(import_key(&importer, &key, 0), Err(RT_DRV_INTERNAL_ERROR));
    let (view, local, mut host) = (import_key(&importer, &key, 1).unwrap(), importer.malloc(4), [0u8; 4]);
    assert_eq!(call!(importer, aclrtMemcpy(local, 4, view, 4, 3)), RT_FEATURE_NOT_SUPPORT);
    assert_eq!(
        call!(importer, aclrtMemcpyAsync(host.as_mut_ptr(), 4, view, 4, 2, 0)),
        RT_FEATURE_NOT_SUPPORT
    );
    ok!(importer, aclrtMemcpyAsync(local, 4, view, 4, 3, 0));
    importer.sync_device();
    assert_eq!(importer.read(local, 4), b"peer");
}
