//! Many threads do everything at once on two full devices, through bursts of driver failures.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Barrier, Mutex};
use std::thread;

use couloir::acl::{DeviceAllocator, GraphMemory, Lender, Stream};
use couloir::{Contents, Error, Mode, Pool, Refusal, Result};
use couloir_sim::Failure;
use fastrand::Rng;

use crate::support::*;

const THREADS: u64 = 6;
const STEPS: u64 = 400;
const KEPT_BYTES: u64 = 4096;

/// The calls that a burst may single out. One on all calls seldom lasts until a release comes.
const TARGETS: [&str; 10] = [
    "aclrtSynchronizeStreamWithTimeout",
    "aclrtSynchronizeDeviceWithTimeout",
    "aclrtRecordEvent",
    "aclrtDestroyEvent",
    "aclrtDestroyStream",
    "aclrtMapMem",
    "aclrtUnmapMem",
    "aclrtFreePhysical",
    "aclmdlRICaptureEnd",
    "aclmdlRIDestroy",
];

struct Block {
    addr: u64,
    len: u64,
    /// Every 8 bytes hold this, once the work on its stream has run.
    word: u64,
    device: usize,
}

struct Worker<'a> {
    rig: &'a Rig,
    lender: &'a Lender,
    rng: Rng,
    /// One on each device.
    streams: [(Stream, couloir_sim::Stream); 2],
    blocks: Vec<Block>,
    /// A pool of the worker's own, with one block that must survive each suspend.
    sleeper: Pool,
    kept: u64,
    /// How often each action worked, and how often memory ran out.
    tally: BTreeMap<&'static str, u64>,
}

impl<'a> Worker<'a> {
    fn new(rig: &'a Rig, lender: &'a Lender, seed: u64) -> Self {
        let sleeper = rig.ascend.named_pool(seed as u32 % 2, &seed.to_string()).unwrap();
        let kept = sleeper.allocate(KEPT_BYTES).unwrap();
        rig.upload(&pattern(KEPT_BYTES, kept), kept).unwrap();
        let (rng, streams) = (Rng::with_seed(seed), [0, 1].map(|device| rig.stream(device)));
        Self { rig, lender, rng, streams, blocks: Vec::new(), sleeper, kept, tally: BTreeMap::new() }
    }

    fn step(&mut self) {
        let device = self.rng.usize(..2);
        let (name, result) = match if self.blocks.is_empty() { 0 } else { self.rng.u8(..100) } {
            0..28 => ("allocate", self.allocate(device)),
            28..50 => return self.free(),
            50..58 => ("queued copy", self.queue_copy(device)),
            58..66 => ("blocking copy", self.copy_now(device)),
            66..70 => ("transfer", self.transfer()),
            70..76 => ("lend", self.lend(device)),
            76..81 => ("suspend", self.sleep()),
            81..85 => ("capture", self.capture(device)),
            85..91 => ("destroy", self.use_new_stream()),
            91..94 => ("clear", self.rig.ascend.clear().map(drop)),
            _ => return self.start_burst(),
        };
        match result {
            Ok(()) => *self.tally.entry(name).or_default() += 1,
            Err(Error::OutOfMemory(_)) => *self.tally.entry("out of memory").or_default() += 1,
            // A wait that another thread's capture cuts short counts as timed out.
            Err(
                Error::Driver(_) | Error::Refused(Refusal::Capturing | Refusal::Busy | Refusal::TimedOut),
            ) => {}
            Err(error) => panic!("{name}: {error}"),
        }
    }

    fn start_burst(&mut self) {
        let call = self.rng.bool().then(|| TARGETS[self.rng.usize(..TARGETS.len())].into());
        let skip = if call.is_some() { 0 } else { self.rng.u64(..100) };
        self.rig.sim.fail(Failure { call, skip, times: self.rng.u64(2..16), code: None });
    }

    fn any_block(&mut self) -> Block {
        Block { ..self.blocks[self.rng.usize(..self.blocks.len())] }
    }

    fn allocate(&mut self, device: usize) -> Result<()> {
        let longest = if self.rng.bool() { 512 } else { MIB };
        let (len, word) = (8 * self.rng.u64(1..=longest), self.rng.u64(..));
        let (stream, kernels) = &self.streams[device];
        let addr = self.rig.ascend.malloc_on(len, stream)?;
        kernels.fill(addr, len, word);
        self.blocks.push(Block { addr, len, word, device });
        Ok(())
    }

    fn free(&mut self) {
        let Block { addr, len, word, device } = self.blocks.swap_remove(self.rng.usize(..self.blocks.len()));
        self.streams[device].1.check(addr, len, word);
        self.rig.ascend.free(addr).unwrap();
    }

    fn queue_copy(&mut self, device: usize) -> Result<()> {
        let Block { addr, len, word, .. } = self.any_block();
        let (ascend, (stream, kernels), len) = (&self.rig.ascend, &self.streams[device], len.min(4096));
        let copy = ascend.malloc_on(len, stream)?;
        // SAFETY: both blocks are the allocator's.
        let copied = unsafe { ascend.copy_on(addr, copy, len, stream) };
        copied.iter().for_each(|()| kernels.check(copy, len, word));
        ascend.free(copy).unwrap();
        copied
    }

    fn copy_now(&mut self, device: usize) -> Result<()> {
        let Block { addr, word, .. } = self.any_block();
        let copy = self.rig.ascend.malloc_on(8, &self.streams[device].0)?;
        let found = self.rig.copy(addr, copy, 8).and_then(|()| self.rig.download(copy, 8));
        self.rig.ascend.free(copy).unwrap();
        found.map(|found| assert_eq!(found, word.to_le_bytes()))
    }

    fn transfer(&mut self) -> Result<()> {
        let (ascend, sent) = (&self.rig.ascend, [self.rng.u64(..); 16]);
        let stream = &self.streams[self.rng.usize(..2)].0;
        let mut buffer = ascend.device_buffer(sent.len(), stream)?;
        buffer.upload(ascend.pinned_copy(&sent)?, stream)?;
        assert_eq!(*buffer.download(ascend.pinned_buffer(sent.len())?, stream)?.wait()?, sent);
        Ok(())
    }

    fn lend(&mut self, device: usize) -> Result<()> {
        let (stream, kernels) = &self.streams[device];
        self.lender.register(stream)?;
        if kernels.run_operator(self.rng.u64(1..3 * MIB), None).is_err() {
            return Err(self.lender.take_error(stream.as_raw()).expect("a callback failed"));
        }
        self.lender.unregister(stream.as_raw()).map(drop)
    }

    fn sleep(&mut self) -> Result<()> {
        if !self.sleeper.is_suspended() {
            self.sleeper.suspend(Contents::Save)?;
        }
        self.sleeper.resume()?;
        assert!(self.rig.download(self.kept, KEPT_BYTES)? == pattern(KEPT_BYTES, self.kept));
        Ok(())
    }

    /// On a new stream, since a capture that ACL refuses to end stays open for a while.
    fn capture(&mut self, device: usize) -> Result<()> {
        let (ascend, word) = (&self.rig.ascend, self.rng.u64(..));
        let (stream, kernels) = self.new_stream(device)?;
        let capture = GraphMemory::new(self.rig.pool(device as u32))?.capture(&stream)?;
        let temporary = ascend.malloc_on(4096, &stream)?;
        kernels.fill(temporary, 4096, word);
        kernels.check(temporary, 4096, word);
        ascend.free(temporary).unwrap();
        // SAFETY: the graph uses only its own memory.
        unsafe { capture.finish()?.launch(&stream) }
    }

    /// Destroys a stream while its work on a block is still queued.
    fn use_new_stream(&mut self) -> Result<()> {
        let Block { addr, len, word, device } = self.any_block();
        let (stream, kernels) = self.new_stream(device)?;
        stream.wait_for(&self.streams[device].0)?;
        self.rig.ascend.use_on(addr, &stream)?;
        kernels.check(addr, len, word);
        Ok(())
    }

    fn new_stream(&self, device: usize) -> Result<(Stream, couloir_sim::Stream)> {
        let stream = self.rig.ascend.runtime().create_stream(device as u32)?;
        self.rig.sim.set_context(self.streams[device].1.context());
        let kernels = self.rig.sim.adopt_stream(stream.as_raw() as u64);
        Ok((stream, kernels))
    }
}

fn run(seed: u64, tally: &mut BTreeMap<&'static str, u64>) {
    let machine = Machine::default()
        .capacity(64 * MIB)
        .peer_access(seed % 4 < 3)
        .busy_unmaps(seed % 3)
        .aliasing(seed % 4 != 2);
    let rig = Rig::with(Sim::new(machine), |config| {
        config.mode = Some(if seed & 1 == 0 { Mode::Steady } else { Mode::Tight });
    });
    let lender = Lender::new(&rig.ascend);
    let mut workers: Vec<_> =
        (0..THREADS).map(|index| Worker::new(&rig, &lender, seed << 8 | index)).collect();
    let (all_done, one_at_a_time) = (Barrier::new(workers.len()), Mutex::new(()));
    thread::scope(|scope| {
        for worker in &mut workers {
            scope.spawn(|| {
                let outcome = catch_unwind(AssertUnwindSafe(|| (0..STEPS).for_each(|_| worker.step())));
                all_done.wait();
                outcome.unwrap_or_else(|panic| resume_unwind(panic));
                // Only the thread that began a capture can end it. Another's may still make this call refuse.
                let _turn = one_at_a_time.lock();
                rig.sim.stop_failing();
                assert!(matches!(rig.ascend.clear(), Ok(_) | Err(Error::Refused(Refusal::Capturing))));
            });
        }
    });
    assert!(rig.sim.injected_failures() > 100, "seed {seed}");

    for worker in &mut workers {
        (0..worker.blocks.len()).for_each(|_| worker.free());
    }
    rig.ascend.clear().unwrap();
    for mut worker in workers {
        worker.sleep().unwrap();
        worker.sleeper.check().unwrap();
        worker.tally.into_iter().for_each(|(name, count)| *tally.entry(name).or_default() += count);
    }
    drop(lender);
    rig.ascend.clear().unwrap();
    for device in [0, 1] {
        rig.pool(device).check().unwrap();
        assert_eq!(rig.pool(device).stats().held_bytes, 0, "seed {seed}");
        *tally.entry("stitched").or_default() += rig.pool(device).stats().stitched_bytes;
        assert_eq!(rig.ascend.budget(device).unwrap().held(), rig.sim.physical(device).now, "seed {seed}");
    }
    rig.finish();
}

#[test]
fn bursts_of_failures_on_full_devices_leave_the_right_data_and_no_leak() {
    let seeds = std::env::var("COULOIR_SEEDS").map_or(100_u64, |seeds| seeds.parse().unwrap());
    let mut tally = BTreeMap::new();
    for seed in 0..seeds.div_ceil(25) {
        println!("seed {seed}");
        run(seed, &mut tally);
    }
    println!("{tally:?}");
    assert!(
        tally.len() == 11 && tally["stitched"] > 64 * MIB,
        "each action worked, and memory ran out: {tally:?}"
    );
}
