// torch_npu's launch queue, which hides kernels from a fence until it is drained, and the errors that come of it.
//
// A drain releases and retakes the GIL, so no lock of the shim's is held over a call that can cause one. The shim's
// tables are never destroyed, since tensors are freed until the very end of the process.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <sys/prctl.h>
#include <torch_npu/csrc/core/npu/NPUCachingAllocator.h>
#include <torch_npu/csrc/core/npu/NPUFunctions.h>
#include <torch_npu/csrc/core/npu/NPUStream.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <exception>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "couloir.h"

namespace {

namespace caching = c10_npu::NPUCachingAllocator;
using c10_npu::MempoolId_t;
using c10_npu::NPUStream;

std::mutex streams_lock;
auto &known_streams = *new std::map<aclrtStream, NPUStream>;
// A restart can give each of a device's streams a new handle.
std::atomic<uint32_t> restarts{0};

// torch_npu reports a failed launch only once, so what a drain catches has to reach the user.
thread_local std::exception_ptr launch_failure;

void check(couloir_status status) {
    if (C10_LIKELY(status == COULOIR_OK)) return;
    if (launch_failure) std::rethrow_exception(std::exchange(launch_failure, nullptr));
    if (status == COULOIR_OUT_OF_MEMORY)
        C10_THROW_ERROR(OutOfMemoryError, c10::str("NPU out of memory. couloir: ", couloir_last_error()));
    C10_THROW_ERROR(Error, c10::str("couloir: ", couloir_last_error()));
}

// The text of such a failure, once; otherwise NULL.
const char *take_launch_failure() {
    thread_local std::string text;
    try {
        if (launch_failure) std::rethrow_exception(std::exchange(launch_failure, nullptr));
        return nullptr;
    } catch (const std::exception &error) {
        text = error.what();
    } catch (...) {
        text = "a launch failed";
    }
    return text.c_str();
}

// For destructors, and for callers that expect no exception. A forked child has nothing to give back.
void complain_unless_ok(couloir_status status) {
    if (status == COULOIR_OK || status == COULOIR_FORKED) return;
    const char *failure = take_launch_failure();
    std::fprintf(stderr, "couloir under torch_npu: %s\n", failure != nullptr ? failure : couloir_last_error());
}

c10::Device npu(int device) { return {c10::DeviceType::PrivateUse1, static_cast<c10::DeviceIndex>(device)}; }

// Returns the stream's handle, without draining, and keeps the way back from it.
aclrtStream remember(NPUStream stream) {
    aclrtStream handle = stream.stream(false);
    std::lock_guard<std::mutex> guard(streams_lock);
    known_streams.insert_or_assign(handle, stream);
    return handle;
}

// Whether torch_npu can be asked for this thread's current streams. Asking gives device 0 to a thread that has none.
enum class Streams : uint8_t { UNKNOWN, READY, GONE };
thread_local Streams thread_streams = Streams::UNKNOWN;
// Whether this is the child of a process that had used an NPU.
bool is_forked = false;

// Call it after torch_npu has given this thread a stream, so that `watch` is destroyed before torch_npu's table of them.
void note_thread_streams() {
    if (thread_streams != Streams::UNKNOWN) return;
    thread_local struct Watch {
        ~Watch() { thread_streams = Streams::GONE; }
    } watch;
    thread_streams = Streams::READY;
}

// Like `remember`, for the thread's current stream.
aclrtStream remember_often(NPUStream stream) {
    thread_local struct {
        c10::DeviceIndex device = -1;
        c10::StreamId id = 0;
        uint32_t restarts = 0;
        aclrtStream handle = nullptr;
    } last;
    uint32_t now = restarts.load(std::memory_order_relaxed);
    if (C10_UNLIKELY(last.id != stream.id() || last.device != stream.device_index() || last.restarts != now)) {
        last = {stream.device_index(), stream.id(), now, remember(stream)};
        note_thread_streams();
    }
    return last.handle;
}

// This thread's current stream on `device`, which is in use already. It starts no device, and does not drain.
aclrtStream current_stream_on(c10::DeviceIndex device) {
    int current = 0;
    if (C10_UNLIKELY(thread_streams != Streams::READY) &&
        (thread_streams == Streams::GONE || aclrtGetDevice(&current) != ACL_SUCCESS))
        return remember(NPUStream(NPUStream::UNCHECKED, c10::Stream(c10::Stream::DEFAULT, npu(device))));
    if (C10_LIKELY(c10_npu::GetDevice(&current) == ACL_SUCCESS && current == device))
        return remember_often(c10_npu::getCurrentNPUStream(device));
    // torch_npu starts the current device, whichever it is asked about.
    c10::DeviceGuard guard(npu(device));
    return remember_often(c10_npu::getCurrentNPUStream(device));
}

std::optional<NPUStream> recall(aclrtStream handle) {
    std::lock_guard<std::mutex> guard(streams_lock);
    auto found = known_streams.find(handle);
    return found == known_streams.end() ? std::nullopt : std::make_optional(found->second);
}

bool is_launch_thread() {
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    return std::strcmp(name, "acl_thread") == 0;
}

// couloir calls this, with none of its locks held, before each fence. Returning false makes that fence fail.
bool drain_launch_queue(void *, uint32_t device, const couloir_stream *stream) noexcept {
    if (is_launch_thread()) return false;  // It would wait for itself.
    try {
        // torch_npu drains the queue of the current device, whichever the stream's is.
        c10::DeviceGuard guard(npu(static_cast<int>(device)));
        if (auto known = stream ? recall(stream->handle) : std::nullopt) return known->stream() != nullptr;
        return c10_npu::npuSynchronizeDevice(true);
    } catch (...) {
        launch_failure = std::current_exception();
        return false;
    }
}

}  // namespace
