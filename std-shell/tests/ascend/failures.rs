//! Every driver call fails in turn, and every combination of options runs out of memory.

use couloir::acl::{Ascend, DeviceAllocator, GraphMemory, Lender, MemoryType};
use couloir::{Config, Contents, Error, Mode, Range, Result};

use crate::support::*;

/// Repeats a step that the one injected failure hit.
fn again<T>(mut step: impl FnMut() -> Result<T>) -> T {
    step().or_else(|_| step()).unwrap()
}

/// Grows, stitches or moves pages, crosses streams and devices, lends, captures, sleeps and tears down.
/// Says whether it stitched.
fn exercise(config: &Config) -> bool {
    let ascend = again(|| Ascend::new(config));
    let [main, side] = [(); 2].map(|()| again(|| ascend.runtime().create_stream(0)));
    let pool = again(|| ascend.pool(0, MemoryType::Hbm));
    let sent = pattern(256, 1);
    let mut kept = again(|| ascend.device_buffer::<u8>(256, &main));
    again(|| kept.upload(ascend.pinned_copy(&sent)?, &side));

    let [early, late] = [(); 2].map(|()| again(|| ascend.malloc_on(4 * MIB, &side)));
    ascend.free(early).unwrap();
    let larger = again(|| ascend.malloc_on(6 * MIB, &side));
    again(|| ascend.use_on(larger, &main));
    let far = again(|| ascend.malloc(256, Some(1)));
    let source = Range::new(again(|| kept.addr_on(&main)), 256);
    // SAFETY: both blocks are the allocator's.
    again(|| unsafe { ascend.copy_between(source, Range::new(far, 256), None, None) });
    ascend.free(late).unwrap();
    again(|| ascend.clear());

    if ascend.runtime().missing_calls().is_empty() {
        let lender = Lender::new(&ascend);
        again(|| lender.register(&main));
        again(|| GraphMemory::new(pool)?.capture(&main)?.finish());
        if pool.suspend(Contents::Save).is_ok() || pool.is_suspended() {
            again(|| pool.resume());
        }
    }
    ascend.free(larger).unwrap();
    again(|| ascend.clear());
    let mut found = vec![0; 256];
    // SAFETY: the vector is as long as the block.
    again(|| unsafe { ascend.copy_to_host(far, found.as_mut_ptr(), 256, None) });
    assert_eq!((&found, &again(|| kept.to_vec())), (&sent, &sent));
    pool.check().unwrap();
    pool.stats().stitched_bytes > 0
}

/// Says whether there was a `k`th call to fail.
fn survives_failure(sim: &Sim, k: u64) -> bool {
    let (context, injected) = (sim.create_context(1), sim.injected_failures());
    let mut config = config_for(sim);
    config.mode = Some(Mode::Tight);
    sim.reset_counts();
    sim.fail_nth(k);
    let has_stitched = exercise(&config);
    assert!(
        sim.injected_failures() > injected || has_stitched == (sim.config().profile == Profile::Ascend910B)
    );
    let failed = sim.log().into_iter().nth(k as usize - 1);
    assert_eq!((sim.violations(), sim.leaks()), (vec![], vec![]), "call {k}: {failed:?}");
    assert_eq!((sim.current_context(), sim.device_references(0)), (Some(context), 1), "call {k}: {failed:?}");
    sim.destroy_context(context);
    sim.injected_failures() > injected
}

#[test]
fn whichever_call_fails_the_data_and_the_context_survive_and_nothing_leaks() {
    // Starting ACL, opening a device and trying a second mapping happen once, so their failures need a new machine each.
    assert!((1..=64).all(|k| survives_failure(&Sim::new(Machine::default()), k)));
    for profile in [Profile::Ascend910B, Profile::NoAlias, Profile::Old] {
        let sim = Sim::new(Machine::default().profile(profile));
        assert!((1..).take_while(|&k| survives_failure(&sim, k)).count() > 100);
    }
}

#[test]
fn exhaustion_under_any_options_releases_each_thing_by_its_own_call() {
    let sims =
        [false, true].map(|paged| Sim::new(Machine::default().capacity(96 * MIB).virtual_memory(paged)));
    for options in 0..128_u32 {
        let is_set = |bit: u32| options >> bit & 1 == 1;
        let rig = Rig::with(sims[usize::from(is_set(0))].clone(), |config| {
            config.mode = Some(if is_set(1) { Mode::Tight } else { Mode::Steady });
            config.limit = is_set(2).then_some(64 * MIB);
            config.headroom = Some(if is_set(3) { 16 * MIB } else { 0 });
            config.page_size = is_set(4).then_some(8 * MIB);
            config.idle_budget = is_set(5).then_some(0);
            config.undeclared_uses = is_set(6);
        });
        let streams = [rig.stream(0), rig.stream(0)];
        let pools = [rig.pool(0), rig.ascend.pool(0, MemoryType::P2p).unwrap()];
        for size in [3 * MIB, 700_000, 11 * MIB] {
            let mut blocks = Vec::new();
            let error = loop {
                let (pool, (stream, kernels)) = (pools[blocks.len() / 2 % 2], &streams[blocks.len() % 2]);
                match pool.buffer(couloir::Request::new(size).on(stream.id())) {
                    Ok(block) => {
                        kernels.fill(block.addr(), size, size);
                        blocks.push(block);
                    }
                    Err(error) => break error,
                }
            };
            assert!(matches!(error, Error::OutOfMemory(_)) && blocks.len() > 1, "{options:#b}: {error}");
        }
        drop(streams);
        rig.finish();
    }
}
