//! 100 million operations on four threads, over a host pool and a simulated device's. It fails unless the resident
//! size and the tables have stopped growing by halfway, and the events stay as few as can be in use at once.

use std::process::ExitCode;

use couloir::acl::{Ascend, MemoryType};
use couloir::{Config, Pool, Request, Stream, format_size};
use couloir_benches::heap::status_bytes;
use couloir_sim::Sim;

const OPERATIONS: u64 = 100_000_000;
const ROUNDS: u64 = 10;
const THREADS: u64 = 4;
const LIVE_BLOCKS: usize = 256;

/// Allocates and frees in turn. Blocks of the host are touched; those of the device are shared between streams.
fn churn(pool: &Pool, streams: &[Stream], seed: u64, operations: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut live = Vec::new();
    for step in 0..operations / 2 {
        let size = 1 + (rng.u64(..4 << 20) >> rng.u32(..16));
        let stream = streams.get((seed + step / 50_000) as usize % streams.len().max(1)).copied();
        let addr = pool.allocate(Request::new(size).on(stream)).expect("room");
        if pool.is_host_memory() {
            // SAFETY: the block is this thread's.
            unsafe { (addr as *mut u8).write_volatile(1) };
        } else if rng.u16(..1000) == 0 {
            pool.use_on(addr, streams[rng.usize(..streams.len())]).expect("a live block");
        }
        live.push(addr);
        if live.len() > LIVE_BLOCKS {
            pool.free(live.swap_remove(rng.usize(..LIVE_BLOCKS))).expect("a live block");
        }
    }
    live.into_iter().for_each(|addr| pool.free(addr).expect("a live block"));
}

fn main() -> ExitCode {
    let sim = Sim::new(couloir_sim::Config::default());
    let mut config = Config::default();
    (config.acl_lib, config.limit, config.use_env) = (Some(sim.acl_path().into()), Some(1 << 30), false);
    let ascend = Ascend::new(&config).expect("the simulator");
    let (host, device) = (Pool::host().expect("a pool"), ascend.pool(0, MemoryType::Hbm).expect("a pool"));
    let owned: Vec<_> = (0..8).map(|_| ascend.runtime().create_stream(0).expect("a stream")).collect();
    let streams: Vec<_> = owned.iter().map(|stream| stream.id()).collect();

    let mut history = Vec::new();
    for round in 0..ROUNDS {
        std::thread::scope(|scope| {
            for thread in 0..THREADS {
                let (pool, streams) = if thread % 2 == 0 { (&host, &[][..]) } else { (device, &streams[..]) };
                scope.spawn(move || {
                    churn(pool, streams, round * THREADS + thread, OPERATIONS / ROUNDS / THREADS)
                });
            }
        });
        host.check().and(device.check()).expect("the invariants");
        sim.assert_no_violations();
        sim.reset_counts();
        let [resident, tables, events] = [
            status_bytes("VmRSS:"),
            host.stats().table_bytes + device.stats().table_bytes,
            sim.events(0).now,
        ];
        let done = (round + 1) * OPERATIONS / ROUNDS / 1_000_000;
        println!(
            "{done:>3} million: resident {}, tables {}, {events} events",
            format_size(resident),
            format_size(tables)
        );
        history.push([resident, tables, events]);
    }
    let (early, late) = history.split_at(history.len() / 2);
    let most =
        |rounds: &[[u64; 3]], figure: usize| rounds.iter().map(|round| round[figure]).max().unwrap_or(0);
    // A random workload may yet find a slightly higher peak; a leak would double the figure.
    let is_flat = (0..2).all(|figure| most(late, figure) <= most(early, figure) * 5 / 4);
    // The pool keeps a fence for each stream, and each thread may be waiting on another.
    if is_flat && most(&history, 2) <= streams.len() as u64 + THREADS / 2 {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}
