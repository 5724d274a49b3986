//! The `check` feature: a table of live blocks, outside the heap, against which each free is checked. Without the feature
//! it is nothing.

use std::alloc::Layout;
use std::ptr::NonNull;

cfg_if::cfg_if! {
    if #[cfg(feature = "check")] {
        use crate::os::{complain, lock::HeapLock, memory::OsTables};

        #[derive(Default)]
        pub(super) struct Checker(lock_api::Mutex<HeapLock, hashbrown::HashMap<usize, Layout, foldhash::fast::FixedState, OsTables>>);

        impl Checker {
            pub(super) fn add(&self, block: NonNull<u8>, layout: Layout) {
                self.0.lock().insert(block.addr().get(), layout);
            }

            /// Forgets a block and returns its layout, or ends the process. `is_ours` tells a double free from a foreign one.
            pub(super) fn remove(&self, block: NonNull<u8>, layout: Option<Layout>, is_ours: impl FnOnce() -> bool) -> Layout {
                let found = self.0.lock().remove(&block.addr().get());
                match (found, layout) {
                    (Some(found), Some(given)) if found != given => complain(format_args!(
                        "wrong layout: {block:p} has {} bytes aligned to {}, not {} aligned to {}",
                        found.size(), found.align(), given.size(), given.align(),
                    )),
                    (Some(found), _) => return found,
                    _ if is_ours() => complain(format_args!("double free: {block:p} is in the heap, but no live block starts there")),
                    _ => complain(format_args!("foreign pointer: {block:p} is not in this heap")),
                }
                std::process::abort()
            }

            pub(super) fn before_fork(&self) {
                std::mem::forget(self.0.lock());
            }

            /// # Safety
            ///
            /// This thread must have called `before_fork`.
            pub(super) unsafe fn after_fork(&self) {
                // SAFETY: the caller's promise.
                unsafe { self.0.force_unlock() };
            }
        }
    } else {
        #[derive(Default)]
        pub(super) struct Checker(());

        impl Checker {
            pub(super) fn add(&self, _: NonNull<u8>, _: Layout) {}

            pub(super) fn remove(&self, _: NonNull<u8>, _: Option<Layout>, _: impl FnOnce() -> bool) -> Layout {
                Layout::new::<u8>()
            }

            pub(super) fn before_fork(&self) {}

            /// # Safety
            ///
            /// As with the feature.
            pub(super) unsafe fn after_fork(&self) {}
        }
    }
}

/// Every call of a checking build takes the slow path, which is where the checks are.
pub(super) const HAS_WARM_PATH: bool = !cfg!(feature = "check");
