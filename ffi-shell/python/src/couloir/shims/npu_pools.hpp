// The handles of the shim's pools.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <vector>

#include "npu_events.hpp"

constexpr int DEVICES = COULOIR_NPU_DEVICES;

// One pool on each device, opened on first use: those of the whole process, of a region, or of a `mem_pool()`.
struct couloir_npu_pools {
    std::optional<std::string> region;
    // A region has the settings of the whole process.
    couloir_config settings{};
    std::string trace;
    // What each block of a region starts on, if more than usual.
    std::atomic<size_t> alignment{0};
    std::atomic<uint64_t> ids[DEVICES]{};

    couloir_pool opened(int device) const { return {ids[device].load(std::memory_order_acquire)}; }
};

namespace {

using Pools = couloir_npu_pools;

Mutex pools_lock;
Pools &whole_process = *new Pools;
bool has_loaded_acl = false, keeps_journals = false;
// By device, the pools behind the allocator: that of the whole process, and those of regions.
auto *const allocator_pools = new std::vector<couloir_pool>[DEVICES];

bool relieve(uint32_t device, bool is_exhausted) noexcept;

// Not before the first use: torch_npu must be the one to initialise ACL, with its own settings.
couloir_status prepare(const Pools &pools, couloir_config &config) {
    Dl_info acl{};
    dladdr(reinterpret_cast<void *>(&aclrtGetMemInfo), &acl);
    config = pools.settings;
    config.acl_lib = acl.dli_fname;
    config.trace = pools.trace.empty() ? nullptr : pools.trace.c_str();
    return couloir_acl_set_launch_hook(config.acl_lib, drain_launch_queue, nullptr);
}

couloir_status open_allocator_pool(const Pools &pools, int device, couloir_pool *pool) {
    if (couloir_config config; !has_loaded_acl) {
        if (couloir_status status = prepare(whole_process, config)) return status;
        if (couloir_status status = couloir_torch_npu_open(&config, relieve, &EVENT_QUEUE)) return status;
        has_loaded_acl = true;
    }
    if (couloir_status status = couloir_torch_npu_pool(device, pools.region ? pools.region->c_str() : nullptr, pool)) return status;
    allocator_pools[device].push_back(*pool);
    return couloir_torch_npu_keep_journal(*pool, keeps_journals);
}

couloir_status open_segment_pool(const Pools &pools, int device, couloir_pool *pool) {
    couloir_config config;
    if (couloir_status status = prepare(pools, config)) return status;
    config.device = device;
    return couloir_torch_npu_segment_pool(&config, relieve, pool);
}

couloir_status open_pool(Pools &pools, int device, couloir_pool *pool) {
    if (is_forked) return COULOIR_FORKED;
    std::lock_guard<Mutex> guard(pools_lock);
    if (device >= 0 && device < DEVICES && (*pool = pools.opened(device)).id != 0) return COULOIR_OK;
    auto open = pools.region || &pools == &whole_process ? open_allocator_pool : open_segment_pool;
    couloir_status status = open(pools, device, pool);
    if (status == COULOIR_OK) pools.ids[device].store(pool->id, std::memory_order_release);
    return status;
}

// `device` must be below DEVICES.
couloir_pool pool_of(Pools &pools, int device) {
    couloir_pool pool = pools.opened(device);
    if (C10_UNLIKELY(pool.id == 0)) check(open_pool(pools, device, &pool));
    return pool;
}

std::vector<couloir_pool> open_pools(int device) {
    std::lock_guard<Mutex> guard(pools_lock);
    return allocator_pools[device];
}

couloir_device device_of(int device) {
    static std::atomic<uint64_t> ids[DEVICES];
    couloir_device handle{ids[device]};
    // Threads that race here leave a handle over, which does no harm.
    if (handle.id == 0) check(couloir_pool_device(pool_of(whole_process, device), &handle)), ids[device] = handle.id;
    return handle;
}

// No other thread knows of `pools` yet.
void configure(Pools &pools, const couloir_config &settings) {
    pools.settings = settings;
    pools.trace = settings.trace != nullptr ? settings.trace : "";
}

couloir_status set_limit_of_devices(uint64_t limit) {
    if (!is_forked) {
        std::lock_guard<Mutex> guard(pools_lock);
        whole_process.settings.limit = limit;
        if (!has_loaded_acl) return COULOIR_OK;
    }
    return couloir_torch_npu_set_limit(limit);
}

void keep_journals(bool on) {
    std::lock_guard<Mutex> guard(pools_lock);
    keeps_journals = on;
    for (int device = 0; device < DEVICES; ++device)
        for (couloir_pool pool : allocator_pools[device]) check(couloir_torch_npu_keep_journal(pool, on));
}

bool is_asleep(couloir_pool pool) {
    bool is_suspended = false;
    return couloir_pool_is_suspended(pool, &is_suspended) == COULOIR_OK && is_suspended;
}

bool is_paged(couloir_pool pool) {
    couloir_properties properties = COULOIR_INIT(couloir_properties);
    return couloir_pool_properties(pool, &properties) == COULOIR_OK && properties.kind == COULOIR_MEMORY_KIND_PAGES;
}

std::vector<couloir_extent> extents_of(couloir_pool pool) {
    std::vector<couloir_extent> extents;
    auto keep = [](void *all, const couloir_extent *one) { static_cast<decltype(&extents)>(all)->push_back(*one); };
    check(couloir_pool_walk(pool, keep, &extents));
    return extents;
}

using Block = couloir_torch_npu_block;

// The block of the allocator's that starts at `addr`.
std::optional<Block> find_block(void *addr) {
    Block block;
    return !is_forked && couloir_torch_npu_find(addr, &block) ? std::make_optional(block) : std::nullopt;
}

std::map<void *, Block> live_blocks(int device) {
    std::map<void *, Block> blocks;
    for (couloir_pool pool : open_pools(device))
        for (const couloir_extent &extent : extents_of(pool))
            if (auto block = extent.kind == COULOIR_EXTENT_LIVE ? find_block(extent.range.addr) : std::nullopt)
                blocks.emplace(extent.range.addr, *block);
    return blocks;
}

// While it lives, no pool of its device waits for work or unmaps.
class Capture {
public:
    explicit Capture(int device) : pool(pool_of(whole_process, device)) {
        if (couloir_status status = couloir_pool_capture_begins(pool)) check(status);
        if (thread_state.has_launch_failure) couloir_pool_capture_ended(pool), check(COULOIR_OK);
    }

    Capture(const Capture &) = delete;

    ~Capture() { complain_unless_ok(couloir_pool_capture_ended(pool)); }

private:
    const couloir_pool pool;
};

}  // namespace
