//! The JSON program on couloir.

#[global_allocator]
static HEAP: couloir::HostHeap = couloir::HostHeap::new();

fn main() {
    couloir_benches::heap::JsonRun::main();
}
