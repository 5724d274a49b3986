// The shim's pools, and the captures that they must all be told of.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <list>
#include <vector>

#include "npu_events.hpp"

namespace {

constexpr int DEVICES = 128;  // all that a c10::DeviceIndex can name

// One pool on each device, opened on first use: those of the whole process, of a region, or of a `mem_pool()`.
struct Pools {
    // A region's pools have this name among those of the whole process. The others have their own `devices`.
    std::optional<std::string> region;
    couloir_config settings{};
    std::string trace;
    couloir_devices devices{};
    std::atomic<uint64_t> ids[DEVICES]{};

    couloir_pool opened(int device) const { return {ids[device].load(std::memory_order_acquire)}; }
};

// The pools behind the allocator on one device: that of the whole process, and those of regions.
struct DevicePools {
    std::vector<couloir_pool> open;
    // For each capture under way, the pools that have been told of it.
    std::list<std::vector<couloir_pool>> captures;
};

std::mutex pools_lock;
Pools &whole_process = *new Pools;
auto *const device_pools = new DevicePools[DEVICES];

// Not before the first use: torch_npu must be the one to initialise ACL, with its own settings.
couloir_status open_devices(Pools &pools) {
    if (pools.devices.id != 0) return COULOIR_OK;
    Dl_info acl{};
    dladdr(reinterpret_cast<void *>(&aclrtGetMemInfo), &acl);
    couloir_config config = pools.settings;
    // Under a `mem_pool()` it is torch_npu's own cache that hands blocks to streams.
    config.undeclared_uses = &pools == &whole_process;
    config.acl_lib = acl.dli_fname;
    config.trace = pools.trace.empty() ? nullptr : pools.trace.c_str();
    couloir_status status = couloir_acl_set_launch_hook(config.acl_lib, drain_launch_queue, nullptr);
    if (status == COULOIR_OK) status = couloir_acl_set_event_queue(config.acl_lib, &EVENT_QUEUE);
    return status == COULOIR_OK ? couloir_devices_open(&config, &pools.devices) : status;
}

couloir_status open_pool(Pools &pools, int device, couloir_pool *pool) {
    std::lock_guard<std::mutex> guard(pools_lock);
    if (device >= 0 && device < DEVICES && (*pool = pools.opened(device)).id != 0) return COULOIR_OK;
    Pools &owner = pools.region ? whole_process : pools;
    if (couloir_status status = open_devices(owner)) return status;
    auto number = static_cast<uint32_t>(device);
    couloir_status status = pools.region ? couloir_devices_named_pool(owner.devices, number, pools.region->c_str(), pool)
                                         : couloir_devices_pool(owner.devices, number, pool);
    if (status != COULOIR_OK) return status;
    if (&owner == &whole_process) {
        device_pools[device].open.push_back(*pool);
        // A new pool has nothing to wait for, so this does not drain.
        for (auto &told : device_pools[device].captures)
            if (couloir_pool_capture_begins(*pool) == COULOIR_OK) told.push_back(*pool);
    }
    pools.ids[device].store(pool->id, std::memory_order_release);
    return COULOIR_OK;
}

// `device` must be below DEVICES.
couloir_pool pool_of(Pools &pools, int device) {
    couloir_pool pool = pools.opened(device);
    if (C10_UNLIKELY(pool.id == 0)) check(open_pool(pools, device, &pool));
    return pool;
}

std::vector<couloir_pool> open_pools(int device) {
    std::lock_guard<std::mutex> guard(pools_lock);
    return device_pools[device].open;
}

void configure(Pools &pools, const couloir_config &settings) {
    std::lock_guard<std::mutex> guard(pools_lock);
    pools.settings = settings;
    pools.trace = settings.trace != nullptr ? settings.trace : "";
}

couloir_status set_limit(Pools &pools, uint64_t limit) {
    std::unique_lock<std::mutex> guard(pools_lock);
    pools.settings.limit = limit;
    couloir_devices devices = pools.devices;
    guard.unlock();
    return devices.id == 0 ? COULOIR_OK : couloir_devices_set_limit(devices, limit);
}

// The grace periods that the calling thread's wait for a whole device will end.
thread_local std::vector<std::pair<couloir_pool, uint64_t>> graces;

void begin_graces(int device) {
    graces.clear();
    if (is_forked || device < 0 || device >= DEVICES) return;
    for (couloir_pool pool : open_pools(device))
        if (uint64_t grace = 0; couloir_pool_grace_begins(pool, &grace) == COULOIR_OK) graces.emplace_back(pool, grace);
}

void end_graces() {
    for (auto [pool, grace] : std::exchange(graces, {})) complain_unless_ok(couloir_pool_grace_ended(pool, grace));
}

// While it lives, no pool of its device waits for work or unmaps.
class Capture {
public:
    explicit Capture(int device) : device(device) {
        pool_of(whole_process, device);
        std::unique_lock<std::mutex> guard(pools_lock);
        auto pools = device_pools[device].open;
        told = device_pools[device].captures.emplace(device_pools[device].captures.end());
        for (couloir_pool pool : pools) {
            guard.unlock();
            if (couloir_status status = couloir_pool_capture_begins(pool)) end(), check(status);
            guard.lock();
            told->push_back(pool);
        }
        guard.unlock();
        if (launch_failure) end(), check(COULOIR_OK);
    }

    Capture(const Capture &) = delete;

    ~Capture() { end(); }

    static bool is_under_way(int device) {
        std::lock_guard<std::mutex> guard(pools_lock);
        return !device_pools[device].captures.empty();
    }

private:
    void end() {
        std::unique_lock<std::mutex> guard(pools_lock);
        auto pools = std::move(*told);
        device_pools[device].captures.erase(told);
        guard.unlock();
        for (couloir_pool pool : pools) complain_unless_ok(couloir_pool_capture_ended(pool));
    }

    int device;
    std::list<std::vector<couloir_pool>>::iterator told;
};

}  // namespace
