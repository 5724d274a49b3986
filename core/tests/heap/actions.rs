//! Runs a list of actions, decoded from bytes, on an allocator, beside a model that shares no code with it.
//! The property tests of both heaps and the fuzz target use it.

use std::alloc::{GlobalAlloc, Layout};
use std::collections::BTreeMap;

/// The bytes that make one action.
pub(crate) const ACTION_BYTES: usize = 5;
/// Of a longer block, only this many bytes at each end are written and checked.
const MARKED: usize = 256;

struct Block {
    start: *mut u8,
    layout: Layout,
    mark: u8,
}

impl Block {
    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the block is live, and the tests lend only initialised memory.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.layout.size()) }
    }

    fn write_marks(&mut self) {
        let (size, mark) = (self.layout.size(), self.mark);
        self.bytes()[..size.min(MARKED)].fill(mark);
        self.bytes()[size.saturating_sub(MARKED)..].fill(mark);
    }

    /// Checks the marks written when the block had `size` bytes, as far as it still reaches.
    fn check_marks(&mut self, size: usize) {
        let (kept, mark) = (size.min(self.layout.size()), self.mark);
        let bytes = &self.bytes()[..kept];
        let mut marked = bytes.iter().take(MARKED).chain(bytes.iter().skip(size.saturating_sub(MARKED)));
        assert!(marked.all(|&byte| byte == mark), "a block of {size} bytes was overwritten");
    }
}

/// The live blocks of one allocator.
pub(crate) struct Model<'a, A: GlobalAlloc> {
    heap: &'a A,
    blocks: Vec<Block>,
    ends_by_start: BTreeMap<usize, usize>,
    /// The sum of their sizes.
    pub(crate) live: usize,
}

impl<'a, A: GlobalAlloc> Model<'a, A> {
    /// Runs `actions` with sizes and alignments of up to `2^largest_power`, then frees what is left. Some actions
    /// are left to `other`, which gets a number to choose by.
    pub(crate) fn run(heap: &'a A, actions: &[u8], largest_power: u8, mut other: impl FnMut(&Self, usize)) {
        let mut model = Self { heap, blocks: Vec::new(), ends_by_start: BTreeMap::new(), live: 0 };
        for &[kind, scale, low, high, which] in actions.as_chunks::<ACTION_BYTES>().0 {
            let number = usize::from(u16::from_le_bytes([low, high]));
            let power = scale % (largest_power + 1);
            let size = ((number as u64) << power >> 16) as usize + 1;
            let align = 1 << if which < 224 { which % 5 } else { which % (largest_power + 1) };
            let layout = Layout::from_size_align(size, align).unwrap();
            let victim = (usize::from(which) << 8 | usize::from(low)).checked_rem(model.blocks.len());
            match (kind, victim) {
                (0..90, _) => model.allocate(layout, false, kind),
                (90..110, _) => model.allocate(layout, true, kind),
                (110..112, _) => (0..low).for_each(|mark| model.allocate(layout, false, mark)),
                (112..200, Some(victim)) => model.free(victim),
                (200..202, Some(victim)) => {
                    (victim..model.blocks.len()).rev().for_each(|last| model.free(last))
                }
                (202..250, Some(victim)) => model.reallocate(victim, size),
                _ => other(&model, number),
            }
        }
        while !model.blocks.is_empty() {
            model.free(0);
        }
    }

    fn allocate(&mut self, layout: Layout, zeroed: bool, mark: u8) {
        // SAFETY: sizes are at least one.
        let start = unsafe { if zeroed { self.heap.alloc_zeroed(layout) } else { self.heap.alloc(layout) } };
        if !start.is_null() {
            let mut block = Block { start, layout, mark: mark | 1 };
            assert!(!zeroed || block.bytes() == vec![0; layout.size()], "{layout:?} is not zeroed");
            self.admit(block);
        }
    }

    fn free(&mut self, index: usize) {
        let block = self.withdraw(index);
        // SAFETY: it is live, and the model has forgotten it.
        unsafe { self.heap.dealloc(block.start, block.layout) };
    }

    fn reallocate(&mut self, index: usize, size: usize) {
        let mut block = self.withdraw(index);
        let old = block.layout;
        // SAFETY: it is live, and the size is at least one.
        let start = unsafe { self.heap.realloc(block.start, old, size) };
        if !start.is_null() {
            (block.start, block.layout) = (start, Layout::from_size_align(size, old.align()).unwrap());
        }
        block.check_marks(old.size());
        self.admit(block);
    }

    fn admit(&mut self, mut block: Block) {
        let (start, size) = (block.start.addr(), block.layout.size());
        assert_eq!(start % block.layout.align(), 0, "{:?} is misaligned", block.layout);
        let below = self.ends_by_start.range(..start + size).next_back();
        assert!(below.is_none_or(|(_, &end)| end <= start), "{:?} overlaps a live block", block.layout);
        self.ends_by_start.insert(start, start + size);
        self.live += size;
        block.write_marks();
        self.blocks.push(block);
    }

    fn withdraw(&mut self, index: usize) -> Block {
        let mut block = self.blocks.swap_remove(index);
        block.check_marks(block.layout.size());
        self.ends_by_start.remove(&block.start.addr());
        self.live -= block.layout.size();
        block
    }
}
