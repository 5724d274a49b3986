// Giving memory back: ours when torch_npu asks, and torch_npu's own when a pool is short.
#pragma once

#include "npu_sharing.hpp"

namespace {

// torch_npu's own allocator, once ours has taken its place.
caching::NPUAllocator *replaced = nullptr;
// Set while torch_npu's own allocator is asking for a segment, with its lock held.
thread_local bool is_inside_native = false;

std::pair<size_t, size_t> free_and_total(int device) {
    c10::DeviceGuard guard(npu(device));
    size_t free = 0, total = 0;
    TORCH_CHECK(aclrtGetMemInfo(ACL_HBM_MEM, &free, &total) == ACL_SUCCESS, "couloir: aclrtGetMemInfo failed");
    return {free, total};
}

// It waits for the device, and some releases refuse inside any scope.
bool may_empty_native() { return !scopes.any() && !is_launch_thread(); }

// Returns the bytes that have gone back to the device.
uint64_t trim(int device, bool check_error) {
    if (!is_npu_running() || is_launch_thread()) return 0;
    uint64_t sum = 0;
    for (couloir_pool pool : open_pools(device)) {
        uint64_t released = 0;
        couloir_status status = couloir_pool_trim(pool, 0, &released);
        if (status == COULOIR_CAPTURING || status == COULOIR_SUSPENDED || status == COULOIR_UNSUPPORTED) continue;
        check_error ? check(status) : complain_unless_ok(status);
        sum += released;
    }
    notes.lock_up_to_date(device);
    return sum;
}

// Has torch_npu free its workspaces, its own cache and tensors that it has sent. Returns whether any went.
bool free_others(int device) {
    clear_abandoned_counters();
    bool has_freed = collect_sent();
    if (!may_empty_native()) return has_freed;
    size_t before = free_and_total(device).first;
    (replaced != nullptr ? replaced : caching::get())->FreeDeviceCachedMemory(device);
    return has_freed || free_and_total(device).first > before;
}

// What a pool calls when it is short. torch_npu's own allocator, too, looks for sent tensors to free at each miss.
bool relieve(uint32_t device, bool is_exhausted) noexcept {
    if (!(is_exhausted || has_sent) || is_inside_native || !is_npu_running()) return false;
    return keeping_launch_failure([&] {
        if (!is_exhausted) return collect_sent();
        bool has_freed = free_others(device);
        with_statistics(device, [&](Statistics &ours, const couloir_stats &) { ours.retries += has_freed; });
        return has_freed;
    });
}

}  // namespace
