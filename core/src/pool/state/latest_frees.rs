//! The frees that a launch may still follow, in a pool with [undeclared uses](crate::PoolConfig::undeclared_uses).
//!
//! Some operators drop their workspace, and only then queue the kernel that uses it. A grace period that began in that
//! gap would miss the kernel. So a thread's latest frees stay deferred until its next allocation, and only then count as
//! made. A thread may never allocate again, though, so their own stream can have them rather than grow, and anybody
//! rather than run out of memory.

use super::State;
use super::node::Payload;
use crate::placement::Node;
use crate::streams::StreamIndex;
use crate::table::{Id, NIL};
use crate::{After, Refusal};

/// An operator drops one workspace, and perhaps a few temporaries.
const MOST_OF_ONE_THREAD: usize = 8;
/// The oldest go beyond this. They are those of threads that have ended, or are idle.
const MOST_IN_ALL: usize = 256;
/// PyTorch's allocator keeps a block through a trim if a live one shares its segment, and only blocks below this size are
/// likely to. A program cannot count on more, and a trim must not leave much behind.
const LARGEST_KEPT_BY_TRIM: u64 = 32 << 20;

impl State {
    /// Frees the live block `id` for `thread`. It fails only before it has changed anything.
    #[inline(never)]
    pub(crate) fn free_as_latest(&mut self, id: Id, thread: usize) -> Result<(), Refusal> {
        let block = self.node(id).block();
        // The common case needs no list of uses: an empty one stands for its own stream's, which has not ended.
        if block.uses == NIL && !self.pins.holds(id) {
            self.set_aside_as_deferred(id);
        } else {
            self.defer(id, After::OwnStream, block.stream)?;
        }
        if self.latest_frees.len() >= MOST_OF_ONE_THREAD {
            self.release_oldest_if_many(thread);
        }
        if self.latest_frees.push((thread, id)).is_err() {
            self.end_spared_use(id);
        }
        Ok(())
    }

    #[inline(never)]
    fn release_oldest_if_many(&mut self, thread: usize) {
        let mut of_thread = self.latest_frees.iter().enumerate().filter(|(_, entry)| entry.0 == thread);
        let oldest = of_thread.next().filter(|_| of_thread.count() + 1 >= MOST_OF_ONE_THREAD);
        let dropped =
            oldest.map(|(index, _)| index).or((self.latest_frees.len() >= MOST_IN_ALL).then_some(0));
        if let Some((_, dropped)) = dropped.and_then(|index| self.latest_frees.remove(index)) {
            self.end_spared_use(dropped);
        }
    }

    /// `thread` is asking for memory, so it has queued its launches.
    #[inline(never)]
    pub(crate) fn release_latest_of_thread(&mut self, thread: usize) {
        self.release_latest_if(|freer, _| freer == thread);
    }

    /// Returns whether there were any.
    pub(crate) fn release_latest_of_stream(&mut self, own: StreamIndex) -> bool {
        self.release_latest_if(|_, node| node.block().stream == own)
    }

    pub(crate) fn release_latest_for_trim(&mut self, thread: usize) {
        let largest_kept = if self.counters.live_blocks > 0 { LARGEST_KEPT_BY_TRIM } else { 0 };
        self.release_latest_if(|freer, node| freer == thread || node.len > largest_kept);
    }

    /// Returns whether there were any.
    pub(crate) fn release_latest_frees(&mut self) -> bool {
        self.release_latest_if(|_, _| true)
    }

    fn release_latest_if(&mut self, is_due: impl Fn(usize, &Node<Payload>) -> bool) -> bool {
        let (count, mut kept) = (self.latest_frees.len(), 0);
        for index in 0..count {
            let (thread, id) = self.latest_frees[index];
            if is_due(thread, self.node(id)) {
                self.end_spared_use(id);
            } else {
                self.latest_frees[kept] = (thread, id);
                kept += 1;
            }
        }
        self.latest_frees.truncate(kept);
        kept < count
    }
}
