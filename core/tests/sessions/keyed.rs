use std::collections::HashMap;

use couloir_core::{After, Error, Keyed, Refusal, Request};

use crate::pool;

#[test]
fn random_use_agrees_with_a_hash_map() {
    let (pool, tables) = pool(1 << 30);
    let keyed = Keyed::new(&pool, tables);
    let (mut random, mut model) = (fastrand::Rng::with_seed(7), HashMap::<String, (u64, u64)>::new());
    for _ in 0..50_000 {
        let number = random.usize(..120);
        let key = number.to_string().repeat(number % 5);
        if random.u32(..5) < 2 {
            let got = keyed.acquire(&key, 1000).unwrap();
            let (addr, count) = model.entry(key.clone()).or_insert((got.addr(), 0));
            *count += 1;
            assert_eq!((got.addr(), got.count), (*addr, *count));
        } else {
            let expected = model.get_mut(&key).ok_or(Refusal::UnknownKey).map(|(_, count)| {
                *count -= 1;
                *count
            });
            assert_eq!(keyed.release_after(&key, After::Nothing), expected);
            model.retain(|_, (_, count)| *count > 0);
        }
        assert_eq!(keyed.get(&key).map(|known| (known.addr(), known.count)), model.get(&key).copied());
        assert_eq!((keyed.len(), pool.stats().live_blocks), (model.len(), model.len() as u64));
    }
    drop(keyed);
    assert_eq!(pool.stats().live_blocks, 0);
}

#[test]
fn a_known_key_refuses_what_its_block_cannot_give() {
    let (pool, tables) = pool(1 << 20);
    let keyed = Keyed::new(&pool, tables);
    keyed.acquire("first", 1).unwrap();
    let addr = keyed.acquire("w", 100).unwrap().addr();
    assert_eq!(keyed.acquire("w", 101), Err(Refusal::KeyTooSmall { size: 100, requested: 101 }.into()));
    let misaligned = Refusal::KeyMisaligned { addr, align: 4096 };
    assert_eq!(keyed.acquire("w", Request::new(100).align(4096)), Err(misaligned.into()));
    assert_eq!(keyed.acquire("w", 0).unwrap().count, 2);
}

#[test]
fn a_failed_load_or_allocation_leaves_no_key() {
    let (pool, tables) = pool(1 << 20);
    let keyed = Keyed::new(&pool, tables);
    assert!(matches!(keyed.acquire("w", 2 << 20), Err(Error::OutOfMemory(_))));
    let failure = Error::Refused(Refusal::Unsupported("no such file"));
    assert_eq!(keyed.acquire_with("w", 100, |_| Err(failure.clone())), Err(failure));
    assert_eq!((keyed.len(), pool.stats().live_blocks), (0, 0));
}

#[test]
fn a_refused_free_keeps_the_key() {
    let (pool, tables) = pool(1 << 20);
    let keyed = Keyed::new(&pool, tables);
    let known = keyed.acquire("w", 100).unwrap();
    pool.pin(known.block).unwrap();
    assert_eq!(keyed.release_after("w", After::Nothing), Err(Refusal::Pinned));
    assert_eq!(keyed.get("w"), Some(known));
}

#[test]
fn full_bookkeeping_is_an_error_that_loses_nothing() {
    let (pool, tables) = pool(1 << 30);
    let keyed = Keyed::new(&pool, tables);
    let stored = (0_u32..).take_while(|key| keyed.acquire(key.to_le_bytes(), 64).is_ok()).count();
    assert!(stored >= 100, "{stored}");
    assert_eq!(keyed.acquire([0; 70_000], 64), Err(Refusal::TablesFull.into()));
    (0..stored as u32).for_each(|key| assert_eq!(keyed.release(key.to_le_bytes()), Ok(0)));
    assert_eq!(pool.stats().live_blocks, 0);
}

#[test]
fn a_known_key_is_refused_at_another_address() {
    let (pool, tables) = pool(1 << 20);
    let keyed = Keyed::new(&pool, tables);
    let (addr, requested) = (keyed.acquire("w", 100).unwrap().addr(), (1 << 40) + 4096);
    let at = |addr| keyed.acquire("w", couloir_core::Request::new(100).at(addr)).map(|known| known.count);
    assert_eq!([at(requested), at(addr)], [Err(Refusal::KeyElsewhere { addr, requested }.into()), Ok(2)]);
}

#[test]
fn a_key_that_another_thread_is_filling_is_waited_for() {
    let (pool, tables) = pool(1 << 20);
    let (keyed, filling) = (Keyed::new(&pool, tables), std::sync::Barrier::new(2));
    let fill = |_| {
        filling.wait();
        std::thread::sleep(std::time::Duration::from_millis(50));
        Ok::<_, Error<_>>(())
    };
    std::thread::scope(|scope| {
        scope.spawn(|| keyed.acquire_with("w", 100, fill).unwrap());
        filling.wait();
        assert_eq!(keyed.acquire("w", 100).map(|known| known.count), Ok(2));
    });
}
