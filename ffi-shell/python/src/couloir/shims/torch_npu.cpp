// The calls of torch_npu.h. The package compiles this against the installed torch_npu, whose allocator is a C++ class.

#include <pthread.h>

#include "npu_allocator.hpp"

namespace {

constexpr int MEM_POOLS = 64;
Pools *mem_pools[MEM_POOLS];

// The grace periods that the calling thread's wait for a whole device will end.
thread_local std::vector<std::pair<couloir_pool, uint64_t>> graces;

// torch_npu calls this with its allocator locked, which its launch thread may be waiting for. A drain could
// deadlock, so a segment has no stream and needs no fence: as for aclrtFree, torch_npu drains the queue and waits
// for the device before it frees one. NULL makes it release its cache and try again.
void *allocate_segment(Pools &pools, size_t size, int device) {
    couloir_pool pool;
    couloir_range segment{};
    couloir_status status = open_pool(pools, device, &pool);
    couloir_request request = COULOIR_INIT(couloir_request);
    request.size = size, request.declared = true;
    is_inside_native = true;
    if (status == COULOIR_OK && size > 0) status = couloir_pool_allocate_with(pool, &request, &segment);
    is_inside_native = false;
    complain_unless_ok(status);
    return segment.addr;
}

void free_segment(Pools &pools, void *addr, int device) {
    if (addr != nullptr && !is_forked) complain_unless_ok(couloir_torch_npu_free_segment(pools.opened(device), addr));
}

}  // namespace

extern "C" {

Pools *couloir_npu_install(const couloir_config *settings) {
    caching::NPUAllocator *native = caching::get();
    if (native->initialized()) return nullptr;
    configure(whole_process, *settings);
    pthread_atfork(nullptr, nullptr, [] { is_forked = has_loaded_acl; });
    // Never destroyed: tensors are freed until the very end of the process.
    auto *allocator = new Allocator(replaced = native);
    caching::allocator.store(allocator);
    // torch.accelerator and bare storages find it here.
    for (int priority = 0; priority <= UINT8_MAX && c10::GetAllocator(npu(0).type()) != allocator; ++priority)
        c10::SetAllocator(npu(0).type(), allocator, static_cast<uint8_t>(priority));
    return &whole_process;
}

bool couloir_npu_reconfigure(const couloir_config *settings) {
    if (is_forked) return false;
    std::lock_guard<Mutex> guard(pools_lock);
    couloir_config with_limit = *settings;
    with_limit.limit = whole_process.settings.limit;
    if (!has_loaded_acl) configure(whole_process, with_limit);
    return !has_loaded_acl;
}

Pools *couloir_npu_make_region(const char *tag) {
    auto *pools = new Pools;
    pools->region = tag;
    return pools;
}

void couloir_npu_align_region(Pools *region, size_t alignment) { region->alignment = alignment; }

Pools *couloir_npu_enter_region(Pools *region) { return std::exchange(thread_state.region, region); }

bool couloir_npu_choose_own_pages(bool has_own_pages) { return std::exchange(thread_state.has_own_pages, has_own_pages); }

void *couloir_npu_current_stream(int device) {
    return is_forked ? nullptr : remember_often(thread_state, c10_npu::getCurrentNPUStream(device));
}

void couloir_npu_abort_if_launch_failed() {
    if (thread_state.has_launch_failure) abort_for_launch_failure();
}

void couloir_npu_listen(couloir_npu_listener listener) {
    if (!is_forked) notes.lock_to_add(), notes.listener = listener;
}

void couloir_npu_begin_graces(int device) {
    graces.clear();
    if (is_forked || device < 0 || device >= DEVICES) return;
    for (couloir_pool pool : open_pools(device))
        if (uint64_t grace = 0; couloir_pool_grace_begins(pool, &grace) == COULOIR_OK) graces.emplace_back(pool, grace);
}

void couloir_npu_end_graces() {
    for (auto [pool, grace] : std::exchange(graces, {})) complain_unless_ok(couloir_pool_grace_ended(pool, grace));
}

void couloir_npu_count_sending(void *addr, const char *file, uint64_t index) {
    if (!is_forked) count_sending(addr, {file, index});
}

void couloir_npu_count_receipt(const char *file, uint64_t index) { receipts.add({file, index}); }

void couloir_npu_clear_abandoned_counters() {
    if (!is_forked) clear_abandoned_counters();
}

void couloir_npu_end_unused_exports() {
    if (!is_forked) end_unused_exports();
}

bool couloir_npu_has_receivers(couloir_pool pool) { return !is_forked && has_receivers(pool); }

void couloir_npu_begin_forced_sleep(couloir_pool pool) {
    if (!is_forked) begin_forced_sleep(pool);
}

void couloir_npu_end_forced_sleep(couloir_pool pool, bool has_slept) {
    if (!is_forked) keeping_launch_failure([&] { return end_forced_sleep(pool, has_slept), true; });
}

void couloir_npu_follow_sleep() {
    keeping_launch_failure([] { return is_forked || (follow_sleep(), true); });
}

Pools *couloir_npu_make_mem_pool(int number, const couloir_config *settings) {
    configure(*(mem_pools[number] = new Pools), *settings);
    return mem_pools[number];
}

couloir_status couloir_npu_open_pool(Pools *pools, int device, couloir_pool *pool) { return open_pool(*pools, device, pool); }

couloir_pool couloir_npu_opened_pool(Pools *pools, int device) { return pools->opened(device); }

couloir_status couloir_npu_set_limit_of_devices(uint64_t limit) { return set_limit_of_devices(limit); }

const char *couloir_npu_take_launch_failure() { return take_launch_failure(); }

// For torch_npu, in a `mem_pool()`. The functions get no argument that could tell pools apart, so each has its own
// pair: couloir_npu_alloc_00 to couloir_npu_alloc_77, numbered in octal.

#define MEM_POOL(high, low)                                                          \
    void *couloir_npu_alloc_##high##low(size_t size, int device, aclrtStream) {      \
        return allocate_segment(*mem_pools[0##high##low], size, device);             \
    }                                                                                \
    void couloir_npu_free_##high##low(void *addr, size_t, int device, aclrtStream) { \
        free_segment(*mem_pools[0##high##low], addr, device);                        \
    }
#define EIGHT_MEM_POOLS(high) \
    MEM_POOL(high, 0) MEM_POOL(high, 1) MEM_POOL(high, 2) MEM_POOL(high, 3) \
    MEM_POOL(high, 4) MEM_POOL(high, 5) MEM_POOL(high, 6) MEM_POOL(high, 7)
EIGHT_MEM_POOLS(0) EIGHT_MEM_POOLS(1) EIGHT_MEM_POOLS(2) EIGHT_MEM_POOLS(3)
EIGHT_MEM_POOLS(4) EIGHT_MEM_POOLS(5) EIGHT_MEM_POOLS(6) EIGHT_MEM_POOLS(7)

}  // extern "C"
