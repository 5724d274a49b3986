//! A heap over regions between canaries, and the actions that only such a heap has.

use std::alloc::{GlobalAlloc, Layout};

use couloir_core::{Heap, Refusal, Spin};

use crate::actions::Model;

const CANARY: u8 = 0xc6;
const GUARD: usize = 128;

/// Memory to lend, with canaries on both sides that are checked when it is dropped.
pub(crate) struct Region {
    buffer: Vec<u8>,
    offset: usize,
    len: usize,
}

impl Region {
    /// `len` bytes that start `misalignment` past a multiple of 64.
    pub(crate) fn new(len: usize, misalignment: usize) -> Self {
        let buffer = vec![CANARY; len + 3 * GUARD];
        let offset = GUARD + buffer.as_ptr().align_offset(64) + misalignment % 64;
        Self { buffer, offset, len }
    }

    /// # Safety
    ///
    /// The heap must not be used once the region is dropped.
    pub(crate) unsafe fn lend(&mut self, heap: &Heap<Spin>) -> Result<(), Refusal> {
        // SAFETY: the bytes lie in the buffer, and the caller keeps it.
        unsafe { heap.add_raw_region(self.buffer.as_mut_ptr().add(self.offset), self.len) }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let mut outside = self.buffer[..self.offset].iter().chain(&self.buffer[self.offset + self.len..]);
        assert!(outside.all(|&byte| byte == CANARY), "the heap wrote outside its region");
    }
}

/// Runs actions on a heap whose first region the first three bytes describe.
pub(crate) fn run(input: &[u8]) {
    let Some((&[power, extra, misalignment], actions)) = input.split_first_chunk() else { return };
    let (heap, power) = (Heap::<Spin>::new(), 12 + power % 10);
    let mut regions = Vec::new();
    let mut lend = |len, misalignment| {
        let mut region = Region::new(len, misalignment);
        // SAFETY: the regions are kept to the end.
        let _ = unsafe { region.lend(&heap) };
        regions.push(region);
    };
    lend((1 << power) + usize::from(extra), misalignment.into());
    Model::run(&heap, actions, power - 2, |model, number| match number % 16 {
        0 => lend(number >> (number >> 4 & 7), number >> 7),
        1 => drop(heap.reserve(number as u32 >> 9)),
        2 | 3 => allocate_the_largest(&heap),
        4 => heap.check().unwrap(),
        _ => assert!(number % 16 > 6 || heap.stats().live_bytes == model.live),
    });
    let stats = heap.stats();
    assert_eq!(
        (stats.live_bytes, stats.used_bytes),
        (0, stats.table_bytes),
        "every slab and block went back"
    );
    heap.check().unwrap();
}

fn allocate_the_largest(heap: &Heap<Spin>) {
    let layout = Layout::from_size_align(heap.stats().largest_available, 16).unwrap();
    if layout.size() > 0 {
        let block = heap.try_allocate(layout).expect("the largest free size can be allocated");
        // SAFETY: just allocated.
        unsafe { heap.dealloc(block.as_ptr(), layout) };
    }
}
