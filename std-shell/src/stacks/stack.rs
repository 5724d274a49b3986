//! The calling thread's stack.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::time::Duration;

use crate::os::fork::{Link, Member};
use crate::os::threads::{current, wait_until};

/// The innermost frames are kept. Each costs the unwinder about 2,000 instructions.
const DEPTH: usize = 48;

/// The threads that are in the unwinder, which may allocate, and so come back here.
static UNWINDING: [AtomicUsize; 128] = [const { AtomicUsize::new(0) }; 128];
static IS_FORKING: AtomicBool = AtomicBool::new(false);

/// Return addresses, or the keys of an interpreter's lines. The innermost is first.
#[derive(Clone, Hash)]
pub(crate) struct Stack {
    frames: [usize; DEPTH],
    depth: usize,
    pub(crate) is_interpreted: bool,
}

impl Stack {
    /// It is empty where unwinding would not be safe.
    #[inline(always)]
    pub(crate) fn here() -> Self {
        Self::innermost(DEPTH, DEPTH)
    }

    /// Likewise, with at most so many `interpreted` frames, or else `native` ones.
    #[inline(always)]
    pub(crate) fn innermost(interpreted: usize, native: usize) -> Self {
        let mut stack = Self { frames: [0; DEPTH], depth: 0, is_interpreted: true };
        super::interpreter::trace(|line| stack.push(line) && stack.depth < interpreted);
        if stack.depth > 0 {
            return stack;
        }
        stack.is_interpreted = false;
        as_unwinder(|may_unwind| {
            if may_unwind && !IS_FORKING.load(SeqCst) {
                // SAFETY: on Linux this is `_Unwind_Backtrace`, which any number of threads may call at once.
                unsafe {
                    backtrace::trace_unsynchronized(|frame| {
                        stack.push(frame.ip().addr()) && stack.depth < native
                    })
                };
            }
        });
        stack
    }

    /// Returns whether there is room for more.
    fn push(&mut self, frame: usize) -> bool {
        if frame != 0 && self.depth < DEPTH {
            self.frames[self.depth] = frame;
            self.depth += 1;
        }
        self.depth < DEPTH
    }

    pub(crate) fn frames(&self) -> &[usize] {
        &self.frames[..self.depth]
    }
}

/// Runs `work` as a thread that is in the unwinder, so that no sample goes there again. It is told whether it may itself.
#[inline(always)]
pub fn as_unwinder<T>(work: impl FnOnce(bool) -> T) -> T {
    let me = current();
    let is_in = UNWINDING.iter().any(|slot| slot.load(Relaxed) == me);
    let slot = UNWINDING.iter().find(|slot| !is_in && slot.compare_exchange(0, me, SeqCst, Relaxed).is_ok());
    let result = work(slot.is_some());
    slot.inspect(|slot| slot.store(0, SeqCst));
    result
}

/// Keeps threads out of the unwinder during a fork, since the child would find its locks taken.
struct Unwinders;

/// Comes before the first stack is taken. It does not allocate, and only the first call counts.
pub(crate) fn join_fork_registry() {
    static HAS_JOINED: AtomicBool = AtomicBool::new(false);
    static LINK: Link = Link::new();
    if !HAS_JOINED.swap(true, Relaxed) {
        // SAFETY: both are static.
        unsafe { LINK.join(&Unwinders) };
    }
}

impl Member for Unwinders {
    fn before_fork(&self) {
        IS_FORKING.store(true, SeqCst);
        // The wait has an end, since an unwinder may itself be waiting for a lock of the thread that forks.
        let all_left = || UNWINDING.iter().all(|slot| slot.load(SeqCst) == 0).then_some(());
        let _ = wait_until(Duration::from_secs(1), all_left);
    }

    unsafe fn after_fork(&self, in_child: bool) {
        if in_child {
            UNWINDING.iter().for_each(|slot| slot.store(0, Relaxed));
        }
        IS_FORKING.store(false, SeqCst);
    }
}
