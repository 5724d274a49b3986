// Graph capture. A graph goes on using the memory that it has freed, so that lies in a private set.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "npu_pools.hpp"

namespace {

using GraphPoolId = std::pair<unsigned long long, unsigned long long>;

// The graphs that share one memory pool.
struct GraphMemory {
    couloir_private_set set{};
    int graphs = 0;
};

struct Capture {
    int device;
    GraphPoolId id;
    couloir_private_set set;
    std::function<bool(aclrtStream)> includes;
    std::vector<aclrtStream> streams;
};

std::mutex graphs_lock;
auto &graph_memory = *new std::map<std::pair<int, GraphPoolId>, GraphMemory>;
auto &captures = *new std::vector<Capture>;
std::atomic<bool> capturing{false};

// A stream that joins a capture is first seen when it allocates.
void join_capture(couloir_pool pool, int device, const couloir_stream &stream) {
    std::unique_lock<std::mutex> guard(graphs_lock);
    for (Capture &capture : captures) {
        if (capture.device != device) continue;
        if (std::count(capture.streams.begin(), capture.streams.end(), stream.handle)) return;
        if (!capture.includes(stream.handle)) continue;
        // With a capture already under way, this neither waits nor drains.
        check(couloir_pool_begin_capture(pool, &stream, capture.set));
        capture.streams.push_back(stream.handle);
        return;
    }
}

}  // namespace

extern "C" {

void couloir_npu_begin_capture(int device, GraphPoolId id, std::function<bool(aclrtStream)> includes) {
    couloir_pool pool = process_pool(device);
    couloir_stream stream{remember(c10_npu::getCurrentNPUStream(static_cast<c10::DeviceIndex>(device))), nullptr};
    std::unique_lock<std::mutex> guard(graphs_lock);
    GraphMemory &memory = graph_memory[{device, id}];
    if (memory.set.id == 0) check(couloir_pool_create_private_set(pool, &memory.set));
    couloir_private_set set = memory.set;
    guard.unlock();

    check(couloir_pool_begin_capture(pool, &stream, set));
    guard.lock();
    ++graph_memory[{device, id}].graphs;
    captures.push_back({device, id, set, std::move(includes), {stream.handle}});
    capturing = true;
}

void couloir_npu_end_capture(int device, GraphPoolId id) {
    std::lock_guard<std::mutex> guard(graphs_lock);
    auto is_it = [&](const Capture &capture) { return capture.device == device && capture.id == id; };
    auto capture = std::find_if(captures.begin(), captures.end(), is_it);
    if (capture == captures.end()) return;
    for (aclrtStream handle : capture->streams) {
        couloir_stream stream{handle, nullptr};
        complain_unless_ok(couloir_pool_end_capture(opened_pool(WHOLE_PROCESS, device), &stream));
    }
    captures.erase(capture);
    capturing = !captures.empty();
}

void couloir_npu_release_graph(int device, GraphPoolId id) {
    std::unique_lock<std::mutex> guard(graphs_lock);
    auto found = graph_memory.find({device, id});
    if (found == graph_memory.end() || --found->second.graphs > 0) return;
    couloir_private_set set = found->second.set;
    graph_memory.erase(found);
    guard.unlock();
    complain_unless_ok(couloir_private_set_abandon(set));
}

}  // extern "C"
