//! The program's own list of the device ranges in use, against which every answer of couloir is checked.

use alloc::vec::Vec;
use core::cell::RefCell;

use couloir_core::{Block, Range, Request};
use critical_section::Mutex;

use crate::POOL;

/// In address order.
static IN_USE: Mutex<RefCell<Vec<Range>>> = Mutex::new(RefCell::new(Vec::new()));

/// Notes a new range, which must be backed and overlap no other.
pub fn claim(range: Range) {
    assert!(POOL.backend().backs(range), "a new block is not backed");
    critical_section::with(|section| {
        let mut in_use = IN_USE.borrow_ref_mut(section);
        let index = in_use.partition_point(|other| other.end() <= range.addr);
        assert!(in_use.get(index).is_none_or(|above| above.addr >= range.end()), "two blocks overlap");
        in_use.insert(index, range);
    });
}

/// Forgets a range that is about to be freed. It must have stayed backed.
pub fn surrender(range: Range) {
    assert!(POOL.backend().backs(range), "a live block lost its pages");
    critical_section::with(|section| {
        let mut in_use = IN_USE.borrow_ref_mut(section);
        let index = in_use.binary_search_by_key(&range.addr, |other| other.addr).unwrap();
        in_use.remove(index);
    });
}

/// A checked block of the pool.
pub struct Owned(Block, u64);

impl Owned {
    pub fn allocate(size: u64, align: u64) -> Self {
        let block = POOL.allocate(Request::new(size).align(align)).unwrap();
        assert_eq!(block.addr() % align, 0);
        claim(Range::new(block.addr(), size));
        Self(block, size)
    }

    pub fn free(self) {
        surrender(Range::new(self.0.addr(), self.1));
        POOL.free(self.0).unwrap();
    }
}
