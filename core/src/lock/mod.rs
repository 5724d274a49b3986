//! The ready-made locks, and the mutex that the core builds from any lock.

#[cfg(all(feature = "spin", target_has_atomic = "8"))]
pub(crate) mod spin;

cfg_if::cfg_if! {
    if #[cfg(feature = "critical-section")] {
        pub(crate) mod masking;
        use masking::Masking as Raw;
    } else {
        type Raw<L> = L;
    }
}

/// Guards must be dropped in the reverse of the order in which they were taken, and never be given to other code.
pub(crate) type Mutex<L, T> = lock_api::Mutex<Raw<L>, T>;
pub(crate) type Guard<'a, L, T> = lock_api::MutexGuard<'a, Raw<L>, T>;
