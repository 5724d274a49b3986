// The pools' blocks and holes as the segments of a snapshot.
#pragma once

#include "npu_blocks.hpp"

namespace {

using caching::SegmentInfo;

void add_hole(SegmentInfo &segment, int64_t len) {
    if (len == 0) return;
    if (segment.blocks.empty() || segment.blocks.back().allocated) segment.blocks.emplace_back();
    segment.blocks.back().size += len;
}

void add_extent(SegmentInfo &segment, const couloir_extent &extent) {
    int64_t len = extent.range.len;
    segment.total_size += len;
    // Another thread may have freed the block since the walk.
    auto found = extent.kind == COULOIR_EXTENT_LIVE ? find_block(extent.range.addr) : std::nullopt;
    if (!found || found->size != extent.size) return add_hole(segment, len);

    const Block &block = *found;
    caching::BlockInfo &info = segment.blocks.emplace_back();
    info.size = block.len, info.requested_size = block.size, info.context_when_allocated = notes.of(extent.range.addr).stack;
    info.allocated = info.active = true;
    // Memory belongs to no stream for life, so a segment is filed under its first block's.
    if (segment.allocated_size == 0) segment.stream = block.stream, segment.is_large = false;
    segment.is_large |= block.len > LONGEST_SMALL;
    segment.allocated_size += info.size, segment.active_size += info.size, segment.requested_size += info.requested_size;
    add_hole(segment, len - info.size);
}

// Each run of memory with one owner is a segment, as with expandable segments. A stitched block is one by itself.
std::vector<SegmentInfo> segments_of(couloir_pool pool, int device) {
    auto extents = extents_of(pool);
    auto routes = scopes.routes_in(pool);
    bool is_expandable = is_paged(pool);
    std::vector<SegmentInfo> segments;
    std::optional<uint64_t> open_set;
    for (const couloir_extent &extent : extents) {
        if (extent.kind != COULOIR_EXTENT_LIVE && extent.kind != COULOIR_EXTENT_FREE && extent.kind != COULOIR_EXTENT_PENDING) {
            open_set.reset();
            continue;
        }
        if (open_set != extent.set_number) {
            SegmentInfo &segment = segments.emplace_back();
            segment.device = device, segment.address = reinterpret_cast<int64_t>(extent.range.addr);
            segment.is_large = true, segment.is_expandable = is_expandable;
            segment.owner_private_pool_id = routes[extent.set_number].mempool;
            open_set = extent.set_number;
        }
        add_extent(segments.back(), extent);
    }
    return segments;
}

// Adds our segments and history to a snapshot of torch_npu's own allocator: all of them, or those of one `mempool`.
void complete_snapshot(caching::SnapshotInfo &snapshot, MempoolId_t mempool) {
    for (int device = 0; device < static_cast<int>(snapshot.device_traces.size()); ++device) {
        auto pools = open_pools(device);
        int64_t active = 0;
        for (couloir_pool pool : pools) {
            if (is_asleep(pool)) continue;
            for (SegmentInfo &segment : segments_of(pool, device)) {
                if (mempool != NO_MEMPOOL && segment.owner_private_pool_id != mempool) continue;
                active += segment.active_size;
                snapshot.segments.push_back(std::move(segment));
            }
        }
        if (pools.empty()) continue;
        auto &trace = snapshot.device_traces[device];
        auto is_snapshot = [](const TraceEntry &entry) { return entry.action_ == TraceEntry::SNAPSHOT; };
        trace.erase(std::remove_if(trace.begin(), trace.end(), is_snapshot), trace.end());
        auto guard = notes.lock_up_to_date(device);
        notes.history.append_to(trace, device);
        notes.history.add(TraceEntry::SNAPSHOT, device, nullptr, active, nullptr, mempool, nullptr);
    }
    std::sort(snapshot.segments.begin(), snapshot.segments.end(), [](const SegmentInfo &one, const SegmentInfo &other) {
        return std::pair(one.device, one.address) < std::pair(other.device, other.address);
    });
}

}  // namespace
