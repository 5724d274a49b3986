//! One page at two addresses.

use couloir_sim::{Config, Profile, Rule, Sim, Stream, code::*};

use crate::client::*;

/// Two streams, and a page that is mapped at `home` and at `view`.
struct Rig {
    sim: Sim,
    first: Stream,
    second: Stream,
    handle: u64,
    home: u64,
    view: u64,
}

fn rig(config: Config) -> Rig {
    let sim = opened(config);
    let (home, view) = (reserve(&sim, 2), reserve(&sim, 2) + PAGE);
    let handle = map_page(&sim, home);
    ok!(sim, aclrtMapMem(view, PAGE, 0, handle, 0));
    Rig { first: sim.stream(), second: sim.stream(), sim, handle, home, view }
}

/// `access` uses 64 bytes at an address, and `writes` says whether it writes them. It must race with work at
/// the page's home just when they share a byte, one of them writes, and nothing orders them.
fn assert_finds_races(config: &Config, access: fn(&Rig, u64), writes: bool) {
    for (offset, overlaps) in [(64, false), (65, true), (191, true), (192, false)] {
        for (home_writes, ordered) in [(true, false), (false, false), (true, true)] {
            let rig = rig(config.clone());
            let word = 0xA5A5_A5A5_A5A5_A5A5;
            (if home_writes { Stream::fill } else { Stream::check })(&rig.first, rig.home + 128, 64, word);
            if ordered {
                rig.first.sync();
            }
            access(&rig, rig.view + offset);
            rig.sim.drain_launch_queue();
            let races = overlaps && (writes || home_writes) && !ordered;
            let expected = Vec::from_iter(races.then_some(Rule::Race));
            // A kernel that raced in the launch queue races again on its stream.
            let mut broken = rig.sim.broken_rules();
            broken.dedup();
            assert_eq!(broken, expected, "{offset} {home_writes} {ordered}");
        }
    }
}

/// Both with the first stream's kernel on its stream, and with it still in the launch queue.
fn assert_always_finds_races(access: fn(&Rig, u64), writes: bool) {
    for launch_queue in [false, true] {
        assert_finds_races(&Config::default().launch_queue(launch_queue), access, writes);
    }
}

#[test]
fn kernels_race_through_an_alias() {
    assert_always_finds_races(|rig, at| rig.second.fill(at, 64, 2), true);
    assert_always_finds_races(|rig, at| rig.second.copy(rig.sim.malloc(64), at, 64), false);
}

#[test]
fn blocking_calls_race_through_an_alias() {
    assert_always_finds_races(|rig, at| ok!(rig.sim, aclrtMemset(at, 64, 0, 64)), true);
    assert_always_finds_races(|rig, at| ok!(rig.sim, aclrtMemcpy(at, 64, [0u8; 64].as_ptr(), 64, 1)), true);
    assert_always_finds_races(
        |rig, at| ok!(rig.sim, aclrtMemcpy([0u8; 64].as_mut_ptr(), 64, at, 64, 2)),
        false,
    );
}

#[test]
fn queued_copies_race_through_an_alias() {
    fn copy(rig: &Rig, to: u64, from: u64) {
        ok!(rig.sim, aclrtMemcpyAsync(to, 64, from, 64, 4, rig.second.address()));
    }
    assert_always_finds_races(|rig, at| copy(rig, at, make!(rig.sim, aclrtMallocHost(64))), true);
    assert_always_finds_races(|rig, at| copy(rig, make!(rig.sim, aclrtMallocHost(64)), at), false);
    assert_always_finds_races(|rig, at| copy(rig, at, [0u8; 64].as_ptr() as u64), true);
    assert_always_finds_races(
        |rig, at| ok!(rig.sim, aclrtMemsetAsync(at, 64, 0, 64, rig.second.address())),
        true,
    );
}

#[test]
fn a_graph_races_through_an_alias_when_it_is_executed() {
    let execute = |rig: &Rig, at| {
        rig.second.begin_capture();
        rig.second.fill(at, 64, 2);
        let graph = rig.second.end_capture().unwrap();
        rig.sim.assert_no_violations();
        rig.second.execute(&graph).unwrap();
    };
    assert_always_finds_races(execute, true);
}

#[test]
fn stream_order_and_device_waits_hold_across_addresses() {
    let Rig { sim, first, second, home, view, .. } = rig(Config::default());
    first.fill(home, 64, 1);
    first.fill(view, 64, 2);
    second.wait_for(&first);
    second.fill(home, 64, 3);
    sim.assert_no_violations();
    first.fill(view + 63, 1, 4);
    assert_eq!(sim.broken_rules(), [Rule::Race]);
}

#[test]
fn a_wait_after_the_launch_is_too_late() {
    let Rig { sim, first, second, home, view, .. } = rig(Config::default().launch_queue(true));
    first.fill(home, 64, 1);
    sim.drain_launch_queue();
    second.fill(view, 64, 2);
    ok!(sim, aclrtStreamWaitEvent(second.address(), record(&sim, first.address())));
    sim.sync_device();
    assert_eq!(sim.broken_rules(), [Rule::Race]);
}

#[test]
fn the_branches_of_a_graph_race_unless_one_waits() {
    for (through_view, offset, waits, races) in
        [(true, 63, false, true), (false, 63, false, true), (true, 64, false, false), (true, 0, true, false)]
    {
        let Rig { sim, first, second, home, view, .. } = rig(Config::default());
        let relay = sim.stream();
        first.begin_capture();
        first.fill(home, PAGE, 0);
        second.wait_for(&first);
        first.fill(home, 64, 1);
        if waits {
            relay.wait_for(&first);
            second.wait_for(&relay);
        }
        second.fill(if through_view { view } else { home } + offset, 64, 2);
        first.wait_for(&second);
        first.fill(view, PAGE, 3);
        first.execute(&first.end_capture().unwrap()).unwrap();
        let expected = Vec::from_iter(races.then_some(Rule::Race));
        assert_eq!(sim.broken_rules(), expected, "{through_view} {offset} {waits}");
    }
}

#[test]
fn a_graph_is_judged_by_the_mappings_that_it_runs_with() {
    let Rig { sim, first, second, handle, home, .. } = rig(Config::default());
    map_page(&sim, home + PAGE);
    first.begin_capture();
    second.wait_for(&first);
    first.fill(home, 64, 1);
    second.fill(home + PAGE, 64, 2);
    first.wait_for(&second);
    let graph = first.end_capture().unwrap();
    first.execute(&graph).unwrap();
    first.sync();
    ok!(sim, aclrtUnmapMem(home + PAGE));
    ok!(sim, aclrtMapMem(home + PAGE, PAGE, 0, handle, 0));
    sim.assert_no_violations();
    first.execute(&graph).unwrap();
    assert_eq!(sim.broken_rules(), [Rule::Race]);
}

#[test]
fn work_from_before_a_mapping_races_with_work_through_it() {
    let Rig { sim, first, second, handle, home, view } = rig(Config::default());
    let (late, other) = (reserve(&sim, 2), map_page(&sim, home + PAGE));
    first.fill(view, 64, 1);
    ok!(sim, aclrtMapMem(late, PAGE, 0, other, 0));
    ok!(sim, aclrtMapMem(late + PAGE, PAGE, 0, handle, 0));
    second.fill(late, PAGE, 2);
    sim.assert_no_violations();
    second.fill(late + 8, PAGE, 2);
    assert_eq!(sim.broken_rules(), [Rule::Race]);
}

#[test]
fn one_kernel_cannot_write_what_it_also_uses_at_another_address() {
    let Rig { sim, first, handle, home, view, .. } = rig(Config::default());
    first.copy(view + 64, home, 64);
    sim.assert_no_violations();
    first.copy(view + 63, home, 64);
    ok!(sim, aclrtMapMem(home + PAGE, PAGE, 0, handle, 0));
    first.fill(home + 8, PAGE, 1);
    assert_eq!(sim.broken_rules(), [Rule::Race]);
    first.fill(home + 8, PAGE + 1, 1);
    assert_eq!(sim.broken_rules(), [Rule::Race; 2]);
}

#[test]
fn registered_host_memory_races_through_its_two_addresses() {
    for host_first in [false, true] {
        let sim = opened(Config::default().minimal_alignment(false));
        let (host, mut view) = (make!(sim, aclrtMallocHost(8192)), 0u64);
        ok!(sim, aclrtHostRegister(host, 4096, 0, &raw mut view));
        let (earlier, later) = if host_first { (host, view) } else { (view, host) };
        let (first, second) = (sim.stream(), sim.stream());
        first.fill(earlier + 64, 64, 1);
        second.fill(later, 64, 2);
        second.fill(host + 4096, 4096, 2);
        sim.assert_no_violations();
        second.fill(later, 65, 2);
        assert_eq!(sim.broken_rules(), [Rule::Race]);
    }
}

#[test]
fn work_needs_only_the_address_that_it_uses() {
    for (finishes, broken) in [(true, vec![]), (false, vec![Rule::ReleaseUnderWork])] {
        let Rig { sim, first, handle, home, view, .. } = rig(Config::default());
        first.fill(home, 64, 1);
        first.sync();
        first.check(view, 64, 1);
        ok!(sim, aclrtUnmapMem(home));
        ok!(sim, aclrtFreePhysical(handle));
        sim.assert_no_violations();
        if finishes {
            first.sync();
        }
        assert_eq!(sim.physical(0).now, PAGE);
        ok!(sim, aclrtUnmapMem(view));
        assert_eq!((sim.broken_rules(), sim.physical(0).now), (broken, 0));
    }
}

#[test]
fn a_driver_without_aliases_refuses_a_second_mapping_and_still_moves_pages() {
    let named = |name: &std::ffi::CStr, value: &std::ffi::CStr| {
        let sim = opened(Config::default());
        ok!(sim, couloirSimSet(name.as_ptr(), value.as_ptr()));
        sim
    };
    for sim in [
        opened(Config::default().aliasing(false)),
        opened(Config::default().profile(Profile::NoAlias)),
        named(c"aliasing", c"0"),
        named(c"profile", c"no_alias"),
    ] {
        let base = reserve(&sim, 2);
        let handle = map_page(&sim, base);
        assert_eq!(call!(sim, aclrtMapMem(base + PAGE, PAGE, 0, handle, 0)), RT_DRV_INTERNAL_ERROR);
        assert_eq!((sim.is_mapped(base + PAGE), sim.mappings().peak), (false, 1));
        ok!(sim, aclrtUnmapMem(base));
        ok!(sim, aclrtMapMem(base + PAGE, PAGE, 0, handle, 0));
        // Only the 910B has pages of 1 GiB.
        make!(sim, aclrtMalloc(64, 6));
        sim.assert_no_violations();
    }
}

#[test]
fn a_probe_sees_aliases_that_are_not_coherent() {
    for (coherent, expected) in [(true, 2), (false, 1)] {
        let Rig { sim, first, home, view, .. } = rig(Config::default().coherent_aliases(coherent));
        let mut byte = 0u8;
        ok!(sim, aclrtMemcpy(home, 1, [1u8].as_ptr(), 1, 1));
        ok!(sim, aclrtMemcpy(view, 1, [2u8].as_ptr(), 1, 1));
        ok!(sim, aclrtMemcpy(&raw mut byte, 1, view, 1, 2));
        first.fill(home + 8, 8, 1);
        first.fill(view + 8, 8, 2);
        first.sync();
        assert_eq!([byte, sim.read(view + 8, 1)[0]], [expected; 2]);
        ok!(sim, aclrtUnmapMem(home));
        sim.write(view, &[3]);
        assert_eq!(sim.read(view, 1), [3], "a page with one mapping is sound");
        sim.assert_no_violations();
    }
}

#[test]
fn a_race_is_found_among_forty_thousand_mappings() {
    const PAGES: u64 = 1000;
    const VIEWS: u64 = 40;
    let sim = opened(Config::default());
    let (streams, base) = ([sim.stream(), sim.stream()], reserve(&sim, VIEWS * PAGES));
    // Each view starts at another page, and runs through all of them.
    let at = |view: u64, page: u64| base + (view * PAGES + (page + 25 * view) % PAGES) * PAGE;
    for page in 0..PAGES {
        let handle = map_page(&sim, at(0, page));
        (1..VIEWS).for_each(|view| ok!(sim, aclrtMapMem(at(view, page), PAGE, 0, handle, 0)));
    }
    for kernel in 0..20_000 {
        let run = kernel % VIEWS;
        streams[run as usize % 2].fill(at(kernel / VIEWS % (VIEWS - 1), 25 * run), 25 * PAGE, kernel);
    }
    sim.assert_no_violations();
    streams[0].check(at(VIEWS - 1, 25), 1, 0);
    assert_eq!((sim.broken_rules(), sim.mappings().now), (vec![Rule::Race], VIEWS * PAGES));
}
