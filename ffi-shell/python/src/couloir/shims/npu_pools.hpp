// The shim's pools: one for each device, in the whole process and in each MemPool.
#pragma once

#include <dlfcn.h>

#include <atomic>

#include "npu_launches.hpp"

namespace {

constexpr int DEVICES = 128;  // all that a c10::DeviceIndex can name
constexpr int WHOLE_PROCESS = 0;
constexpr int SLOTS = 65;     // the whole process, then each MemPool
constexpr size_t UNIT = 512;  // the alignment of torch_npu's own allocator, which kernels are tuned for
constexpr size_t TAIL = 32;   // what the pool adds to each block, since kernels may touch it

std::mutex opening_lock;
std::atomic<uint64_t> first_limits[SLOTS];
std::atomic<uint64_t> pool_ids[SLOTS][DEVICES];

// Not before the first use: torch_npu must be the one to initialise ACL, with its own settings.
couloir_status open_pool(int slot, int device, couloir_pool *pool) {
    Dl_info acl{};
    dladdr(reinterpret_cast<void *>(&aclrtGetMemInfo), &acl);
    couloir_config config = COULOIR_INIT(couloir_config);
    config.backend = COULOIR_BACKEND_ACL;
    config.acl_lib = acl.dli_fname;
    config.device = static_cast<uint32_t>(device);
    config.has_device = true;
    config.limit = first_limits[slot];
    // torch_npu's own cache sits on a MemPool, and lets go of a segment only to make room on the device.
    config.idle_budget = slot == WHOLE_PROCESS ? 0 : 1;
    couloir_status status = couloir_acl_set_launch_hook(config.acl_lib, drain_launch_queue, nullptr);
    return status == COULOIR_OK ? couloir_pool_open(&config, pool) : status;
}

couloir_pool opened_pool(int slot, int device) {
    return {device >= 0 && device < DEVICES ? pool_ids[slot][device].load() : 0};
}

couloir_status find_pool(int slot, int device, couloir_pool *pool) {
    *pool = opened_pool(slot, device);
    if (C10_LIKELY(pool->id != 0)) return COULOIR_OK;
    std::lock_guard<std::mutex> guard(opening_lock);
    *pool = opened_pool(slot, device);
    // A device beyond the table is one that ACL does not have, so it fails to open.
    couloir_status status = pool->id != 0 ? COULOIR_OK : open_pool(slot, device, pool);
    if (status == COULOIR_OK) pool_ids[slot][device] = pool->id;
    return status;
}

couloir_pool process_pool(int device) {
    couloir_pool pool;
    check(find_pool(WHOLE_PROCESS, device, &pool));
    return pool;
}

// If every block takes whole units, every block starts on one, and no search has to allow for alignment.
uint64_t to_whole_units(size_t size) { return size > INT64_MAX ? size : (size + TAIL + UNIT - 1) / UNIT * UNIT - TAIL; }

// Finds the block around an address, on whichever device it is. Tensors from other sources have none.
couloir_pool owner_of(const void *data, int likely_device, couloir_range *block) {
    for (int turn = 0; turn < DEVICES; ++turn) {
        couloir_pool pool = opened_pool(WHOLE_PROCESS, (likely_device + turn) % DEVICES);
        if (pool.id != 0 && couloir_pool_block_containing(pool, data, block) == COULOIR_OK) return pool;
    }
    return {};
}

// torch_npu calls this with its allocator locked, which its launch thread may be waiting for. A drain could
// deadlock, so a segment has no stream and needs no fence: as for aclrtFree, torch_npu drains the queue and waits
// for the device before it frees one. NULL makes it release its cache and try again.
void *allocate_segment(int slot, size_t size, int device) {
    couloir_pool pool;
    void *data = nullptr;
    couloir_status status = find_pool(slot, device, &pool);
    // torch_npu has padded each tensor inside the segment, so the pool's padding need not add a page.
    if (status == COULOIR_OK && size > 0)
        status = couloir_pool_allocate(pool, size % UNIT == 0 ? size - TAIL : size, UNIT, nullptr, &data);
    complain_unless_ok(status);
    return data;
}

void free_block(int slot, void *data, int device) {
    if (data != nullptr) complain_unless_ok(couloir_pool_free(opened_pool(slot, device), data));
}

}  // namespace
