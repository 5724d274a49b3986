//! Records a workload for `couloir report`, and writes a snapshot for PyTorch's memory viewer.
//!
//! `cargo run -p couloir-examples --example explain -- trace.csv snapshot.pickle`

use couloir::Pool;

const MIB: u64 = 1 << 20;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let paths: Vec<_> = std::env::args_os().skip(1).collect();
    let [trace, snapshot] = &paths[..] else { return Err("usage: explain TRACE SNAPSHOT".into()) };

    let pool = Pool::host()?;
    let _weights = pool.buffer(40 * MIB)?;
    pool.record(trace)?;
    let mut answers = Vec::new();
    for length in [3, 25, 9] {
        let activations = pool.buffer(length * MIB)?;
        answers.push((pool.buffer(length * 1000)?, pool.buffer(2 * MIB + length)?));
        drop(activations);
        pool.mark_step();
    }
    pool.stop_recording()?;
    pool.write_snapshot(snapshot)?;

    let stats = pool.stats();
    println!("live {} held {} peak_live {}", stats.live_bytes, stats.held_bytes, stats.peak_live_bytes);
    Ok(())
}
