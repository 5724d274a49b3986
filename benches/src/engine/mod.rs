//! The recorded traces, replayed on the placer and the pool beside `offset-allocator`.

mod contenders;
pub mod memory;

use std::path::{Path, PathBuf};

pub use contenders::{Contender, LockedPool, Offset, Placement};
use couloir_cli::trace::{self, Event, Summary};

/// The recorded traces, or those in the folder that `COULOIR_BENCH_TRACES` names, in name order.
pub fn trace_files() -> Vec<PathBuf> {
    let recorded = || Path::new(env!("CARGO_MANIFEST_DIR")).join("traces");
    let folder = std::env::var_os("COULOIR_BENCH_TRACES").map_or_else(recorded, PathBuf::from);
    let files = folder.read_dir().expect("a folder of traces").map(|entry| entry.expect("a file").path());
    let mut files: Vec<_> = files.filter(|path| path.to_string_lossy().ends_with(".csv.gz")).collect();
    files.sort();
    files
}

/// A trace's name, without its folder and endings.
pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().replace(".csv.gz", "")
}

/// One pass over a trace that leaves nothing live, so that it can be repeated.
pub struct Pass {
    /// The trace's events, then a free of each block that is left.
    pub events: Vec<Event>,
    summary: Summary,
}

impl Pass {
    /// Reads a trace.
    pub fn load(path: &Path) -> Self {
        let (mut events, summary) = trace::load(path).expect("a readable trace");
        let mut live = vec![false; summary.slots as usize];
        for event in &events {
            if let Event::Alloc { slot, .. } | Event::Free { slot } = *event {
                live[slot as usize] ^= true;
            }
        }
        events
            .extend((0..summary.slots).filter(|&slot| live[slot as usize]).map(|slot| Event::Free { slot }));
        events.push(Event::Step);
        Self { events, summary }
    }
}

/// A contender with its live blocks.
pub struct Replay<C: Contender> {
    contender: C,
    blocks: Vec<Option<C::Block>>,
}

impl<C: Contender> Replay<C> {
    /// A contender that has been through the pass often enough to be warm.
    pub fn warm(pass: &Pass) -> Self {
        let mut replay = Self::cold(pass);
        (0..3).for_each(|_| replay.run(pass));
        replay
    }

    fn cold(pass: &Pass) -> Self {
        Self { contender: C::new(), blocks: vec![None; pass.summary.slots as usize] }
    }

    /// Plays the whole pass.
    #[inline(never)]
    pub fn run(&mut self, pass: &Pass) {
        pass.events.iter().for_each(|&event| self.apply(event));
    }

    /// Plays one event.
    #[inline(always)]
    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Alloc { slot, bytes, stream, .. } => {
                self.blocks[slot as usize] = Some(self.contender.allocate(bytes, stream))
            }
            Event::Free { slot } => self.contender.free(self.block(slot)),
            Event::Use { slot, stream } => self.contender.use_on(self.block(slot), stream),
            Event::Step => self.contender.step(),
            // The peers have nothing like them.
            Event::Withdraw { .. } | Event::Release { .. } => {}
        }
    }

    #[inline(always)]
    fn block(&self, slot: u32) -> C::Block {
        self.blocks[slot as usize].expect("a live block")
    }
}

/// Peak live bytes over the highest address reached, for a contender whose range starts at 0.
pub fn fill<C: Contender>(pass: &Pass) -> f64 {
    let (mut replay, mut highest) = (Replay::<C>::cold(pass), 0);
    for &event in &pass.events {
        replay.apply(event);
        if let Event::Alloc { slot, bytes, .. } = event {
            highest = highest.max(C::address(replay.block(slot)) + bytes);
        }
    }
    pass.summary.peak_live_bytes as f64 / highest as f64
}
