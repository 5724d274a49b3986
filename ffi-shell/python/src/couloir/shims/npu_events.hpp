// The pools' fences, as torch_npu's own events. Their records, and the checks' fills, go through the launch queue,
// so a free waits for nothing.
#pragma once

#include <c10/core/StreamGuard.h>
#include <torch_npu/csrc/core/npu/NPUEvent.h>

#include <functional>
#include <memory>
#include <vector>

#include "npu_launches.hpp"

// Its header needs those of every operator. Being weak, the call is null in a release that lacks it.
namespace at_npu::native {
class OpCommand {
public:
    __attribute__((weak)) static void RunOpApi(const std::string &name, std::function<int()> launch, bool waits);
};
}  // namespace at_npu::native

namespace {

// torch_npu sets this bit in the id of an ExternalStream, on which it records no event.
constexpr c10::StreamId EXTERNAL_STREAM = 1 << 30;

// The stream with this handle, if torch_npu queues its work.
std::optional<NPUStream> recall_queued(void *handle) {
    std::optional<NPUStream> stream = recall(handle);
    return stream && (stream->id() & EXTERNAL_STREAM) == 0 ? stream : std::nullopt;
}

struct Event {
    std::unique_ptr<c10_npu::NPUEvent> event;
    uint32_t restarts;  // A restart ends the events that were made before it.
};

// Destroying an event goes through the launch queue, which can release the GIL, so none is destroyed under this lock.
std::mutex events_lock;
auto &recorded_events = *new std::map<void *, Event>;
auto &spare_events = *new std::map<c10::DeviceIndex, std::vector<Event>>;

Event spare_or_new_event(c10::DeviceIndex device) {
    for (;;) {
        std::unique_lock<std::mutex> guard(events_lock);
        auto &spare = spare_events[device];
        if (spare.empty()) return {std::make_unique<c10_npu::NPUEvent>(ACL_EVENT_CAPTURE_STREAM_PROGRESS), restarts};
        Event event = std::move(spare.back());
        spare.pop_back();
        guard.unlock();
        if (event.restarts == restarts) return event;
    }
}

bool record_event(void *handle, void **recorded) noexcept {
    return keeping_launch_failure([&] {
        std::optional<NPUStream> stream = recall_queued(handle);
        if (!stream) return true;
        c10::DeviceGuard device(stream->device());
        Event event = spare_or_new_event(stream->device_index());
        event.event->record(*stream);
        *recorded = event.event->event();
        std::lock_guard<std::mutex> guard(events_lock);
        recorded_events.emplace(*recorded, std::move(event));
        return true;
    });
}

bool query_event(void *handle, bool *passed) noexcept {
    return keeping_launch_failure([&] {
        std::unique_lock<std::mutex> guard(events_lock);
        c10_npu::NPUEvent &event = *recorded_events.at(handle).event;
        guard.unlock();
        *passed = event.query();
        return true;
    });
}

void release_event(void *handle) noexcept {
    std::lock_guard<std::mutex> guard(events_lock);
    auto entry = recorded_events.extract(handle);
    spare_events[entry.mapped().event->device_index()].push_back(std::move(entry.mapped()));
}

bool queue_fill(void *handle, void *addr, uint64_t len, uint8_t byte, bool *is_queued) noexcept {
    return keeping_launch_failure([&] {
        auto run = at_npu::native::OpCommand::RunOpApi;
        std::optional<NPUStream> stream = recall_queued(handle);
        if (run == nullptr || !stream) return true;
        c10::StreamGuard current(stream->unwrap());
        run("aclrtMemsetAsync", [=] { return aclrtMemsetAsync(addr, len, byte, len, handle); }, false);
        return *is_queued = true;
    });
}

constexpr couloir_event_queue EVENT_QUEUE{record_event, query_event, release_event, queue_fill};

}  // namespace
