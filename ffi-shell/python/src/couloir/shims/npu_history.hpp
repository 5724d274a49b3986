// What torch.npu.memory._record_memory_history() keeps, and the trackers that hear of each entry.
#pragma once

#include <deque>

#include "npu_scopes.hpp"

namespace {

using Stack = std::shared_ptr<c10::GatheredContext>;
using caching::RecordContext;
using caching::TraceEntry;

// Later releases say which MemPool an entry is of.
template <typename Entry>
auto set_mempool(Entry &entry, MempoolId_t id, int) -> decltype(void(entry.mempool_)) {
    entry.mempool_ = id;
}

template <typename Entry>
void set_mempool(Entry &, MempoolId_t, ...) {}

// Only `gather` may be called without the lock of the notes.
class History {
public:
    // It can take the GIL.
    Stack gather(RecordContext needed) const {
        return C10_LIKELY(level.load(std::memory_order_acquire) < needed) ? nullptr : recorder.load()();
    }

    void configure(bool enable, caching::CreateContextFn gatherer, size_t most, RecordContext when) {
        if (gatherer != nullptr) recorder = gatherer;
        level = enable && gatherer != nullptr ? when : RecordContext::NEVER;
        most_entries = std::max<size_t>(1, most);
        is_enabled = enable;
        entries.clear();
    }

    void attach(std::function<void(const TraceEntry &)> tracker) { trackers.push_back(std::move(tracker)); }

    bool is_on() const { return is_enabled; }

    bool is_wanted() const { return is_enabled || !trackers.empty(); }

    void add(TraceEntry::Action action, int device, const void *addr, size_t size, aclrtStream stream,
             MempoolId_t mempool, const Stack &stack) {
        TraceEntry entry(action, device, reinterpret_cast<int64_t>(addr), size, stream);
        if (level >= RecordContext::ALLOC) entry.context_ = stack;
        set_mempool(entry, mempool, 0);
        for (auto &tracker : trackers) tracker(entry);
        if (!is_enabled) return;
        std::deque<TraceEntry> &trace = entries[device];
        if (trace.size() == most_entries) trace.pop_front();
        trace.push_back(std::move(entry));
    }

    // Adds an entry for each change to the addresses at which `pools` have memory.
    void add_segments(const std::vector<couloir_pool> &pools, int device) {
        couloir_range range;
        for (couloir_pool pool : pools) {
            for (bool has_come; couloir_torch_npu_next_change(pool, &range, &has_come);) {
                auto action = is_paged(pool) ? (has_come ? TraceEntry::SEGMENT_MAP : TraceEntry::SEGMENT_UNMAP)
                                             : (has_come ? TraceEntry::SEGMENT_ALLOC : TraceEntry::SEGMENT_FREE);
                add(action, device, range.addr, range.len, nullptr, NO_MEMPOOL, nullptr);
            }
        }
    }

    void append_to(std::vector<TraceEntry> &trace, int device) {
        trace.insert(trace.end(), entries[device].begin(), entries[device].end());
    }

private:
    std::atomic<RecordContext> level{RecordContext::NEVER};
    std::atomic<caching::CreateContextFn> recorder{nullptr};
    bool is_enabled = false;
    size_t most_entries = 1;
    std::map<int, std::deque<TraceEntry>> entries;  // by device
    std::vector<std::function<void(const TraceEntry &)>> trackers;
};

}  // namespace
