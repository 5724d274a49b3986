//! `libgmem.so`, simulated. Eager free really drops the host's pages.

couloir_sim_machine::export! {
    home: Own;

    gmemFreeEager(address: usize, size: usize, stream: Ptr);
    gmemPrefetch(address: usize, length: usize, node: i32, stream: Ptr);
    gmemGetNumaId();
}
