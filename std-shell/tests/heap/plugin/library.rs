//! A user's plug-in, linked with no special flags.

#[global_allocator]
static HEAP: couloir::HostHeap = couloir::HostHeap::new();

#[unsafe(no_mangle)]
extern "C" fn allocate() -> usize {
    std::hint::black_box(vec![1u8; 100]).len()
}
