//! Plays a trace, scaled down, on a pool. A shader fills each block when it is made, and another checks it before its free.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use couloir::{Config, Pool, Range, Request, Stats, Stream};
use couloir_cli::trace::{Event, Trace};

use crate::backend::Sparse;
use crate::gpu::Gpu;
use crate::shader::{ELEMENT, Kernel};

pub struct Outcome {
    pub fits: bool,
    pub stats: Stats,
    pub time: Duration,
}

/// Scales the trace to about `peak` live bytes.
///
/// # Errors
/// If a block did not keep its bytes, or the driver failed. Running out of memory is an outcome.
pub fn replay(gpu: &Arc<Gpu>, trace: &Trace, peak: u64, config: &Config) -> Result<Outcome, Box<dyn Error>> {
    let (sparse, started) = (Sparse::new(gpu)?, Instant::now());
    let pool = Pool::with_driver(sparse.clone(), config)?;
    let mut job = Job { sparse, pool, live: vec![None; trace.summary.slots as usize], seeds: 0, checks: 0 };
    let scale = (peak as f64 / trace.summary.peak_live_bytes as f64).min(1.0);
    let mut fits = true;
    for event in trace.events() {
        match event? {
            Event::Alloc { slot, bytes, stream, .. } => {
                fits = job.allocate(slot, (bytes as f64 * scale).ceil() as u64, stream)?;
            }
            Event::Free { slot } => job.free(slot)?,
            Event::Use { slot, stream } => job.use_on(slot, stream)?,
            Event::Step => job.synchronize()?,
            // Graphs' private sets are replayed as ordinary memory.
            Event::Withdraw { .. } | Event::Release { .. } => {}
        }
        if !fits {
            break;
        }
    }
    (0..trace.summary.slots).try_for_each(|slot| job.free(slot))?;
    job.synchronize()?;
    job.pool.check()?;
    let stats = job.pool.stats();
    job.pool.close()?;
    Ok(Outcome { fits, stats, time: started.elapsed() })
}

struct Job {
    sparse: Sparse,
    pool: Pool,
    /// Each block with the seed of its pattern.
    live: Vec<Option<(Range, u32)>>,
    seeds: u32,
    /// Those that have been queued.
    checks: u32,
}

impl Job {
    /// Returns whether the block fits.
    fn allocate(&mut self, slot: u32, bytes: u64, stream: u32) -> Result<bool, Box<dyn Error>> {
        let len = bytes.next_multiple_of(ELEMENT);
        let block = match self.pool.allocate(Request::new(len).on(Stream::new(stream.into()))) {
            Err(couloir::Error::OutOfMemory(_)) => return Ok(false),
            addr => Range::new(addr?, len),
        };
        self.seeds += 1;
        self.live[slot as usize] = Some((block, self.seeds));
        // SAFETY: the block is live.
        unsafe { self.sparse.launch(Kernel::Fill, block, self.seeds) }?;
        Ok(true)
    }

    fn use_on(&self, slot: u32, stream: u32) -> couloir::Result<()> {
        self.live[slot as usize]
            .map_or(Ok(()), |(block, _)| self.pool.use_on(block.addr, Stream::new(stream.into())))
    }

    /// The check has only been queued when the pool gets the block back.
    fn free(&mut self, slot: u32) -> Result<(), Box<dyn Error>> {
        let Some((block, seed)) = self.live[slot as usize].take() else { return Ok(()) };
        // SAFETY: the block is still live.
        self.checks += unsafe { self.sparse.launch(Kernel::Check, block, seed) }?;
        Ok(self.pool.free(block.addr)?)
    }

    fn synchronize(&self) -> Result<(), Box<dyn Error>> {
        let tally = self.sparse.tally()?;
        if tally.mismatches > 0 || tally.checks != self.checks {
            return Err(format!(
                "blocks did not keep their bytes: {tally:?}, of {} checks queued",
                self.checks
            )
            .into());
        }
        // SAFETY: the tally has waited for all work.
        unsafe { self.pool.all_streams_finished() };
        Ok(())
    }
}
