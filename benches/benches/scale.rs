//! Instructions for each warm operation as the pool grows, counted by valgrind.

use std::process::{Command, ExitCode};

use couloir_benches::engine::{Contender, LockedPool};

const STEPS: u64 = 200_000;
/// The mean of these sizes times a million is 1 TiB.
const LARGEST: u64 = 2_200_000;

struct Churn {
    pool: LockedPool,
    blocks: Vec<(u64, u64)>,
    rng: fastrand::Rng,
}

impl Churn {
    /// Frees some random blocks, then allocates their sizes again, as a repeating workload would.
    #[inline(always)]
    fn run(&mut self) {
        const AT_ONCE: usize = 100;
        for _ in 0..STEPS / AT_ONCE as u64 {
            let freed: Vec<_> =
                (0..AT_ONCE).map(|_| self.blocks.swap_remove(self.rng.usize(..self.blocks.len()))).collect();
            freed.iter().for_each(|&(addr, _)| self.pool.free(addr));
            self.blocks.extend(freed.iter().map(|&(_, size)| (self.pool.allocate(size, 0), size)));
        }
    }
}

#[inline(never)]
fn counted_steps(churn: &mut Churn) {
    churn.run();
}

fn workload(count: usize) {
    let (mut pool, mut rng) = (LockedPool::new(), fastrand::Rng::with_seed(1));
    let sizes = std::iter::repeat_with(|| rng.u64(1..LARGEST));
    let blocks = sizes.take(count).map(|size| (pool.allocate(size, 0), size)).collect();
    let mut churn = Churn { pool, blocks, rng };
    churn.run();
    counted_steps(&mut churn);
}

fn instructions(blocks: usize) -> Option<f64> {
    let mut valgrind = Command::new("valgrind");
    valgrind.args(["--tool=callgrind", "--callgrind-out-file=/dev/null", "--toggle-collect=*counted_steps*"]);
    let output = valgrind.arg(std::env::current_exe().ok()?).arg(blocks.to_string()).output().ok()?;
    let report = String::from_utf8_lossy(&output.stderr).into_owned();
    let total: f64 = report.split("Collected :").nth(1)?.split_whitespace().next()?.parse().ok()?;
    Some(total / (2 * STEPS) as f64).filter(|&each| output.status.success() && each > 0.0)
}

fn main() -> ExitCode {
    if let Some(blocks) = std::env::args().nth(1).and_then(|blocks| blocks.parse().ok()) {
        workload(blocks);
        return ExitCode::SUCCESS;
    }
    let [Some(few), Some(many)] = [10_000, 1_000_000].map(instructions) else {
        eprintln!("counting failed: is valgrind installed?");
        return ExitCode::FAILURE;
    };
    println!(
        "instructions an operation: {few:.0} with 10,000 blocks, {many:.0} with a million in 1 TiB: {:.2} ×",
        many / few
    );
    ExitCode::SUCCESS
}
