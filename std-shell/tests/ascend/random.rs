//! Random programs on several threads, streams and devices, with little memory and a driver that sometimes fails.

use std::thread;

use couloir::acl::{DeviceAllocator, Stream};
use couloir::{Error, Mode, Result};
use couloir_sim::Failure;
use fastrand::Rng;

use crate::support::*;

struct Block {
    addr: u64,
    len: u64,
    /// Every 8 bytes hold this, once the work on its stream has run.
    word: u64,
    stream: usize,
}

struct Program<'a> {
    rig: &'a Rig,
    rng: Rng,
    /// Two on each device.
    streams: Vec<(Stream, couloir_sim::Stream)>,
    blocks: Vec<Block>,
    allocations: u64,
}

impl Program<'_> {
    fn step(&mut self) -> Result<()> {
        let (ascend, action) = (&self.rig.ascend, self.rng.u8(..100));
        if self.blocks.is_empty() || action < 35 {
            let stream = self.rng.usize(..self.streams.len());
            let longest = if self.rng.bool() { 512 } else { MIB };
            let (len, word) = (8 * self.rng.u64(1..=longest), self.rng.u64(..));
            let addr = ascend.malloc_on(len, &self.streams[stream].0)?;
            self.streams[stream].1.fill(addr, len, word);
            self.blocks.push(Block { addr, len, word, stream });
            self.allocations += 1;
            return Ok(());
        }
        let index = self.rng.usize(..self.blocks.len());
        let Block { addr, len, word, stream } = self.blocks[index];
        let (own, kernels) = &self.streams[stream];
        match action {
            35..70 => {
                kernels.check(addr, len, word);
                self.blocks.swap_remove(index);
                ascend.free(addr).unwrap();
            }
            70..82 => {
                let (side, kernels) = &self.streams[stream ^ 1];
                side.wait_for(own)?;
                ascend.use_on(addr, side)?;
                kernels.check(addr, len, word);
            }
            82..90 => {
                let ((other, kernels), len) = (&self.streams[self.rng.usize(..4)], len.min(4096));
                let copy = ascend.malloc_on(len, other)?;
                // SAFETY: both blocks are the allocator's.
                let copied = unsafe { ascend.copy_on(addr, copy, len, other) };
                copied.iter().for_each(|()| kernels.check(copy, len, word));
                ascend.free(copy).unwrap();
                copied?;
            }
            90..96 => assert_eq!(self.rig.download(addr + len - 8, 8)?, word.to_le_bytes()),
            96..98 => drop(self.rig.pool(own.device()).trim(0)?),
            _ => self.rig.sim.fail(Failure { call: None, skip: self.rng.u64(..200), times: 1, code: None }),
        }
        Ok(())
    }
}

#[test]
fn random_programs_end_with_the_right_data_and_no_leak() {
    let seeds = std::env::var("COULOIR_SEEDS").map_or(100_u64, |seeds| seeds.parse().unwrap());
    // A program on the simulator takes as long as a dozen on the core's model.
    let seeds = seeds / 12;
    for seed in 0..seeds {
        let machine = Machine::default()
            .capacity(64 * MIB)
            .virtual_memory(seed & 1 == 0)
            .peer_access(seed % 3 > 0)
            .aliasing(seed % 8 != 6);
        let rig = Rig::with(Sim::new(machine), |config| {
            config.mode = Some(if seed & 2 == 0 { Mode::Steady } else { Mode::Tight });
            config.limit = (seed & 4 == 0).then_some(48 * MIB);
        });
        let program = |thread: u64| Program {
            rig: &rig,
            rng: Rng::with_seed(seed << 8 | thread),
            streams: [0, 0, 1, 1].map(|device| rig.stream(device)).into(),
            blocks: Vec::new(),
            allocations: 0,
        };
        let mut programs = [0, 1, 2].map(program);
        thread::scope(|scope| {
            for program in &mut programs {
                scope.spawn(|| {
                    for _ in 0..1000 {
                        let result = program.step();
                        assert!(
                            matches!(result, Ok(()) | Err(Error::OutOfMemory(_) | Error::Driver(_))),
                            "{result:?}"
                        );
                    }
                });
            }
        });
        assert!(rig.sim.injected_failures() > 0 && programs.iter().all(|program| program.allocations > 100));
        rig.sim.stop_failing();
        for program in programs {
            for Block { addr, len, word, stream } in program.blocks {
                program.streams[stream].1.check(addr, len, word);
            }
        }
        [0, 1].into_iter().for_each(|device| rig.pool(device).check().unwrap());
        rig.finish();
    }
}
