//! What each policy holds on each trace, as Markdown tables.

fn main() {
    couloir_benches::engine::memory::print_tables(&couloir_benches::engine::trace_files());
}
