//! Random sizes, replaced in random order.

use std::alloc::{GlobalAlloc, Layout};

use fastrand::Rng;

const ALIGN: usize = 8;

/// How sizes are drawn.
#[derive(Clone, Copy, Debug)]
pub enum Sizes {
    /// Each size below this one is as likely.
    Uniform(usize),
    /// Each octave below this power of two is as likely, from 8 bytes up, which is nearer to real programs.
    Octaves(usize),
}

impl Sizes {
    /// Draws a layout.
    #[inline(always)]
    pub fn draw(self, rng: &mut Rng) -> Layout {
        let size = match self {
            Self::Uniform(limit) => rng.usize(1..limit),
            Self::Octaves(limit) => {
                let low = 1 << rng.u32(3..limit.ilog2());
                rng.usize(low..2 * low)
            }
        };
        // SAFETY: no workload's limit is near `isize::MAX`, and the alignment is a power of two.
        unsafe { Layout::from_size_align_unchecked(size.min(isize::MAX as usize / 2), ALIGN) }
    }
}

/// What a [`Churn`] does.
#[derive(Clone, Copy, Debug)]
pub struct Mix {
    /// Its name in reports.
    pub name: &'static str,
    /// The sizes.
    pub sizes: Sizes,
    /// How many blocks are live.
    pub blocks: usize,
    /// Of 256 steps, how many are a `realloc` to a new random size.
    pub reallocs: u8,
}

impl Mix {
    /// Sizes below 512 bytes.
    pub const SMALL: Self = Self { name: "below_512", sizes: Sizes::Uniform(512), blocks: 4096, reallocs: 0 };
    /// Sizes up to 64 KiB, where a quarter of the steps are a `realloc`.
    pub const LARGE: Self =
        Self { name: "to_64k_realloc", sizes: Sizes::Uniform(64 << 10), blocks: 512, reallocs: 64 };
    /// The same, with as many blocks in each octave.
    pub const OCTAVES: Self =
        Self { name: "to_64k_by_octave_realloc", sizes: Sizes::Octaves(64 << 10), ..Self::LARGE };
    /// Sizes up to 64 KiB with no `realloc`, so that no copying hides the allocator's own time.
    pub const LARGE_NO_REALLOC: Self = Self { name: "to_64k", reallocs: 0, ..Self::LARGE };
    /// All of them.
    pub const ALL: [Self; 4] = [Self::SMALL, Self::LARGE, Self::OCTAVES, Self::LARGE_NO_REALLOC];
}

/// A set of live blocks, in which each step replaces one. Every allocator gets the same steps.
pub struct Churn<'a, A: GlobalAlloc> {
    heap: &'a A,
    mix: Mix,
    rng: Rng,
    blocks: Vec<(*mut u8, Layout)>,
}

impl<'a, A: GlobalAlloc> Churn<'a, A> {
    /// Allocates the blocks.
    pub fn new(heap: &'a A, mix: Mix, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let layouts = (0..mix.blocks).map(|_| mix.sizes.draw(&mut rng));
        // SAFETY: sizes are at least one.
        let blocks = layouts.map(|layout| (touch(unsafe { heap.alloc(layout) }), layout)).collect();
        Self { heap, mix, rng, blocks }
    }

    /// A free and an allocation, or a `realloc`. The new block's first byte is written.
    #[inline]
    pub fn step(&mut self) {
        let (choice, new) = (self.rng.u64(..), self.mix.sizes.draw(&mut self.rng));
        let index = ((choice >> 32) * self.blocks.len() as u64) >> 32;
        let entry = &mut self.blocks[index as usize];
        // SAFETY: the entry is a live block with its layout, and is replaced.
        let block = unsafe {
            if (choice as u8) < self.mix.reallocs {
                self.heap.realloc(entry.0, entry.1, new.size())
            } else {
                self.heap.dealloc(entry.0, entry.1);
                self.heap.alloc(new)
            }
        };
        *entry = (touch(block), new);
    }
}

impl<A: GlobalAlloc> Drop for Churn<'_, A> {
    fn drop(&mut self) {
        // SAFETY: each entry is a live block with its layout.
        self.blocks.drain(..).for_each(|(block, layout)| unsafe { self.heap.dealloc(block, layout) });
    }
}

/// Writes the first byte of a block that was just allocated.
#[inline]
pub(super) fn touch(block: *mut u8) -> *mut u8 {
    if block.is_null() {
        eprintln!("the benchmark's heap is too small");
        std::process::abort();
    }
    // SAFETY: the block has at least one byte.
    unsafe { block.write_volatile(1) };
    block
}
