// Graph pools and MemPools, and the scopes that send allocations to them.
//
// Each has a private set for every pool and stream that it allocates on. Graphs that were captured on different streams may
// be replayed at once, since torch_npu's own allocator shares nothing between them.
#pragma once

#include <torch_npu/csrc/core/npu/sys_ctrl/npu_sys_ctrl.h>

#include <algorithm>
#include <functional>
#include <list>
#include <memory>

#include "npu_pools.hpp"

namespace {

constexpr MempoolId_t NO_MEMPOOL{0, 0};

// Where an allocation goes.
struct Route {
    MempoolId_t mempool = NO_MEMPOOL;
    couloir_private_set set{};
    // torch_npu's own allocator keeps the MemPools whose segments are not ours to choose.
    bool is_foreign = false;
    bool has_own_pages = false;
};

// Once torch_npu has shut down, its streams are gone.
bool is_npu_running() { return c10_npu::NpuSysCtrl::GetInstance().GetInitFlag(); }

class Scopes {
public:
    bool any() const { return count.load(std::memory_order_acquire) > 0; }

    // The innermost scope that takes allocations on `stream` decides.
    Route route(int device, aclrtStream stream, couloir_pool pool) {
        std::lock_guard<Mutex> guard(lock);
        for (auto scope = scopes.rbegin(); scope != scopes.rend(); ++scope) {
            if (scope->device != device || !scope->includes(stream)) continue;
            MemPool &mempool = mempools[{device, scope->id}];
            if (mempool.is_foreign || has_foreign_context()) return {scope->id, {}, true};
            couloir_private_set &set = mempool.sets[{pool.id, stream}];
            if (set.id == 0) check(couloir_pool_create_private_set(pool, &set)), lend(set, stream, mempool.is_used_on_oom);
            return {scope->id, set};
        }
        return {};
    }

    void begin(int device, MempoolId_t id, std::function<bool(aclrtStream)> includes, std::unique_ptr<Capture> capture) {
        std::lock_guard<Mutex> guard(lock);
        ++mempools[{device, id}].users;
        scopes.push_back({device, id, std::move(includes), std::move(capture)});
        count = scopes.size();
    }

    void end(int device, MempoolId_t id) {
        // The end of a capture can record events, so it comes after the lock is released.
        std::list<Scope> ended;
        std::lock_guard<Mutex> guard(lock);
        for (auto scope = scopes.begin(); scope != scopes.end();) {
            auto next = std::next(scope);
            if (scope->device == device && scope->id == id) ended.splice(ended.end(), scopes, scope);
            scope = next;
        }
        count = scopes.size();
    }

    // Between the two parts of a conditional node no scope is open, and the capture goes on.
    void mark_capture_begin(int device) {
        auto capture = std::make_unique<Capture>(device);
        std::lock_guard<Mutex> guard(lock);
        marked.emplace(device, std::move(capture));
    }

    void mark_capture_end(int device) {
        decltype(marked)::node_type ended;
        std::lock_guard<Mutex> guard(lock);
        if (auto found = marked.find(device); found != marked.end()) ended = marked.extract(found);
    }

    void add_user(int device, MempoolId_t id) { change(device, id, [](MemPool &mempool) { ++mempool.users; }); }

    void make_foreign(int device, MempoolId_t id) {
        change(device, id, [](MemPool &mempool) { mempool.is_foreign = true; });
    }

    void set_use_on_oom(int device, MempoolId_t id, bool is_used) {
        change(device, id, [&](MemPool &mempool) {
            mempool.is_used_on_oom = is_used;
            for (auto &[place, set] : mempool.sets)
                if (set.id != 0) lend(set, place.second, is_used);
        });
    }

    void remove_user(int device, MempoolId_t id) {
        std::unique_lock<Mutex> guard(lock);
        auto found = mempools.find({device, id});
        if (found == mempools.end() || --found->second.users > 0) return;
        auto sets = std::move(found->second.sets);
        mempools.erase(found);
        guard.unlock();
        for (auto [place, set] : sets)
            if (set.id != 0 && is_npu_running()) complain_unless_ok(couloir_private_set_destroy(set));
    }

    // Whether couloir, and not torch_npu's own allocator, has this pool's memory.
    bool is_ours(int device, MempoolId_t id) {
        std::lock_guard<Mutex> guard(lock);
        auto found = mempools.find({device, id});
        return found != mempools.end() && !found->second.is_foreign;
    }

    // The routes to the sets in `pool`, by the sets' numbers.
    std::map<uint64_t, Route> routes_in(couloir_pool pool) {
        std::lock_guard<Mutex> guard(lock);
        std::map<uint64_t, Route> routes;
        for (auto &[key, mempool] : mempools)
            for (auto &[place, set] : mempool.sets)
                if (uint64_t number; place.first == pool.id && couloir_private_set_number(set, &number) == COULOIR_OK)
                    routes[number] = {key.second, set};
        return routes;
    }

    MempoolId_t mempool_of(const Block &block) {
        return block.set_number == 0 ? NO_MEMPOOL : routes_in(block.pool)[block.set_number].mempool;
    }

private:
    struct MemPool {
        int users = 0;
        bool is_foreign = false, is_used_on_oom = false;
        std::map<std::pair<uint64_t, aclrtStream>, couloir_private_set> sets;  // by pool and stream
    };

    struct Scope {
        int device;
        MempoolId_t id;
        std::function<bool(aclrtStream)> includes;
        std::unique_ptr<Capture> capture;  // none for a MemPool
    };

    static void lend(couloir_private_set set, aclrtStream handle, bool is_lent) {
        couloir_stream stream{handle, nullptr};
        check(couloir_torch_npu_lend_set(set, is_lent ? &stream : nullptr));
    }

    // Older releases never tell the allocator of a MemPool's own, and leave it in the thread's context.
    static bool has_foreign_context() {
#ifdef HAS_createOrIncrefPool
        return false;
#else
        c10_npu::MemPool *active = c10_npu::MemPoolContext::getActiveMemPool();
        return active != nullptr && active->allocator() != nullptr;
#endif
    }

    template <typename Change>
    void change(int device, MempoolId_t id, Change change) {
        std::lock_guard<Mutex> guard(lock);
        change(mempools[{device, id}]);
    }

    Mutex lock;
    std::map<std::pair<int, MempoolId_t>, MemPool> mempools;
    std::list<Scope> scopes;
    std::multimap<int, std::unique_ptr<Capture>> marked;
    std::atomic<size_t> count{0};
};

Scopes &scopes = *new Scopes;

// The live blocks of a graph pool or a MemPool, each with the route by which it can be allocated again.
std::map<void *, std::pair<Block, Route>> blocks_in(int device, MempoolId_t mempool) {
    std::map<uint64_t, std::map<uint64_t, Route>> routes;
    for (couloir_pool pool : open_pools(device)) routes[pool.id] = scopes.routes_in(pool);
    std::map<void *, std::pair<Block, Route>> found;
    for (auto &[addr, block] : live_blocks(device))
        if (const Route &route = routes[block.pool.id][block.set_number]; route.mempool == mempool) found[addr] = {block, route};
    return found;
}

}  // namespace
