//! Session arenas beside `bumpalo`, keyed look-ups, and threads on separate devices.

use std::alloc::Layout;
use std::hint::black_box;
use std::time::{Duration, Instant};

use allocator_api2::alloc::Allocator;
use couloir::manager::{MemManager, MemType, MemoryManager};
use couloir::{Arena, BackendKind, Config, HostArena};

/// The blocks of one session.
pub const BLOCKS: usize = 1000;

/// Something that allocates blocks and frees them all at once.
pub trait Bump {
    /// The address of a new block.
    fn take(&self, layout: Layout) -> u64;
    /// Frees every block.
    fn clear(&mut self);
}

impl Bump for bumpalo::Bump {
    #[inline]
    fn take(&self, layout: Layout) -> u64 {
        self.alloc_layout(layout).as_ptr() as u64
    }

    fn clear(&mut self) {
        self.reset();
    }
}

impl Bump for Arena {
    #[inline]
    fn take(&self, layout: Layout) -> u64 {
        self.allocate_aligned(layout.size() as u64, layout.align() as u64).unwrap().addr()
    }

    fn clear(&mut self) {
        self.reset().unwrap();
    }
}

impl Bump for HostArena {
    #[inline]
    fn take(&self, layout: Layout) -> u64 {
        self.allocate(layout).unwrap().cast::<u8>().as_ptr() as u64
    }

    fn clear(&mut self) {
        self.reset().unwrap();
    }
}

/// A session's requests, of up to `largest` bytes and aligned to between 8 and 64.
pub fn session(largest: usize) -> Vec<Layout> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..BLOCKS)
        .map(|_| Layout::from_size_align(random.usize(1..=largest), 8 << random.u32(..4)).unwrap())
        .collect()
}

/// Allocates every block of a session, and resets the arena.
#[inline(never)]
pub fn run_session(arena: &mut impl Bump, session: &[Layout]) {
    session.iter().for_each(|&layout| _ = black_box(arena.take(layout)));
    arena.clear();
}

/// A manager on the host backend. A warm call makes no driver call, so it takes the same path as on a device.
pub fn manager() -> MemManager {
    let mut config = Config::default();
    (config.backend, config.use_env) = (Some(BackendKind::Host), false);
    let manager = MemManager::new(config);
    manager.initialize(&[MemType::HBM]).unwrap();
    manager
}

/// A manager with `count` keys, and those keys in random order.
pub fn with_keys(count: usize) -> (MemManager, Vec<String>) {
    let manager = manager();
    let mut keys: Vec<_> = (0..count).map(|layer| format!("model.layers.{layer:05}.mlp.weight")).collect();
    keys.iter()
        .for_each(|key| _ = manager.malloc_keyed(MemType::HBM, "weights", key.as_bytes(), 4096, 0).unwrap());
    fastrand::Rng::with_seed(1).shuffle(&mut keys);
    // Copying them makes the reading of the caller's own strings sequential.
    (manager, keys.clone())
}

/// The time for each of `devices` threads, on a device of its own, to make `rounds` warm allocations and frees.
pub fn on_devices(manager: &MemManager, devices: u32, rounds: u64) -> Duration {
    let started = Instant::now();
    std::thread::scope(|scope| {
        for device in 0..devices {
            scope.spawn(move || {
                for _ in 0..rounds {
                    let addr = manager.malloc_memory(MemType::HBM, "activations", 4096, device).unwrap();
                    manager.free_memory(MemType::HBM, addr, device).unwrap();
                }
            });
        }
    });
    started.elapsed()
}
