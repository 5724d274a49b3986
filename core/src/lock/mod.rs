//! The ready-made locks, and the mutex that the core builds from any lock.

/// A spin lock, for targets that have compare-and-swap. An interrupt handler must use the `try_` calls with it.
#[cfg(all(feature = "spin", target_has_atomic = "8"))]
pub type Spin = spin::mutex::SpinMutex<()>;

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

/// Spins for a moment while another thread gets on, unless `L` masks interrupts: a handler would wait for the code that it
/// has interrupted. Returns whether it did.
#[cfg_attr(not(feature = "critical-section"), expect(clippy::extra_unused_type_parameters))]
pub(crate) fn spin_briefly<L: lock_api::RawMutex>() -> bool {
    #[cfg(feature = "critical-section")]
    if Raw::<L>::MAY_MASK && Raw::<L>::masks() {
        return false;
    }
    (0..1000).for_each(|_| core::hint::spin_loop());
    true
}
