// Allocating and freeing a block, with the little that torch knows of it and a pool does not.
#pragma once

#include <unordered_map>

#include "npu_counters.hpp"
#include "npu_history.hpp"
#include "npu_statistics.hpp"

namespace {

// The collective that last used a block, which may withdraw its use even after the block's free.
struct Collective {
    void *work;
    Block block;
};

// A block that torch_npu has sent to other processes.
struct Sent {
    Block block;
    couloir_export exported{};  // none while a forced sleep is being tried
    uint64_t offset = 0;
    std::vector<Counter> counters;
    int uncounted = 0;  // sendings whose counter is not known

    void end_export() {
        if (exported.id != 0) complain_unless_ok(couloir_export_destroy(std::exchange(exported, {})));
    }
};

struct Note {
    Stack stack;
    bool is_unsafe = false;  // the device has had a memory fault
    bool was_sent = false;   // torch_npu has then wrapped its deleter
};

// Most programs need none of this, and then no allocation or free looks at it.
class Notes {
public:
    bool are_kept() const { return is_used.load(std::memory_order_relaxed); }

    // The lock, for a call that adds something.
    std::unique_lock<Mutex> lock_to_add() { return is_used = true, std::unique_lock<Mutex>(lock); }

    Note of(void *addr) {
        if (!are_kept() || is_forked) return {};
        std::lock_guard<Mutex> guard(lock);
        auto found = blocks.find(addr);
        return found == blocks.end() ? Note{} : found->second;
    }

    // The lock, once the history has every change to the memory of `device`.
    std::unique_lock<Mutex> lock_up_to_date(int device) {
        auto pools = open_pools(device);
        std::unique_lock<Mutex> guard(lock);
        if (history.is_wanted()) history.add_segments(pools, device);
        return guard;
    }

    void tell(int event, void *addr, aclrtStream stream = nullptr) const {
        if (couloir_npu_listener listening = listener) listening(event, addr, stream);
    }

    // torch_npu's stream sanitizer.
    std::atomic<couloir_npu_listener> listener{nullptr};
    Mutex lock;
    std::unordered_map<void *, Note> blocks;
    std::unordered_map<void *, Collective> collectives;
    std::map<void *, Sent> sent;
    // By file, the counters that we have cleared, and that a live receiver may yet lower.
    std::map<std::string, std::vector<uint64_t>> cleared;
    History history;

private:
    std::atomic<bool> is_used{false};
};

Notes &notes = *new Notes;

C10_NOINLINE void tell_profiler(void *addr, int64_t change, int64_t allocated, int device) {
    c10::reportMemoryUsageToProfiler(addr, change, allocated, totals_of(device).held_bytes, npu(device));
}

C10_NOINLINE void note_allocation(void *addr, size_t size, int device, aclrtStream stream, MempoolId_t mempool, Stack stack) {
    auto guard = notes.lock_up_to_date(device);
    notes.collectives.erase(addr);
    if (notes.history.is_wanted()) notes.history.add(TraceEntry::ALLOC, device, addr, size, stream, mempool, stack);
    if (stack) notes.blocks[addr].stack = std::move(stack);
    guard.unlock();
    notes.tell(COULOIR_NPU_ALLOCATED, addr);
}

// It comes before the free, after which another thread can have the address.
C10_NOINLINE void note_free(void *addr) {
    std::optional<Block> block = find_block(addr);
    if (!block) return;
    notes.tell(COULOIR_NPU_FREED, addr);
    Stack stack = notes.history.gather(RecordContext::ALL);
    MempoolId_t mempool = scopes.mempool_of(*block);
    auto guard = notes.lock_up_to_date(block->device);
    auto note = notes.blocks.extract(addr);
    auto sent = notes.sent.extract(addr);
    if (notes.history.is_wanted()) {
        // The pool holds the memory back by itself, for as long as streams use it.
        for (auto action : {TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED})
            notes.history.add(action, block->device, addr, block->size, block->stream, mempool, stack || !note ? stack : note.mapped().stack);
    }
    guard.unlock();
    if (sent) sent.mapped().end_export();
}

// Counts a block that `pool` has just given.
C10_ALWAYS_INLINE void *adopt_block(const ThreadState &thread, couloir_pool pool, couloir_range range, size_t size, int device) {
    if (C10_UNLIKELY(thread.has_launch_failure)) check(couloir_pool_free(pool, range.addr));
    int64_t allocated = statistics[device].count<1>(pool, size, range.len);
    if (C10_UNLIKELY(c10::memoryProfilingEnabled())) tell_profiler(range.addr, range.len, allocated, device);
    return range.addr;
}

// Allocates from `pool`, at exactly `at` unless that is null.
couloir_status allocate_block(couloir_pool pool, const Route &route, int device, aclrtStream handle, size_t size,
                              size_t align, void *at, void **addr) {
    Stack stack = notes.history.gather(RecordContext::STATE);
    couloir_stream stream{handle, nullptr};
    couloir_request request{sizeof request, size, align, &stream, route.set, at, route.has_own_pages, false, {}};
    couloir_range range;
    if (couloir_status status = couloir_pool_allocate_with(pool, &request, &range)) return status;
    *addr = adopt_block(thread_state, pool, range, size, device);
    if (notes.are_kept()) note_allocation(*addr, size, device, handle, route.mempool, std::move(stack));
    return COULOIR_OK;
}

// Returns false if no block of ours starts at `addr`.
C10_ALWAYS_INLINE bool free_block(void *addr) {
    if (C10_UNLIKELY(is_forked)) return true;
    if (C10_UNLIKELY(notes.are_kept())) note_free(addr);
    const ThreadState &thread = this_thread();
    Block block;
    if (couloir_status status = couloir_torch_npu_free(addr, thread.device, &block); C10_UNLIKELY(status != COULOIR_OK))
        return status != COULOIR_BAD_ADDRESS && (complain_unless_ok(status), true);
    if (C10_UNLIKELY(thread.has_launch_failure)) abort_for_launch_failure();
    int64_t allocated = statistics[block.device].count<-1>(block.pool, block.size, block.len);
    if (C10_UNLIKELY(c10::memoryProfilingEnabled())) tell_profiler(addr, -static_cast<int64_t>(block.len), allocated, block.device);
    return true;
}

// Brings the statistics and the history up to date, after pools have slept or woken.
void follow_sleep() {
    for (int device = 0; device < DEVICES; ++device) {
        for (couloir_pool pool : open_pools(device)) {
            bool sleeps = is_asleep(pool);
            with_statistics(device, [&](Statistics &ours, const couloir_stats &) { ours.set_asleep(pool, sleeps); });
        }
        notes.lock_up_to_date(device);
    }
}

// The deleter of our tensors. It runs in destructors, so it must not throw.
void delete_block(void *addr) noexcept {
    try {
        TORCH_CHECK(addr == nullptr || free_block(addr), addr, " was freed twice");
    } catch (const std::exception &error) {
        couloir_python_log_error("torch_npu", error.what());
    }
}

}  // namespace
