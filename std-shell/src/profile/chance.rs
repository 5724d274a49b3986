//! Which blocks are sampled, and how many each one stands for.
//!
//! Every byte has the same chance, and a block is sampled if any of its bytes is. The functions of `libm` are the
//! crate's, since the C library's would load another shared library into every process.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::os::threads::now;

/// The mean number of bytes from one sample to the next.
pub(super) const PERIOD: usize = 512 << 10;

static SEED: AtomicU64 = AtomicU64::new(0);

pub(super) fn seed() {
    SEED.store(now(libc::CLOCK_REALTIME).as_nanos() as u64, Relaxed);
}

/// Draws how many more allocations of `size` bytes pass before one is sampled.
pub(crate) fn calls_until_sample(size: usize) -> u32 {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let uniform = 1.0 - fastrand::Rng::with_seed(SEED.fetch_add(GOLDEN_RATIO, Relaxed)).f64();
    (-libm::log(uniform) * PERIOD as f64 / size.max(1) as f64) as u32
}

/// How many blocks a sampled one of `size` bytes stands for: the inverse of its chance.
pub(super) fn weight(size: usize) -> f64 {
    -1.0 / libm::expm1(-(size.max(1) as f64) / PERIOD as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimate_has_no_bias_at_any_size() {
        const SAMPLES: u32 = 200_000;
        for size in [1, 16, 4000, 100 << 10, PERIOD, 3 << 20, 1 << 30] {
            let calls: f64 = (0..SAMPLES).map(|_| f64::from(calls_until_sample(size)) + 1.0).sum();
            let ratio = f64::from(SAMPLES) * weight(size) / calls;
            // Nine standard deviations.
            assert!((ratio - 1.0).abs() < 0.02, "{ratio} at {size} bytes");
        }
    }
}
