// torch's statistics of one device, over all of its pools.
#pragma once

#include "npu_pools.hpp"

namespace {

using caching::DeviceStats;
using caching::Stat;
using caching::StatArray;

constexpr size_t ALL = 0, SMALL = 1, LARGE = 2;
// torch counts blocks up to this length in its small pool.
constexpr uint64_t LONGEST_SMALL = 1 << 20;

// The counters of the pools of `device`, added up.
couloir_stats totals_of(int device) {
    couloir_stats sum{};
    for (couloir_pool pool : open_pools(device)) {
        couloir_stats one = COULOIR_INIT(couloir_stats);
        check(couloir_pool_stats(pool, &one));
        for (auto field : {&couloir_stats::held_bytes, &couloir_stats::idle_bytes, &couloir_stats::taken_bytes,
                           &couloir_stats::pages_taken, &couloir_stats::pages_returned, &couloir_stats::host_waits})
            sum.*field += one.*field;
        // A sleeping pool's blocks take no memory.
        sum.block_bytes += std::min(one.block_bytes, one.held_bytes - one.idle_bytes);
        sum.peak_budget_bytes = one.peak_budget_bytes;
    }
    return sum;
}

class Statistics {
public:
    void count_allocation(int64_t size, int64_t len) {
        for (size_t kind : {ALL, kind_of(len)}) raise(blocks[kind], 1), raise(bytes[kind], len), raise(requested[kind], size);
    }

    void count_free(int64_t size, int64_t len) {
        for (size_t kind : {ALL, kind_of(len)}) lower(blocks[kind], 1), lower(bytes[kind], len), lower(requested[kind], size);
    }

    int64_t allocated_bytes() const { return bytes[ALL].current; }

    // Adds our figures to those of torch_npu's own allocator. `pools` is the device's `totals_of`.
    void add_to(DeviceStats &stats, const couloir_stats &pools) {
        follow(pools);
        add(stats.allocation, blocks), add(stats.active, blocks);
        add(stats.allocated_bytes, bytes), add(stats.active_bytes, bytes), add(stats.requested_bytes, requested);
        // Pages serve blocks of either kind in turn, so they count as large.
        for (size_t kind : {ALL, LARGE}) {
            add(stats.reserved_bytes[kind], reserved);
            add(stats.segment[kind], pages);
            add(stats.inactive_split_bytes[kind], unused);
        }
        stats.num_ooms += ooms;
        stats.num_alloc_retries += retries;
#ifdef HAS_DeviceAllocator
        stats.num_device_alloc += pages.allocated;
        stats.num_device_free += pages.freed;
        stats.num_sync_all_streams += waits;
#endif
    }

    // The pools must have reset theirs before `pools` was read.
    void reset_peaks(const couloir_stats &pools) {
        follow(pools);
        for_each([](Stat &stat) { stat.peak = stat.current; });
    }

    void reset_accumulated(const couloir_stats &pools) {
        follow(pools);
        for_each([](Stat &stat) { stat.allocated = stat.freed = 0; });
        ooms = retries = waits = 0;
    }

    int64_t ooms = 0, retries = 0;

private:
    static size_t kind_of(uint64_t len) { return len <= LONGEST_SMALL ? SMALL : LARGE; }

    static void raise(Stat &stat, int64_t amount) {
        stat.allocated += amount;
        stat.peak = std::max(stat.peak, stat.current += amount);
    }

    static void lower(Stat &stat, int64_t amount) { stat.freed += amount, stat.current -= amount; }

    static void add(Stat &sum, const Stat &stat) {
        sum.current += stat.current, sum.peak += stat.peak, sum.allocated += stat.allocated, sum.freed += stat.freed;
    }

    static void add(StatArray &sums, const StatArray &stats) {
        for (size_t kind : {ALL, SMALL, LARGE}) add(sums[kind], stats[kind]);
    }

    // Brings `stat` to `current`, when `rise` has been added to it since the last time.
    static void move_to(Stat &stat, int64_t current, int64_t rise) {
        stat.allocated += rise, stat.freed += stat.current + rise - current;
        stat.peak = std::max(stat.peak, stat.current = current);
    }

    // Takes in what only the pools can count.
    void follow(const couloir_stats &pools) {
        // Another thread may have brought a later reading first.
        if (pools.pages_taken < last.pages_taken || pools.pages_returned < last.pages_returned) return;
        move_to(reserved, pools.held_bytes, pools.taken_bytes - last.taken_bytes);
        reserved.peak = std::max(pools.peak_budget_bytes, pools.held_bytes);
        move_to(pages, pools.pages_taken - pools.pages_returned, pools.pages_taken - last.pages_taken);
        int64_t in_used_pages = pools.held_bytes - pools.idle_bytes - pools.block_bytes;
        move_to(unused, in_used_pages, std::max<int64_t>(0, in_used_pages - unused.current));
        waits += pools.host_waits - std::min(pools.host_waits, last.host_waits);
        last = pools;
    }

    template <typename Change>
    void for_each(Change change) {
        for (StatArray *stats : {&blocks, &bytes, &requested}) std::for_each(stats->begin(), stats->end(), change);
        for (Stat *stat : {&reserved, &pages, &unused}) change(*stat);
    }

    StatArray blocks{}, bytes{}, requested{};
    Stat reserved{}, pages{}, unused{};
    int64_t waits = 0;
    couloir_stats last{};
};

}  // namespace
