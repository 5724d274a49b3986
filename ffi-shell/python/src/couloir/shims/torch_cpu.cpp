// PyTorch's CPU allocator, on a couloir pool. couloir/torch.py compiles it against the installed torch, since
// c10::Allocator's virtual table changes between releases.

#include <c10/core/CPUAllocator.h>
#include <c10/util/Exception.h>

#include <atomic>

#include "torch_cpu.h"

namespace {

// Both are set once, before torch can reach the allocator.
couloir_pool pool;
c10::Allocator *previous;

// Calls of install() that have not been undone.
std::atomic<int> installations{0};

void release(void *data) {
    if (data == nullptr) return;
    c10::profiledCPUMemoryReporter().Delete(data);
    if (couloir_pool_free(pool, data) == COULOIR_OK) return;

    // oneDNN frees through whichever allocator is current, also what an earlier one gave it.
    bool ours = true;
    couloir_pool_owns(pool, data, &ours);
    if (!ours && previous->raw_deleter() != nullptr) return previous->raw_deallocate(data);
    couloir_python_log_error("PyTorch", couloir_last_error());
}

struct PoolAllocator final : c10::Allocator {
    c10::DataPtr allocate(size_t size) override {
        if (installations.load(std::memory_order_relaxed) == 0) return previous->allocate(size);
        void *data = nullptr;
        if (size > 0) {
            couloir_status status = couloir_pool_allocate(pool, size, 0, nullptr, &data);
            if (status != COULOIR_OK) fail(status, size);
            c10::profiledCPUMemoryReporter().New(data, size);
        }
        return {data, data, release, c10::Device(c10::DeviceType::CPU)};
    }

    c10::DeleterFnPtr raw_deleter() const override { return release; }

    void copy_data(void *to, const void *from, size_t size) const override { default_copy_data(to, from, size); }

    [[noreturn]] static void fail(couloir_status status, size_t size) {
        if (status == COULOIR_OUT_OF_MEMORY || status == COULOIR_INVALID_ARGUMENT) {
            c10::profiledCPUMemoryReporter().OutOfMemory(size);
            // Libraries that search for a batch size know a full host by the first words.
            C10_THROW_ERROR(OutOfMemoryError,
                            c10::str("DefaultCPUAllocator: can't allocate memory. couloir: ", couloir_last_error()));
        }
        C10_THROW_ERROR(Error, c10::str("couloir: ", couloir_last_error()));
    }
};

// Takes over at the lowest priority that does, which leaves others the same chance.
c10::Allocator *take_over(couloir_pool host) {
    pool = host;
    previous = c10::GetCPUAllocator();
    // Never destroyed: tensors are freed until the very end of the process.
    auto *allocator = new PoolAllocator;
    for (int priority = 0; priority <= UINT8_MAX && c10::GetCPUAllocator() != allocator; ++priority)
        c10::SetCPUAllocator(allocator, static_cast<uint8_t>(priority));
    return allocator;
}

}  // namespace

bool couloir_torch_cpu_install(couloir_pool host) {
    static c10::Allocator *const allocator = take_over(host);
    if (c10::GetCPUAllocator() != allocator) return false;
    ++installations;
    return true;
}

void couloir_torch_cpu_uninstall() { --installations; }
