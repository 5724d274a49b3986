// Checkpoints of a graph pool, by which graph trees go back to the blocks that were live after an earlier capture.
#pragma once

#include "npu_blocks.hpp"

namespace {

struct Checkpoint final : caching::AllocatorState {
    Checkpoint(int device, MempoolId_t id) : device(device), id(id), blocks(blocks_in(device, id)) {}

    // As torch_npu expects, it frees every live block of the pool, and allocates every one of the checkpoint.
    caching::CheckpointDelta restore() const {
        TORCH_CHECK(scopes.is_ours(device, id), "couloir: the pool of this checkpoint has been released");
        caching::CheckpointDelta delta;
        auto live = blocks_in(device, id);
        for (auto found = live.begin(); found != live.end();) {
            auto wanted = blocks.find(found->first);
            bool stays = wanted != blocks.end() && wanted->second.first.size == found->second.first.size &&
                         wanted->second.first.stream == found->second.first.stream;
            delta.ptrs_freed.push_back(found->first);
            found = stays ? std::next(found) : (free_block(found->first), live.erase(found));
        }
        for (auto &[addr, entry] : blocks) {
            auto &[block, route] = entry;
            void *same;
            if (live.count(addr) == 0)
                check(allocate_block(block.pool, route, device, block.stream, block.size, 0, addr, &same));
        }
        // Not earlier: after a failure, these would free blocks that tensors still own.
        for (auto &[addr, entry] : blocks) delta.dataptrs_allocd.emplace_back(addr, addr, delete_block, npu(device));
        return delta;
    }

    int device;
    MempoolId_t id;
    std::map<void *, std::pair<Block, Route>> blocks;
};

}  // namespace
