// torch_npu's pluggable allocator and its hooks, on couloir pools. couloir/torch_npu.py compiles it against the
// installed torch_npu, since the hooks pass C++ objects.

#include <torch_npu/csrc/core/npu/NPUCachingAllocator.h>

#include "npu_graphs.hpp"

extern "C" {

// For couloir/torch_npu.py

couloir_status couloir_npu_open_pool(int slot, int device, couloir_pool *pool) { return find_pool(slot, device, pool); }

uint64_t couloir_npu_opened_pool(int slot, int device) { return opened_pool(slot, device).id; }

void couloir_npu_configure(int slot, bool stitch, const uint64_t *headroom) { configure(slot, stitch, headroom); }

couloir_status couloir_npu_set_limit(int slot, uint64_t limit) { return set_limit(slot, limit); }

const char *couloir_npu_take_launch_failure() { return take_launch_failure(); }

// For torch_npu, in the whole process

// torch_npu does not check for NULL, so a failure is thrown.
void *couloir_npu_alloc(size_t size, int device, aclrtStream handle) {
    if (size == 0) return nullptr;
    thread_local aclrtStream last_seen = nullptr;
    if (handle != std::exchange(last_seen, handle))
        remember(c10_npu::getCurrentNPUStream(static_cast<c10::DeviceIndex>(device)));

    couloir_pool pool = process_pool(device);
    couloir_stream stream{handle, nullptr};
    if (C10_UNLIKELY(capturing)) join_capture(pool, device, stream);
    void *data = nullptr;
    check(couloir_pool_allocate(pool, size, 0, &stream, &data));
    return data;
}

void couloir_npu_free(void *data, size_t, int device, aclrtStream) { free_block(WHOLE_PROCESS, data, device); }

void couloir_npu_record_stream(void *data, NPUStream user) {
    couloir_pool pool = owner_of(data);
    if (pool.id == 0) return;
    couloir_stream stream{remember(user), nullptr};
    // The stream may be another device's, which the pool can tell only from its context.
    if (pool.id != opened_pool(WHOLE_PROCESS, user.device_index()).id) {
        c10::DeviceGuard guard(user.device());
        TORCH_CHECK(aclrtGetCurrentContext(&stream.context) == ACL_SUCCESS, "couloir: no context on ", user.device());
    }
    check(couloir_pool_use_on(pool, data, &stream));
}

void *couloir_npu_base_alloc(void *data, size_t *size) {
    couloir_range block{};
    TORCH_CHECK(couloir_pool_block_containing(owner_of(data), data, &block) == COULOIR_OK, "couloir: ", data,
                " is not in a live block");
    if (size != nullptr) *size = block.len;
    return block.addr;
}

void couloir_npu_empty_cache(bool check_error) {
    for (int device = 0; device < DEVICES; ++device) {
        couloir_pool pool = opened_pool(WHOLE_PROCESS, device);
        couloir_status status = pool.id == 0 ? COULOIR_OK : couloir_pool_trim(pool, 0, nullptr);
        if (status == COULOIR_CAPTURING || status == COULOIR_SUSPENDED) continue;
        check_error ? check(status) : complain_unless_ok(status);
    }
}

void couloir_npu_memory_fraction(double fraction, int device) {
    c10::DeviceGuard guard(npu(device));
    size_t available = 0, total = 0;
    TORCH_CHECK(aclrtGetMemInfo(ACL_HBM_MEM, &available, &total) == ACL_SUCCESS, "couloir: aclrtGetMemInfo failed");
    // A limit of 0 would mean none.
    check(couloir_pool_set_limit(process_pool(device), std::max<uint64_t>(1, fraction * total)));
}

void couloir_npu_reset_peaks(c10::DeviceIndex device) { check(couloir_pool_reset_peaks(process_pool(device))); }

// Without this hook torch_npu's memory_stats() has undefined behaviour. Its result is no C type, which is fine:
// torch_npu casts the address back to this signature.
#pragma GCC diagnostic ignored "-Wpragmas"
#pragma GCC diagnostic ignored "-Wreturn-type-c-linkage"
c10_npu::NPUCachingAllocator::DeviceStats couloir_npu_stats(c10::DeviceIndex device) {
    couloir_stats ours = COULOIR_INIT(couloir_stats);
    check(couloir_pool_stats(process_pool(device), &ours));
    c10_npu::NPUCachingAllocator::DeviceStats stats{};
    // The first of each array is the sum over torch_npu's small and large pools.
    auto set = [](auto &figures, uint64_t current, uint64_t peak, uint64_t allocated) {
        figures[0].current = current;
        figures[0].peak = peak;
        figures[0].allocated = allocated;
        figures[0].freed = allocated == 0 ? 0 : allocated - current;
    };
    set(stats.allocation, ours.live_blocks, 0, ours.allocations);
    set(stats.active, ours.live_blocks, 0, ours.allocations);
    set(stats.segment, ours.regions, 0, 0);
    set(stats.requested_bytes, ours.live_bytes, ours.peak_live_bytes, ours.cumulative_bytes);
    set(stats.allocated_bytes, ours.block_bytes, ours.peak_block_bytes, 0);
    set(stats.active_bytes, ours.block_bytes, ours.peak_block_bytes, 0);
    set(stats.reserved_bytes, ours.held_bytes, ours.peak_held_bytes, 0);
    stats.num_ooms = ours.failures;
    return stats;
}

// For torch_npu, in a MemPool. The functions get no argument that could tell pools apart, so each has its own pair:
// couloir_npu_alloc_00 to couloir_npu_alloc_77, numbered in octal.

#define MEM_POOL(high, low)                                                        \
    void *couloir_npu_alloc_##high##low(size_t size, int device, aclrtStream) {    \
        return allocate_segment(1 + 0##high##low, size, device);                   \
    }                                                                              \
    void couloir_npu_free_##high##low(void *data, size_t, int device, aclrtStream) { \
        free_block(1 + 0##high##low, data, device);                                \
    }
#define MEM_POOLS(high) \
    MEM_POOL(high, 0) MEM_POOL(high, 1) MEM_POOL(high, 2) MEM_POOL(high, 3) \
    MEM_POOL(high, 4) MEM_POOL(high, 5) MEM_POOL(high, 6) MEM_POOL(high, 7)
MEM_POOLS(0) MEM_POOLS(1) MEM_POOLS(2) MEM_POOLS(3) MEM_POOLS(4) MEM_POOLS(5) MEM_POOLS(6) MEM_POOLS(7)

}  // extern "C"
