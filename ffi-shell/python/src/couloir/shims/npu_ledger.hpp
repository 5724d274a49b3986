// What torch knows of each block and a pool does not, with the statistics and the history that follow from it.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "npu_history.hpp"
#include "npu_statistics.hpp"

namespace {

struct Block {
    couloir_pool pool;
    uint64_t size, len;
    aclrtStream stream;
    MempoolId_t mempool;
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

// The counter that torch_npu keeps in shared memory for each sending of a tensor. The receiver lowers it when it lets go.
struct Counter {
    std::string file;
    uint64_t index;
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
    // By file, the counters that a forced sleep has cleared, and that a live receiver may yet lower.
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
    couloir_request request{sizeof request, size, align, &stream, route.set, at, route.has_own_pages, {}};
    couloir_range range;
    if (couloir_status status = couloir_pool_allocate_with(pool, &request, &range)) return status;

    std::unique_lock<std::mutex> guard(ledger.lock);
    if (C10_UNLIKELY(!ledger.collectives.empty())) ledger.collectives.erase(range.addr);
    if (C10_UNLIKELY(ledger.history.is_wanted()))
        ledger.history.add(TraceEntry::ALLOC, device, range.addr, size, handle, route.mempool, stack);
    auto index = static_cast<c10::DeviceIndex>(device);
    ledger.blocks.emplace(range.addr, Block{pool, size, range.len, handle, route.mempool, index, true, false, std::move(stack)});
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

// Programs such as FSDP free a tensor on the stream that last used it, with no `record_stream`, and have its own stream
// wait later. That is enough for torch_npu's allocator, which gives the memory to no other stream. The pools do.
void count_freeing_stream(void *addr, const Block &block) noexcept {
    if (C10_UNLIKELY(is_forked || !is_npu_running())) return;
    try {
        couloir_stream current{current_stream_on(block.device), nullptr};
        if (C10_LIKELY(current.handle == block.stream)) return;
        // A capture gives its memory only to the same stream, and a use would hold it back until the end.
        if (scopes.is_capturing_into(block.device, block.mempool)) return;
        complain_unless_ok(couloir_pool_use_on(block.pool, addr, &current));
    } catch (const std::exception &error) {
        std::fprintf(stderr, "couloir under torch_npu: %s\n", error.what());
    }
}

// Returns false if no block of ours starts at `addr`.
bool free_block(void *addr) {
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
    count_freeing_stream(addr, block);
    give_back(block.pool, addr);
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
