//! How many device addresses this process's pools have reserved. All its devices draw on one window.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const GIB: u64 = 1 << 30;
/// Half of the driver's 5.25 TiB. The rest is for live blocks, new pools and other users of ACL.
const PLENTY: u64 = 2688 * GIB;

#[derive(Default)]
pub(crate) struct AddressCount(AtomicU64);

impl AddressCount {
    pub(crate) fn add(&self, len: u64) {
        self.0.fetch_add(taken_by(len), Relaxed);
    }

    pub(crate) fn remove(&self, len: u64) {
        self.0.fetch_sub(taken_by(len), Relaxed);
    }

    pub(crate) fn is_short(&self) -> bool {
        self.0.load(Relaxed) > PLENTY
    }
}

fn taken_by(len: u64) -> u64 {
    if len > GIB / 2 { len.next_multiple_of(GIB) } else { len }
}
