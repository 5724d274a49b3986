use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

use couloir::acl::{DeviceAllocator, GraphMemory};
use couloir::{Contents, Error, Export, Import, Pool, ProcessId, Range, Refusal, Request, Shortage};

use crate::support::*;

/// Two processes on one card, as far as ACL can tell.
fn pair(machine: Machine) -> (Rig, Rig) {
    let sim = Sim::on_new_card(machine);
    let other = sim.other_process();
    (Rig::with(sim, |_| {}), Rig::with(other, |_| {}))
}

fn machines() -> [Machine; 3] {
    [Machine::default(), Machine::default().aliasing(false), Machine::default().virtual_memory(false)]
}

fn filled(rig: &Rig, pool: &Pool, request: impl Into<Request>, seed: u64) -> Range {
    let request = request.into();
    let range = Range::new(pool.allocate(request).unwrap(), request.size());
    rig.upload(&pattern(range.len.min(4096), seed), range.addr).unwrap();
    rig.upload(&[seed as u8], range.end() - 1).unwrap();
    range
}

#[track_caller]
fn assert_holds(rig: &Rig, import: &Import, seed: u64) {
    let Range { addr, len, .. } = import.range();
    assert_eq!(
        rig.download(addr, len.min(4096) - 1).unwrap(),
        pattern(len.min(4096), seed)[..len.min(4096) as usize - 1]
    );
    assert_eq!(rig.download(addr + len - 1, 1).unwrap(), [seed as u8]);
}

fn export_to(importer: &Rig, pool: &Pool, range: Range) -> Export {
    pool.export(range, &[importer.pool(0).process_id().unwrap()]).unwrap()
}

#[test]
fn any_live_block_is_shared_both_ways_and_nothing_is_left() {
    for machine in machines() {
        let (owner, guest) = pair(machine);
        let (pool, region) = (owner.pool(0), owner.ascend.named_pool(0, "weights").unwrap());
        let freed = [0; 4].map(|_| pool.allocate(6 * MIB).unwrap());
        [freed[0], freed[2]].into_iter().for_each(|addr| pool.free(addr).unwrap());
        let requests = [(pool, Request::new(11 * MIB)), (pool, 100.into()), (&region, (5 * MIB).into())];
        for (pool, request) in requests.into_iter().chain([(pool, Request::new(MIB).own_pages(true))]) {
            let range = filled(&owner, pool, request, request.size());
            let export = export_to(&guest, pool, range);
            let import = guest.pool(0).import(export.bytes()).unwrap();
            assert_holds(&guest, &import, range.len);
            guest.upload(b"back", import.range().addr).unwrap();
            assert_eq!(owner.download(range.addr, 4).unwrap(), b"back");
            assert!(guest.pool(0).imported_bytes() >= range.len && guest.pool(0).stats().held_bytes == 0);
        }
        assert_eq!(
            pool.stats().stitched_bytes > 0,
            owner.sim.config().aliasing && owner.sim.config().virtual_memory
        );
        assert_eq!(guest.pool(0).imported_bytes(), 0);
        drop(region);
        guest.finish();
        owner.finish();
    }
}

#[test]
fn a_gibibyte_from_a_region_takes_few_calls_and_then_none() {
    let (owner, guest) = pair(Machine::default());
    let (region, id) = (owner.ascend.named_pool(0, "weights").unwrap(), guest.pool(0).process_id().unwrap());
    let range = filled(&owner, &region, GIB, 1);
    let counted = || {
        let before = [owner.sim.calls(), guest.sim.calls()];
        let export = region.export(range, &[id]).unwrap();
        let import = guest.pool(0).import(export.bytes()).unwrap();
        ([owner.sim.calls() - before[0], guest.sim.calls() - before[1]], import)
    };
    let ((first, import), (again, _second)) = (counted(), counted());
    println!("calls to export and to import: {first:?}");
    assert!(first.iter().all(|&calls| calls <= 16), "{first:?}");
    assert_eq!(again, [0, 0]);
    assert_holds(&guest, &import, 1);
}

#[test]
fn blocks_on_one_page_share_one_export_and_one_import_of_it() {
    let (owner, guest) = pair(Machine::default());
    let sizes = [100, 200, 3 * MIB, 3 * MIB, MIB];
    let exports =
        sizes.map(|size| export_to(&guest, owner.pool(0), filled(&owner, owner.pool(0), size, size)));
    let mut imports: Vec<_> = exports.iter().map(|it| guest.pool(0).import(it.bytes()).unwrap()).collect();
    assert_eq!(guest.pool(0).imported_bytes(), owner.pool(0).stats().held_bytes);
    assert_eq!(guest.sim.count("aclrtMemImportFromShareableHandle"), owner.sim.mappings().now);
    while !imports.is_empty() {
        drop(imports.remove(0));
        imports.iter().for_each(|import| assert_holds(&guest, import, import.range().len));
    }
    guest.finish();
}

#[test]
fn exported_memory_stays_while_the_rest_goes_on() {
    let (owner, guest) = pair(Machine::default().capacity(64 * MIB));
    let [weights, cache] = ["weights", "cache"].map(|name| owner.ascend.named_pool(0, name).unwrap());
    let range = filled(&owner, &weights, 3 * MIB, 1);
    let export = export_to(&guest, &weights, range);
    let import = guest.pool(0).import(export.bytes()).unwrap();
    guest.pool(0).budget().set_limit(Some(2 * MIB));
    guest.pool(0).allocate(MIB).unwrap();

    assert_eq!(refusal(weights.free(range.addr)), Refusal::Pinned);
    let refused = weights.suspend(Contents::Save).unwrap_err();
    assert_eq!(refused, Error::Exported([range].into()));
    assert!(refused.to_string().contains(&format!("3.00 MiB at {:#x}", range.addr)));
    for pool in [&weights, &cache, owner.pool(0)] {
        pool.free(filled(&owner, pool, 50 * MIB, 2).addr).unwrap();
    }
    cache.suspend(Contents::Discard).and_then(|()| weights.trim(0)).unwrap();
    assert_holds(&guest, &import, 1);
    drop((import, export));
    weights.suspend(Contents::Save).and_then(|()| weights.resume()).unwrap();
    assert_holds(&guest, &guest.pool(0).import(export_to(&guest, &weights, range).bytes()).unwrap(), 1);
}

#[test]
fn only_those_named_can_import_and_only_while_the_export_lasts() {
    for machine in machines() {
        let (owner, guest) = pair(machine);
        let (stranger, pool) = (Rig::with(owner.sim.other_process(), |_| {}), owner.pool(0));
        let range = filled(&owner, pool, 100, 1);
        let export = export_to(&guest, pool, range);
        let why = |rig: &Rig, bytes: &[u8]| rig.pool(0).import(bytes).unwrap_err().to_string();
        assert!(why(&stranger, export.bytes()).contains("is not for this process"));
        assert!(why(&owner, export.bytes()).contains("this process's own"));
        assert!(why(&guest, &export.bytes()[..40]).contains("cut short"));
        assert!(why(&guest, b"a pickle, perhaps").contains("not an export"));
        assert!(matches!(refusal(pool.export(range, &[ProcessId::ANY])), Refusal::Unsupported(_)));
        assert!(matches!(refusal(pool.export(range, &[])), Refusal::BadConfig(_)));
        assert!(matches!(
            pool.export(Range::new(range.addr, 101), &[ProcessId(1)]),
            Err(Error::OutOfBounds { .. })
        ));

        // Its page lives on, and its slot goes to the next export.
        let bytes = export.bytes().to_vec();
        drop(export);
        let open = filled(&owner, pool, Request::new(100).own_pages(true), 2);
        let open = pool.export(open, &[ProcessId::ANY]).unwrap();
        assert!(why(&guest, &bytes).contains("its owner has ended it"));
        assert_holds(&stranger, &stranger.pool(0).import(open.bytes()).unwrap(), 2);
        stranger.finish();
    }
    assert!(matches!(refusal(Pool::host().unwrap().process_id()), Refusal::Unsupported(_)));
    let alone = Rig::new();
    let range = filled(&alone, alone.pool(0), 100, 1);
    assert!(matches!(refusal(alone.pool(0).export(range, &[ProcessId::ANY])), Refusal::Unsupported(_)));
}

#[test]
fn an_import_is_unmapped_only_after_its_work_and_never_in_a_capture() {
    let (owner, guest) = pair(Machine::default());
    let export = export_to(&guest, owner.pool(0), filled(&owner, owner.pool(0), MIB, 1));
    let (stream, kernels) = guest.stream(0);
    let [first, second] = [0; 2].map(|_| guest.pool(0).import(export.bytes()).unwrap());
    kernels.fill(first.range().addr, MIB, 7);
    drop(first);
    let capture = GraphMemory::new(guest.pool(0)).unwrap().capture(&stream).unwrap();
    drop(second);
    let graph = capture.finish().unwrap();
    assert_eq!(guest.pool(0).imported_bytes(), 2 * MIB);
    guest.ascend.clear().unwrap();
    assert_eq!(guest.pool(0).imported_bytes(), 0);
    drop((graph, stream));
    guest.finish();
}

#[test]
fn a_pool_whose_device_was_left_out_keeps_an_import_through_a_capture() {
    let (owner, guest) = pair(Machine::default());
    let export = export_to(&guest, owner.pool(0), filled(&owner, owner.pool(0), MIB, 1));
    let ((stream, _), pool) = (guest.stream(0), Pool::open(&config_for(&guest.sim)).unwrap());
    let import = pool.import(export.bytes()).unwrap();
    let capture = GraphMemory::new(&pool).unwrap().capture(&stream).unwrap();
    drop(import);
    capture.finish().unwrap();
    guest.sim.assert_no_violations();
}

#[test]
fn a_failure_of_any_call_loses_nothing() {
    for machine in [Machine::default(), Machine::default().virtual_memory(false)] {
        for (nth, in_owner) in (1..24).flat_map(|nth| [(nth, false), (nth, true)]) {
            let (owner, guest) = pair(machine.clone());
            let (range, id) =
                (filled(&owner, owner.pool(0), 5 * MIB, 1), guest.pool(0).process_id().unwrap());
            let share = || {
                let export = owner.pool(0).export(range, &[id])?;
                guest.pool(0).import(export.bytes()).map(|import| (import, export))
            };
            let failing = if in_owner { &owner.sim } else { &guest.sim };
            failing.fail_nth(nth);
            drop(share());
            failing.stop_failing();
            assert_holds(&guest, &share().unwrap().0, 1);
            guest.finish();
            owner.finish();
        }
    }
}

#[test]
fn two_processes_take_turns_on_a_full_card() {
    let (first, second) = pair(Machine::default().capacity(256 * MIB));
    let rigs = [first, second];
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..20 {
        let [busy, waiting] = [&rigs[round % 2], &rigs[1 - round % 2]];
        let blocks: Vec<_> =
            (0..5).map(|seed| filled(busy, busy.pool(0), random.u64(40 * MIB..50 * MIB), seed)).collect();
        assert_eq!(shortage(waiting.pool(0).allocate(60 * MIB)), Shortage::DeviceFull);
        assert_eq!(waiting.pool(0).stats().held_bytes, 0);
        blocks.iter().for_each(|block| busy.pool(0).free(block.addr).unwrap());
        busy.pool(0).trim(0).unwrap();
    }
    rigs.into_iter().for_each(Rig::finish);
}

/// The other side of the tests below. It says who it is, or exports if told to, and then follows its standard input.
#[test]
#[ignore = "the tests below run it"]
fn peer_process() {
    let pool = couloir::acl::Ascend::global().unwrap().pool(0, Default::default()).unwrap();
    println!("\nsays {}", pool.process_id().unwrap().0);
    let mut input = std::io::stdin().lock();
    let mut len = [0; 2];
    input.read_exact(&mut len).unwrap();
    let mut bytes = vec![0; u16::from_le_bytes(len).into()];
    input.read_exact(&mut bytes).unwrap();
    let _held = if let Ok(id) = bytes[..].try_into() {
        let mut buffer = pool.buffer(3 * MIB).unwrap();
        buffer.write(0, &pattern(4096, 5)).and_then(|()| buffer.write(3 * MIB - 1, &[5])).unwrap();
        let export =
            pool.export(Range::new(buffer.addr(), 3 * MIB), &[ProcessId(u64::from_le_bytes(id))]).unwrap();
        println!("says {:?}", export.bytes());
        (None, Some((export, buffer)))
    } else {
        let import = pool.import(&bytes).unwrap();
        println!("says mapped");
        (Some(import), None)
    };
    input.read_to_end(&mut bytes).unwrap();
}

struct Peer {
    child: std::process::Child,
    output: std::io::Lines<BufReader<std::process::ChildStdout>>,
    id: ProcessId,
}

impl Peer {
    fn start(sim: &Sim) -> Self {
        let mut command = crate::child::test_named("sharing::peer_process");
        let command = command.arg("--nocapture").envs(sim.env()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut peer = Self { child, output, id: ProcessId::ANY };
        peer.id = ProcessId(peer.hear().parse().unwrap());
        peer
    }

    fn hear(&mut self) -> String {
        self.output.find_map(|line| line.unwrap().strip_prefix("says ").map(String::from)).unwrap()
    }

    fn tell(&mut self, bytes: &[u8]) {
        let message = [&(bytes.len() as u16).to_le_bytes(), bytes].concat();
        self.child.stdin.as_mut().unwrap().write_all(&message).unwrap();
    }

    fn kill(mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

#[test]
fn an_import_outlives_its_exporter() {
    let guest = Rig::with(Sim::on_new_card(Machine::default()), |_| {});
    let mut owner = Peer::start(&guest.sim);
    owner.tell(&guest.pool(0).process_id().unwrap().0.to_le_bytes());
    let bytes: Vec<u8> =
        owner.hear().trim_matches(['[', ']']).split(", ").map(|it| it.parse().unwrap()).collect();
    let import = guest.pool(0).import(&bytes).unwrap();
    owner.kill();
    assert_holds(&guest, &import, 5);
    drop(import);
    assert!(guest.pool(0).import(&bytes).unwrap_err().to_string().contains("the export has ended"));
    assert_eq!(guest.sim.card_physical(0), 0);
    guest.finish();
}

#[test]
fn rounds_with_importers_killed_at_random_leak_nothing() {
    let rounds = if crate::child::is_emulated() || cfg!(sanitized) { 20 } else { 1000 };
    let owner = Rig::with(Sim::on_new_card(Machine::default().capacity(64 * MIB)), |_| {});
    let (pool, mut random) = (owner.pool(0), fastrand::Rng::with_seed(1));
    for _ in 0..rounds {
        let request = Request::new(random.u64(1..9 * MIB)).own_pages(random.bool());
        let (range, mut peer) =
            (Range::new(pool.allocate(request).unwrap(), request.size()), Peer::start(&owner.sim));
        let export = pool.export(range, &[peer.id]).unwrap();
        peer.tell(export.bytes());
        // It dies while it imports, with the memory mapped, or while it unmaps.
        let stage = random.u8(..3);
        (stage > 0).then(|| assert_eq!(peer.hear(), "mapped"));
        (stage > 1).then(|| drop(peer.child.stdin.take()));
        peer.kill();
        drop(export);
        pool.free(range.addr).unwrap();
    }
    pool.trim(0).unwrap();
    assert_eq!((owner.sim.card_physical(0), owner.sim.card_exports()), (0, 0));
    owner.finish();
}
