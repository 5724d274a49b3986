// torch's statistics of one device, over all of its pools.
#pragma once

#include <thread>

#include "npu_pools.hpp"

namespace {

using caching::DeviceStats;
using caching::Stat;
using caching::StatArray;

constexpr size_t ALL = 0, SMALL = 1, LARGE = 2;
// torch counts blocks up to this length in its small pool.
constexpr uint64_t LONGEST_SMALL = 1 << 20;

couloir_stats totals_of(int device) {
    couloir_stats totals = COULOIR_INIT(couloir_stats);
    check(couloir_torch_npu_stats(device, &totals));
    return totals;
}

// It guards a few additions, for which a mutex would take longer than they do.
class SpinLock {
public:
    void lock() {
        while (C10_UNLIKELY(is_held.exchange(true, std::memory_order_acquire))) std::this_thread::yield();
    }

    void unlock() { is_held.store(false, std::memory_order_release); }

private:
    std::atomic<bool> is_held{false};
};

class alignas(64) Statistics {
public:
    // Counts a block that has come, or with a `sign` of -1 one that has gone. Returns the allocated bytes.
    template <int sign>
    C10_ALWAYS_INLINE int64_t count(couloir_pool pool, int64_t size, int64_t len) {
        std::lock_guard<SpinLock> guard(lock);
        size_t kind = kind_of(len);
        Share &share = share_of(pool);
        share.live[kind].blocks += sign, share.live[kind].size += sign * size, share.live[kind].len += sign * len;
        if (C10_LIKELY(!share.is_asleep)) change<sign>(kind, {1, size, len});
        return bytes[ALL].current;
    }

    // The blocks of a pool that is asleep take no memory, so they count as freed until it wakes.
    void set_asleep(couloir_pool pool, bool is_asleep) {
        Share &share = share_of(pool);
        if (std::exchange(share.is_asleep, is_asleep) == is_asleep) return;
        for (size_t kind : {SMALL, LARGE}) is_asleep ? change<-1>(kind, share.live[kind]) : change<1>(kind, share.live[kind]);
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

    // Every method but `count` needs it.
    SpinLock lock;
    int64_t ooms = 0, retries = 0;

private:
    struct Amounts {
        int64_t blocks, size, len;
    };

    // What one pool has of the totals.
    struct Share {
        uint64_t pool;
        bool is_asleep;
        Amounts live[3];
    };

    Share &share_of(couloir_pool pool) {
        for (Share &share : shares)
            if (C10_LIKELY(share.pool == pool.id)) return share;
        return add_share(pool);
    }

    C10_NOINLINE Share &add_share(couloir_pool pool) { return shares.emplace_back(Share{pool.id, false, {}}); }

    template <int sign>
    C10_ALWAYS_INLINE void change(size_t kind, Amounts amounts) {
        constexpr auto move = sign > 0 ? raise : lower;
        for (size_t each : {ALL, kind})
            move(blocks[each], amounts.blocks), move(bytes[each], amounts.len), move(requested[each], amounts.size);
    }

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
        int64_t in_used_pages = std::max<int64_t>(0, pools.held_bytes - pools.idle_bytes - pools.block_bytes);
        move_to(unused, in_used_pages, std::max<int64_t>(0, in_used_pages - unused.current));
        waits += pools.host_waits - std::min(pools.host_waits, last.host_waits);
        last = pools;
    }

    template <typename Change>
    void for_each(Change change) {
        for (StatArray *stats : {&blocks, &bytes, &requested}) std::for_each(stats->begin(), stats->end(), change);
        for (Stat *stat : {&reserved, &pages, &unused}) change(*stat);
    }

    std::vector<Share> shares;
    StatArray blocks{}, bytes{}, requested{};
    Stat reserved{}, pages{}, unused{};
    int64_t waits = 0;
    couloir_stats last{};
};

auto *const statistics = new Statistics[DEVICES];

template <typename Use>
void with_statistics(int device, Use use) {
    couloir_stats pools = totals_of(device);
    std::lock_guard<SpinLock> guard(statistics[device].lock);
    use(statistics[device], pools);
}

}  // namespace
