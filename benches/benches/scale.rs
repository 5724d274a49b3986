//! Instructions for each call as a pool grows, counted by valgrind.

use std::process::{Command, ExitCode};

use couloir::backend::MemoryKind;
use couloir::{Config, Mode, Pool, Request, Stream};
use couloir_benches::engine::{Contender, LockedPool};
use couloir_cli::dry::Dry;
use fastrand::Rng;

const MIB: u64 = 1 << 20;
const STEPS: u64 = 2000;

/// Sets up a pool of size `n`, runs its steps through [`counted`], and returns the calls that those made.
type Workload = fn(n: u64) -> u64;

const WORKLOADS: [(&str, Workload, [u64; 2]); 11] = [
    ("warm, among live blocks", warm, [10_000, 1_000_000]),
    ("one request over pending frees, for each free", claim_over_frees, [2_500, 25_000]),
    ("moving pages, beside small blocks", moves_beside_small_blocks, [100_000, 1_000_000]),
    ("moving pages, among large blocks and holes", moves_among_holes, [2_000, 20_000]),
    ("stitching, among large blocks and holes", stitching_among_holes, [2_000, 20_000]),
    ("reusing a view, beside stitched blocks", view_beside_stitched, [2_000, 20_000]),
    ("aligned, among holes that are too short", aligned_among_holes, [10_000, 100_000]),
    ("a stream finishes, beside deferred blocks", finish_beside_deferred, [10_000, 100_000]),
    ("a new stream for each request, among streams", new_streams, [6_000, 60_000]),
    ("random requests, among streams", random_streams, [6_000, 60_000]),
    ("requests after every stream has freed, among streams", after_all_have_freed, [6_000, 60_000]),
];

#[inline(never)]
fn counted(steps: &mut dyn FnMut() -> u64) -> u64 {
    std::hint::black_box(steps())
}

struct Repeating {
    pool: LockedPool,
    blocks: Vec<(u64, u64)>,
    rng: Rng,
}

impl Repeating {
    /// Frees some random blocks, then allocates their sizes again, as a repeating workload would.
    #[inline(never)]
    fn run(&mut self) -> u64 {
        const AT_ONCE: u64 = 100;
        for _ in 0..STEPS {
            let freed: Vec<_> =
                (0..AT_ONCE).map(|_| self.blocks.swap_remove(self.rng.usize(..self.blocks.len()))).collect();
            freed.iter().for_each(|&(addr, _)| self.pool.free(addr));
            self.blocks.extend(freed.iter().map(|&(_, size)| (self.pool.allocate(size, 0), size)));
        }
        2 * STEPS * AT_ONCE
    }
}

/// A million of these blocks take 1 TiB.
fn warm(n: u64) -> u64 {
    let (mut pool, mut rng) = (LockedPool::new(), Rng::with_seed(1));
    let sizes = std::iter::repeat_with(|| rng.u64(1..2_200_000));
    let blocks = sizes.take(n as usize).map(|size| (pool.allocate(size, 0), size)).collect();
    let mut workload = Repeating { pool, blocks, rng };
    workload.run();
    counted(&mut || workload.run())
}

fn dry_pool(mode: Mode, stitch: bool) -> Pool {
    let mut config = Config::default();
    (config.mode, config.stitch, config.use_env) = (Some(mode), Some(stitch), false);
    Pool::with_driver(Dry::new(MemoryKind::Pages, 0), &config).unwrap()
}

fn tight() -> Pool {
    dry_pool(Mode::Tight, false)
}

fn on(stream: u64, size: u64) -> Request {
    Request::new(size).on(Stream::new(stream))
}

fn take_all(pool: &Pool, requests: impl Iterator<Item = Request>) -> Vec<u64> {
    requests.map(|request| pool.allocate(request).unwrap()).collect()
}

fn free_all(pool: &Pool, blocks: impl IntoIterator<Item = u64>) {
    blocks.into_iter().for_each(|addr| pool.free(addr).unwrap());
}

/// Replaces random blocks of `count`: first until the pool has settled, and then counted.
fn churn(pool: &Pool, count: u64, request: impl Fn(&mut Rng) -> Request) -> u64 {
    let mut rng = Rng::with_seed(1);
    let mut blocks = take_all(pool, (0..count).map(|_| request(&mut rng)));
    let mut replace = |steps| {
        for _ in 0..steps {
            let block = &mut blocks[rng.usize(..count as usize)];
            pool.free(*block).unwrap();
            *block = pool.allocate(request(&mut rng)).unwrap();
        }
        2 * steps
    };
    replace(2 * count);
    counted(&mut || replace(STEPS))
}

fn claim_over_frees(n: u64) -> u64 {
    let pool = tight();
    free_all(&pool, take_all(&pool, (0..n).map(|index| on(index % 8, MIB))));
    counted(&mut || pool.allocate(on(8, n * MIB)).map(|_| n).unwrap())
}

/// Leaves `count` holes between large blocks, and then asks for blocks that fit none of them.
fn join_holes(pool: &Pool, count: u64) -> u64 {
    const REQUESTS: u64 = 200;
    let mut rng = Rng::with_seed(1);
    let blocks = take_all(pool, (0..2 * count).map(|_| Request::new(rng.u64(2 * MIB..17 * MIB))));
    free_all(pool, blocks.into_iter().step_by(2));
    // SAFETY: the dry backend runs no work.
    unsafe { pool.all_streams_finished() };
    let before = pool.stats();
    let sizes = (0..REQUESTS).map(|_| Request::new(rng.u64(20 * MIB..40 * MIB))).collect::<Vec<_>>();
    let calls = counted(&mut || take_all(pool, sizes.iter().copied()).len() as u64);
    let after = pool.stats();
    let joined = after.moved_bytes + after.stitched_bytes - before.moved_bytes - before.stitched_bytes;
    assert!(joined >= REQUESTS * 10 * MIB, "the requests were served in another way");
    calls
}

fn moves_beside_small_blocks(n: u64) -> u64 {
    let pool = tight();
    take_all(&pool, (0..n).map(|_| Request::new(256)));
    join_holes(&pool, 2000)
}

fn moves_among_holes(n: u64) -> u64 {
    join_holes(&tight(), n)
}

fn stitching_among_holes(n: u64) -> u64 {
    join_holes(&dry_pool(Mode::Tight, true), n)
}

fn view_beside_stitched(n: u64) -> u64 {
    let pool = dry_pool(Mode::Tight, true);
    let blocks = take_all(&pool, (0..4 * n).map(|_| Request::new(2 * MIB)));
    free_all(&pool, blocks.into_iter().step_by(2));
    take_all(&pool, (1..n).map(|_| Request::new(4 * MIB)));
    let step = |_| pool.free(pool.allocate(4 * MIB).unwrap()).unwrap();
    let calls = counted(&mut || 2 * (0..STEPS).map(step).count() as u64);
    assert_eq!(pool.stats().view_bytes, 4 * n * MIB);
    calls
}

fn aligned_among_holes(n: u64) -> u64 {
    let pool = tight();
    let blocks = take_all(&pool, (0..2 * n).map(|index| Request::new([4096, 64][index as usize % 2])));
    free_all(&pool, blocks.into_iter().step_by(2));
    let step = |_| pool.free(pool.allocate(Request::new(4096 + 128).align(128)).unwrap()).unwrap();
    counted(&mut || 2 * (0..STEPS).map(step).count() as u64)
}

fn finish_beside_deferred(n: u64) -> u64 {
    let pool = tight();
    let blocks = take_all(&pool, (0..n + STEPS).map(|_| on(0, 1024)));
    let defer = |addr, stream| pool.use_on(addr, Stream::new(stream)).and_then(|()| pool.free(addr)).unwrap();
    blocks[STEPS as usize..].iter().for_each(|&addr| defer(addr, 1));
    counted(&mut || {
        for &addr in &blocks[..STEPS as usize] {
            defer(addr, 2);
            // SAFETY: the dry backend runs no work.
            unsafe { pool.stream_finished(Stream::new(2)) };
        }
        3 * STEPS
    })
}

fn new_streams(n: u64) -> u64 {
    let pool = tight();
    let request = |stream| pool.free(pool.allocate(on(stream, MIB)).unwrap()).unwrap();
    (0..n).for_each(request);
    counted(&mut || 2 * (n..n + STEPS).map(request).count() as u64)
}

fn random_streams(n: u64) -> u64 {
    churn(&tight(), n, |rng| on(rng.u64(..n), rng.u64(1..4 * MIB)))
}

fn after_all_have_freed(n: u64) -> u64 {
    let (pool, mut rng) = (tight(), Rng::with_seed(1));
    free_all(&pool, take_all(&pool, (0..n).map(|stream| on(stream, MIB))));
    counted(&mut || take_all(&pool, (0..STEPS).map(|_| on(rng.u64(..n), rng.u64(1..2 * MIB)))).len() as u64)
}

fn instructions(workload: usize, n: u64) -> Option<f64> {
    let mut valgrind = Command::new("valgrind");
    valgrind.args(["--tool=callgrind", "--callgrind-out-file=/dev/null", "--toggle-collect=scale::counted"]);
    valgrind.arg(std::env::current_exe().ok()?).args([workload.to_string(), n.to_string()]);
    let output = valgrind.output().ok()?;
    let report = String::from_utf8_lossy(&output.stderr);
    let total: f64 = report.split("Collected :").nth(1)?.split_whitespace().next()?.parse().ok()?;
    let calls: f64 = String::from_utf8_lossy(&output.stdout).trim().parse().ok()?;
    Some(total / calls).filter(|&each| each > 0.0)
}

fn main() -> ExitCode {
    let numbers: Vec<u64> = std::env::args().filter_map(|argument| argument.parse().ok()).collect();
    if let [workload, n] = numbers[..] {
        println!("{}", WORKLOADS[workload as usize].1(n));
        return ExitCode::SUCCESS;
    }
    println!("| Calls | Few | Instructions | Many | Instructions | Ratio |\n|---|--:|--:|--:|--:|--:|");
    for (index, (name, _, [few, many])) in WORKLOADS.into_iter().enumerate() {
        let [Some(low), Some(high)] = [few, many].map(|n| instructions(index, n)) else {
            eprintln!("counting failed: is valgrind installed?");
            return ExitCode::FAILURE;
        };
        println!("| {name} | {few} | {low:.0} | {many} | {high:.0} | {:.2} |", high / low);
    }
    ExitCode::SUCCESS
}
