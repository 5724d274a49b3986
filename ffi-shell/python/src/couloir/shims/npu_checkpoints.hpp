// Checkpoints of a graph pool, by which graph trees go back to the blocks that were live after an earlier capture.
#pragma once

#include "npu_ledger.hpp"

namespace {

struct Checkpoint final : caching::AllocatorState {
    Checkpoint(int device, MempoolId_t id) : device(device), id(id), blocks(ledger.blocks_in(device, id)) {}

    // As torch_npu expects, it frees every live block of the pool, and allocates every one of the checkpoint.
    caching::CheckpointDelta restore() const {
        TORCH_CHECK(scopes.is_ours(device, id), "couloir: the pool of this checkpoint has been released");
        caching::CheckpointDelta delta;
        std::map<void *, Block> live = ledger.blocks_in(device, id);
        for (auto found = live.begin(); found != live.end();) {
            auto wanted = blocks.find(found->first);
            bool stays = wanted != blocks.end() && wanted->second.size == found->second.size &&
                         wanted->second.stream == found->second.stream;
            delta.ptrs_freed.push_back(found->first);
            found = stays ? std::next(found) : (free_block(found->first), live.erase(found));
        }
        for (auto &[addr, block] : blocks) {
            void *same;
            if (live.count(addr) == 0)
                check(allocate_block(block.pool, route_of(block), device, block.stream, block.size, 0, addr, &same));
        }
        // Not earlier: after a failure, these would free blocks that tensors still own.
        for (auto &[addr, block] : blocks) delta.dataptrs_allocd.emplace_back(addr, addr, delete_block, npu(device));
        return delta;
    }

    Route route_of(const Block &block) const {
        auto routes = scopes.routes_in(block.pool);
        auto found = std::find_if(routes.begin(), routes.end(), [&](const Route &route) { return route.set.id == block.set.id; });
        TORCH_CHECK(found != routes.end(), "couloir: the pool of this checkpoint has been released");
        return *found;
    }

    int device;
    MempoolId_t id;
    std::map<void *, Block> blocks;
};

}  // namespace
