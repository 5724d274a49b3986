//! How much of a region is live when a heap first fails.

use std::alloc::{GlobalAlloc, Layout};

use fastrand::Rng;

use super::churn::Sizes;

/// Random calls that allocate more than they free.
#[derive(Clone, Copy, Debug)]
pub struct Growth {
    /// The sizes.
    pub sizes: Sizes,
    /// For every five allocations, how many frees there are.
    pub frees: u8,
    /// And how many reallocations, each to a new size of up to three times a drawn one.
    pub reallocs: u8,
    /// Whether a quarter of the blocks are aligned to 16 or more, a sixteenth to 32 or more, and so on.
    pub aligned: bool,
}

impl Growth {
    /// Five allocations for every two frees.
    pub const fn plain(sizes: Sizes) -> Self {
        Self { sizes, frees: 2, reallocs: 0, aligned: false }
    }

    /// The proportions of `talc`'s own benchmark: five allocations, one free and four reallocations.
    pub const fn with_reallocs(sizes: Sizes) -> Self {
        Self { sizes, frees: 1, reallocs: 4, aligned: true }
    }

    /// Runs until a call fails, and returns the live bytes then. They are not freed.
    pub fn live_at_first_failure(self, heap: &impl GlobalAlloc, seed: u64) -> usize {
        let mut rng = Rng::with_seed(seed);
        let mut blocks: Vec<(*mut u8, Layout)> = Vec::new();
        while self.step(heap, &mut rng, &mut blocks) {}
        blocks.iter().map(|(_, layout)| layout.size()).sum()
    }

    fn step(self, heap: &impl GlobalAlloc, rng: &mut Rng, blocks: &mut Vec<(*mut u8, Layout)>) -> bool {
        let (action, size) = (rng.u8(..self.frees + self.reallocs + 5), self.sizes.draw(rng).size());
        let layout = |size, align| Layout::from_size_align(size, align).expect("a small size");
        if blocks.is_empty() || action >= self.frees + self.reallocs {
            let new = layout(size, if self.aligned { 8 << (rng.u16(..).trailing_zeros() / 2) } else { 8 });
            // SAFETY: sizes are at least one.
            let block = unsafe { heap.alloc(new) };
            blocks.extend((!block.is_null()).then_some((block, new)));
            return !block.is_null();
        }
        let (block, old) = blocks.swap_remove(rng.usize(..blocks.len()));
        if action < self.frees {
            // SAFETY: it is live, and now forgotten.
            unsafe { heap.dealloc(block, old) };
            return true;
        }
        let new = layout(rng.usize(1..=3 * size), old.align());
        // SAFETY: it is live, and whichever block is live afterwards is remembered.
        let moved = unsafe { heap.realloc(block, old, new.size()) };
        blocks.push(if moved.is_null() { (block, old) } else { (moved, new) });
        !moved.is_null()
    }
}
