//! The JSON program on mimalloc.

#[global_allocator]
static HEAP: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    couloir_benches::heap::JsonRun::main();
}
