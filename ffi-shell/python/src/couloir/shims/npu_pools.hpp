// The shim's pools: one for each device, in the whole process and in each MemPool.
#pragma once

#include <dlfcn.h>

#include <atomic>

#include "npu_launches.hpp"

namespace {

constexpr int DEVICES = 128;  // all that a c10::DeviceIndex can name
constexpr int WHOLE_PROCESS = 0;
constexpr int SLOTS = 65;          // the whole process, then each MemPool
constexpr size_t ALIGNMENT = 512;  // that of torch_npu's own allocator, which kernels are tuned for

std::mutex opening_lock;
couloir_config settings[SLOTS];  // what the user has chosen
std::atomic<uint64_t> devices_ids[SLOTS];

// The null handle until the slot's first use.
couloir_devices devices_of(int slot) { return {devices_ids[slot].load()}; }

// Not before the first use: torch_npu must be the one to initialise ACL, with its own settings.
couloir_status open_devices(int slot) {
    std::lock_guard<std::mutex> guard(opening_lock);
    if (devices_ids[slot] != 0) return COULOIR_OK;
    Dl_info acl{};
    dladdr(reinterpret_cast<void *>(&aclrtGetMemInfo), &acl);
    couloir_config config = settings[slot];
    config.struct_size = sizeof config;
    config.acl_lib = acl.dli_fname;
    config.alignment = ALIGNMENT;
    if (slot != WHOLE_PROCESS) {
        // torch_npu's own cache sits on a MemPool. It pads each tensor, and frees a segment only to make room.
        config.no_tail_padding = true;
        config.idle_budget = 1;
        // These are the pools that sleep.
        config.large_pages = true;
    }
    couloir_devices devices{};
    couloir_status status = couloir_acl_set_launch_hook(config.acl_lib, drain_launch_queue, nullptr);
    if (status == COULOIR_OK) status = couloir_devices_open(&config, &devices);
    devices_ids[slot] = devices.id;
    return status;
}

// For a slot that is not open yet. A null `soft_headroom` leaves the default.
void configure(int slot, bool stitch, const uint64_t *soft_headroom) {
    std::lock_guard<std::mutex> guard(opening_lock);
    settings[slot].no_stitch = !stitch;
    settings[slot].has_soft_headroom = soft_headroom != nullptr;
    settings[slot].soft_headroom = soft_headroom != nullptr ? *soft_headroom : 0;
}

couloir_status set_limit(int slot, uint64_t limit) {
    std::lock_guard<std::mutex> guard(opening_lock);
    settings[slot].limit = limit;
    return devices_ids[slot] == 0 ? COULOIR_OK : couloir_devices_set_limit(devices_of(slot), limit);
}

couloir_pool opened_pool(int slot, int device) {
    couloir_pool pool{};
    if (devices_ids[slot] != 0) couloir_devices_pool_if_open(devices_of(slot), static_cast<uint32_t>(device), &pool);
    return pool;
}

couloir_status find_pool(int slot, int device, couloir_pool *pool) {
    couloir_status status = C10_LIKELY(devices_ids[slot] != 0) ? COULOIR_OK : open_devices(slot);
    return status == COULOIR_OK ? couloir_devices_pool(devices_of(slot), static_cast<uint32_t>(device), pool) : status;
}

couloir_pool process_pool(int device) {
    couloir_pool pool;
    check(find_pool(WHOLE_PROCESS, device, &pool));
    return pool;
}

// The null handle for a tensor from another source.
couloir_pool owner_of(const void *data) {
    couloir_pool pool{};
    couloir_devices_pool_of(devices_of(WHOLE_PROCESS), data, &pool);
    return pool;
}

// torch_npu calls this with its allocator locked, which its launch thread may be waiting for. A drain could
// deadlock, so a segment has no stream and needs no fence: as for aclrtFree, torch_npu drains the queue and waits
// for the device before it frees one. NULL makes it release its cache and try again.
void *allocate_segment(int slot, size_t size, int device) {
    couloir_pool pool;
    void *data = nullptr;
    couloir_status status = find_pool(slot, device, &pool);
    if (status == COULOIR_OK && size > 0) status = couloir_pool_allocate(pool, size, 0, nullptr, &data);
    complain_unless_ok(status);
    return data;
}

void free_block(int slot, void *data, int device) {
    if (data != nullptr) complain_unless_ok(couloir_pool_free(opened_pool(slot, device), data));
}

}  // namespace
