//! Three functions hold 2 GiB of addresses each, and a fourth has freed its own. To see that:
//!
//! ```sh
//! cargo build -p couloir-examples --example who_holds_it
//! COULOIR_PROFILE=heap.pb target/debug/examples/who_holds_it
//! pprof -top heap.pb
//! ```

use std::hint::black_box;

#[global_allocator]
static HEAP: couloir::HostHeap = couloir::HostHeap::new();

#[inline(always)]
fn fill(size: usize) -> Vec<Vec<u8>> {
    let mut blocks = Vec::new();
    for _ in 0..(2 << 30) / size {
        blocks.push(Vec::with_capacity(size));
    }
    black_box(blocks)
}

#[inline(never)]
fn small() -> Vec<Vec<u8>> {
    fill(16 << 10)
}

#[inline(never)]
fn medium() -> Vec<Vec<u8>> {
    fill(256 << 10)
}

#[inline(never)]
fn large() -> Vec<Vec<u8>> {
    fill(64 << 20)
}

#[inline(never)]
fn freed() {
    drop(fill(128 << 10));
}

fn main() -> couloir::Result<()> {
    freed();
    let held = [small(), medium(), large()];
    println!("{} are live", couloir::format_size(HEAP.live_bytes() as u64));
    if let Some(path) = std::env::args_os().nth(1) {
        couloir::write_profile(path)?;
    }
    // The profile at exit has what `main` leaves behind.
    std::mem::forget(held);
    Ok(())
}
