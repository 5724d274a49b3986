// Times warm calls of whichever allocator torch_npu has, through its C++ interface.

#include <torch_npu/csrc/core/npu/NPUCachingAllocator.h>

#include <chrono>
#include <vector>

// Replaces the block in `slots[i]` with one of `sizes[i]` bytes, and returns the nanoseconds for each such pair of calls.
extern "C" double time_warm_calls(const int64_t *slots, const int64_t *sizes, int count, int slot_count) {
    c10::Allocator *allocator = c10_npu::NPUCachingAllocator::get();
    static auto &live = *new std::vector<c10::DataPtr>(slot_count);
    auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < count; ++i) {
        live[slots[i]].clear();
        live[slots[i]] = allocator->allocate(sizes[i]);
    }
    return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count() / count;
}
