//! Workloads for heaps that threads share. Each returns the time that `steps` allocations and frees took a thread.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::churn::touch;
use super::{Churn, Mix, Sizes};

/// Each of `threads` threads churns blocks of its own.
pub fn churn_on_threads(heap: &(impl GlobalAlloc + Sync), mix: Mix, threads: u64, steps: u64) -> Duration {
    let ready = Barrier::new(threads as usize);
    let work = |seed| {
        let mut churn = Churn::new(heap, mix, seed);
        ready.wait();
        let start = Instant::now();
        (0..steps).for_each(|_| churn.step());
        start.elapsed()
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|seed| scope.spawn(move || work(seed))).collect();
        workers
            .into_iter()
            .map(|worker| worker.join().expect("the thread finishes"))
            .max()
            .unwrap_or_default()
    })
}

/// Blocks on their way to being freed.
#[derive(Default)]
struct Batch(Vec<(*mut u8, Layout)>);

// SAFETY: any thread may free a block.
unsafe impl Send for Batch {}

impl Batch {
    fn fill(&mut self, heap: &impl GlobalAlloc, rng: &mut Rng, count: u64) {
        let layouts = (0..count).map(|_| Sizes::Uniform(512).draw(rng));
        // SAFETY: sizes are at least one.
        self.0.extend(layouts.map(|layout| (touch(unsafe { heap.alloc(layout) }), layout)));
    }

    /// Reads and frees each block, which must come from `heap`.
    fn consume(&mut self, heap: &impl GlobalAlloc) {
        for (block, layout) in self.0.drain(..) {
            // SAFETY: the block is live, and its first byte was written.
            unsafe {
                block.read_volatile();
                heap.dealloc(block, layout);
            }
        }
    }
}

/// One thread allocates sizes below 512 bytes and passes them on, 1,024 at a time. Another reads and frees them.
pub fn producer_and_consumer(heap: &(impl GlobalAlloc + Sync), steps: u64) -> Duration {
    const BATCH: u64 = 1024;
    const IN_FLIGHT: usize = 8;
    let ((send_full, full), (send_empty, empty)) =
        (mpsc::sync_channel(IN_FLIGHT), mpsc::sync_channel(IN_FLIGHT));
    (0..IN_FLIGHT).for_each(|_| send_empty.send(Batch::default()).expect("there is room"));
    let (mut rng, start) = (Rng::with_seed(1), Instant::now());
    thread::scope(|scope| {
        scope.spawn(move || {
            for mut batch in full {
                Batch::consume(&mut batch, heap);
                let _ = send_empty.send(batch);
            }
        });
        for (done, mut batch) in (0..steps).step_by(BATCH as usize).zip(empty) {
            batch.fill(heap, &mut rng, BATCH.min(steps - done));
            send_full.send(batch).expect("the consumer listens");
        }
        drop(send_full);
    });
    start.elapsed()
}

/// One thread allocates 50,000 sizes below 512 bytes, then frees them all, over and over: no cache holds that many.
pub fn build_and_drop(heap: &impl GlobalAlloc, steps: u64) -> Duration {
    const BATCH: u64 = 50_000;
    let (mut batch, mut rng, start) = (Batch::default(), Rng::with_seed(1), Instant::now());
    for done in (0..steps).step_by(BATCH as usize) {
        batch.fill(heap, &mut rng, BATCH.min(steps - done));
        batch.consume(heap);
    }
    start.elapsed()
}

/// The workloads by name, for one heap: each takes a number of steps.
#[allow(clippy::type_complexity)]
pub fn shared_workloads<A: GlobalAlloc + Sync>() -> [(&'static str, fn(&A, u64) -> Duration); 7] {
    const LARGER: Mix = Mix { name: "to_1m", sizes: Sizes::Uniform(1 << 20), blocks: 64, reallocs: 0 };
    [
        ("one_thread", |heap, steps| churn_on_threads(heap, Mix::SMALL, 1, steps)),
        ("two_threads", |heap, steps| churn_on_threads(heap, Mix::SMALL, 2, steps)),
        ("producer_and_consumer", producer_and_consumer),
        ("build_and_drop", build_and_drop),
        ("one_thread_to_64k_realloc", |heap, steps| churn_on_threads(heap, Mix::OCTAVES, 1, steps)),
        ("two_threads_to_64k", |heap, steps| churn_on_threads(heap, Mix::LARGE_NO_REALLOC, 2, steps)),
        ("one_thread_to_1m", |heap, steps| churn_on_threads(heap, LARGER, 1, steps)),
    ]
}
