// What torch knows of each block and a pool does not, with the statistics and the history that follow from it.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "npu_counters.hpp"
#include "npu_history.hpp"
#include "npu_statistics.hpp"

namespace {

struct Block {
    couloir_pool pool;
    uint64_t size, len;
    aclrtStream stream;
    MempoolId_t mempool;
    couloir_private_set set;
    c10::DeviceIndex device;
    bool is_safe;   // cleared when the device has had a memory fault
    bool was_sent;  // torch_npu has then wrapped its deleter
    Stack stack;
};

// The collective that last used a block, which may withdraw its use even after the block's free.
struct Collective {
    void *work;
    couloir_pool pool;
    aclrtStream own_stream;
    c10::DeviceIndex device;
};

// A block that torch_npu has sent to other processes.
struct Sent {
    couloir_export exported{};  // none while a forced sleep is being tried
    uint64_t offset = 0;
    std::vector<Counter> counters;
    int uncounted = 0;  // sendings whose counter is not known

    void end_export() {
        if (exported.id != 0) complain_unless_ok(couloir_export_destroy(std::exchange(exported, {})));
    }
};

struct Ledger {
    std::mutex lock;
    ska::flat_hash_map<void *, Block> blocks;
    ska::flat_hash_map<void *, Collective> collectives;
    std::map<void *, Sent> sent;
    // By file, the counters that we have cleared, and that a live receiver may yet lower.
    std::map<std::string, std::vector<uint64_t>> cleared;
    // Blocks that were freed under an export of couloir/sharing.py's, as by a storage's `resize_`.
    std::vector<std::pair<couloir_pool, void *>> unfreed;
    std::atomic<uint64_t> exports_ended{0};
    Statistics statistics[DEVICES];
    History history;

    // A copy of the record of the block that starts at `addr`.
    std::optional<Block> find(void *addr) {
        std::lock_guard<std::mutex> guard(lock);
        auto found = blocks.find(addr);
        return found == blocks.end() ? std::nullopt : std::make_optional(found->second);
    }

    std::map<void *, Block> blocks_in(int device, MempoolId_t mempool) {
        std::lock_guard<std::mutex> guard(lock);
        std::map<void *, Block> found;
        for (auto &[addr, block] : blocks)
            if (block.device == device && block.mempool == mempool) found.emplace(addr, block);
        return found;
    }
};

Ledger &ledger = *new Ledger;

C10_NOINLINE void tell_profiler(void *addr, int64_t change, int64_t allocated, int device) {
    c10::reportMemoryUsageToProfiler(addr, change, allocated, totals_of(device).held_bytes, npu(device));
}

// Allocates from `pool`, at exactly `at` unless that is null, and records the block.
couloir_status allocate_block(couloir_pool pool, const Route &route, int device, aclrtStream handle, size_t size,
                              size_t align, void *at, void **addr) {
    Stack stack = ledger.history.gather(RecordContext::STATE);
    couloir_stream stream{handle, nullptr};
    couloir_request request{sizeof request, size, align, &stream, route.set, at, route.has_own_pages, false, {}};
    couloir_range range;
    if (couloir_status status = couloir_pool_allocate_with(pool, &request, &range)) return status;
    if (C10_UNLIKELY(launch_failure)) check(couloir_pool_free(pool, range.addr));

    std::unique_lock<std::mutex> guard(ledger.lock);
    if (C10_UNLIKELY(!ledger.collectives.empty())) ledger.collectives.erase(range.addr);
    if (C10_UNLIKELY(ledger.history.is_wanted()))
        ledger.history.add(TraceEntry::ALLOC, device, range.addr, size, handle, route.mempool, stack);
    auto index = static_cast<c10::DeviceIndex>(device);
    ledger.blocks.emplace(range.addr, Block{pool, size, range.len, handle, route.mempool, route.set, index, true, false, std::move(stack)});
    ledger.statistics[device].count_allocation(size, range.len);
    int64_t allocated = ledger.statistics[device].allocated_bytes();
    guard.unlock();

    if (C10_UNLIKELY(c10::memoryProfilingEnabled())) tell_profiler(range.addr, range.len, allocated, device);
    *addr = range.addr;
    return COULOIR_OK;
}

// Frees a block now, or else once its exports have ended.
void give_back(couloir_pool pool, void *addr) {
    for (;;) {
        uint64_t ended = ledger.exports_ended;
        if (couloir_status status = couloir_pool_free(pool, addr); C10_LIKELY(status != COULOIR_PINNED))
            return complain_unless_ok(status);
        std::lock_guard<std::mutex> guard(ledger.lock);
        // If an export has ended meanwhile, nobody may come to look at the list.
        if (ended == ledger.exports_ended) return ledger.unfreed.push_back({pool, addr});
    }
}

couloir_status end_export(couloir_export exported) {
    if (couloir_status status = couloir_export_destroy(exported)) return status;
    std::unique_lock<std::mutex> guard(ledger.lock);
    ++ledger.exports_ended;
    auto unfreed = std::exchange(ledger.unfreed, {});
    guard.unlock();
    for (auto [pool, addr] : unfreed)
        if (is_npu_running()) give_back(pool, addr);
    return COULOIR_OK;
}

// Returns false if no block of ours starts at `addr`.
bool free_block(void *addr) {
    if (C10_UNLIKELY(is_forked)) return true;
    Stack stack = ledger.history.gather(RecordContext::ALL);
    std::unique_lock<std::mutex> guard(ledger.lock);
    auto found = ledger.blocks.find(addr);
    if (found == ledger.blocks.end()) return false;
    Block block = std::move(found->second);
    ledger.blocks.erase(found);
    if (C10_UNLIKELY(ledger.history.is_wanted())) {
        // The pool holds the memory back by itself, for as long as streams use it.
        for (auto action : {TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED})
            ledger.history.add(action, block.device, addr, block.size, block.stream, block.mempool, stack ? stack : block.stack);
    }
    ledger.statistics[block.device].count_free(block.size, block.len);
    int64_t allocated = ledger.statistics[block.device].allocated_bytes();
    auto sent = C10_LIKELY(ledger.sent.empty()) ? decltype(ledger.sent)::node_type() : ledger.sent.extract(addr);
    guard.unlock();

    if (C10_UNLIKELY(!sent.empty())) sent.mapped().end_export();
    give_back(block.pool, addr);
    if (C10_UNLIKELY(launch_failure)) abort_for_launch_failure();
    if (C10_UNLIKELY(c10::memoryProfilingEnabled())) tell_profiler(addr, -static_cast<int64_t>(block.len), allocated, block.device);
    return true;
}

// The deleter of our tensors. It runs in destructors, so it must not throw.
void delete_block(void *addr) noexcept {
    try {
        if (addr != nullptr && !free_block(addr)) std::fprintf(stderr, "couloir under torch_npu: %p was freed twice\n", addr);
    } catch (const std::exception &error) {
        std::fprintf(stderr, "couloir under torch_npu: %s\n", error.what());
    }
}

}  // namespace
