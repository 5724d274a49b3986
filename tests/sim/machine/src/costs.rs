//! What calls would take on a real card, from profiles of one 910B.

/// In nanoseconds. Calls that have nothing to do with memory or events count for nothing.
pub(crate) fn cost_of(call: &str) -> u64 {
    match call {
        "aclrtMallocPhysical" | "aclrtMapMem" => 35_000,
        "aclrtReserveMemAddress" => 840_000,
        "aclrtRecordEvent" => 5_500,
        "aclrtStreamWaitEvent" => 4_200,
        "aclrtQueryEventStatus" => 1_800,
        // None of these has been measured. Each counts as the calls that it undoes, or that it stands for.
        "aclrtFreePhysical" | "aclrtUnmapMem" => 35_000,
        "aclrtReleaseMemAddress" => 840_000,
        "aclrtMalloc" | "aclrtMallocAlign32" | "aclrtFree" => 70_000,
        _ => 0,
    }
}
