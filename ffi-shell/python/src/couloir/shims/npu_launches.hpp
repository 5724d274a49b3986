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
#include <cstdlib>
#include <cstring>
#include <exception>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "torch_npu.h"

namespace {

namespace caching = c10_npu::NPUCachingAllocator;
using c10_npu::MempoolId_t;
using c10_npu::NPUStream;

// Whether this is the child of a process that had used an NPU.
bool is_forked = false;

C10_ALWAYS_INLINE void ensure_not_forked() {
    TORCH_CHECK(!is_forked, "couloir: device memory cannot be used in a forked child: start the process with spawn instead");
}

// It throws in a forked child, where a thread that is gone may hold it. What must not throw looks at `is_forked` first.
struct Mutex : private std::mutex {
    void lock() { ensure_not_forked(), std::mutex::lock(); }

    using std::mutex::unlock;
};

Mutex streams_lock;
auto &known_streams = *new std::map<aclrtStream, NPUStream>;
// A restart can give each of a device's streams a new handle.
std::atomic<uint32_t> restarts{0};

// All that a warm call needs of its thread. It is one plain struct, since a library pays a call for each thread-local.
struct ThreadState {
    bool has_launch_failure = false;
    // Where its new tensors go.
    couloir_npu_pools *region = nullptr;
    bool has_own_pages = false;
    // Its current stream, when it last looked.
    c10::DeviceIndex device = -1;
    c10::StreamId stream_id = 0;
    uint32_t restarts = 0;
    aclrtStream stream = nullptr;
};

thread_local ThreadState thread_state;

// The compiler would otherwise look the address up again after each call.
C10_ALWAYS_INLINE ThreadState &this_thread() {
    ThreadState *state = &thread_state;
    asm("" : "+r"(state));
    return *state;
}

// torch_npu reports a failed launch only once, so what a drain catches has to reach the user.
thread_local std::exception_ptr launch_failure;

void raise_launch_failure() {
    if (C10_UNLIKELY(std::exchange(thread_state.has_launch_failure, false))) std::rethrow_exception(std::move(launch_failure));
}

// Returns what `work` does, or false if it throws.
template <typename Work>
bool keeping_launch_failure(Work work) noexcept {
    try {
        return work();
    } catch (...) {
        if (!std::exchange(thread_state.has_launch_failure, true)) launch_failure = std::current_exception();
        return false;
    }
}

// A call can succeed in spite of a failed drain, as by growing instead.
void check(couloir_status status) {
    raise_launch_failure();
    if (C10_LIKELY(status == COULOIR_OK)) return;
    if (status == COULOIR_OUT_OF_MEMORY)
        C10_THROW_ERROR(OutOfMemoryError, c10::str("NPU out of memory. couloir: ", couloir_last_error()));
    C10_THROW_ERROR(Error, c10::str("couloir: ", couloir_last_error()));
}

// The text of such a failure, once; otherwise NULL.
const char *take_launch_failure() {
    thread_local std::string text;
    try {
        raise_launch_failure();
        return nullptr;
    } catch (const std::exception &error) {
        text = error.what();
    } catch (...) {
        text = "a launch failed";
    }
    return text.c_str();
}

// For destructors, and for callers that expect no exception. A forked child has nothing to give back. If the call has
// succeeded, a failed launch stays for the thread's next one that can raise it.
void complain_unless_ok(couloir_status status) {
    if (status == COULOIR_OK || status == COULOIR_FORKED) return;
    const char *failure = take_launch_failure();
    couloir_python_log_error("torch_npu", failure != nullptr ? failure : couloir_last_error());
}

// For a free or a check, which cannot throw. Having reported a failure, torch_npu drops all later launches in silence, so the program
// would go on to read wrong data. Its own allocator aborts here too.
[[noreturn]] void abort_for_launch_failure() {
    std::fprintf(stderr, "couloir under torch_npu: a free or a check has met a failed launch: %s\n", take_launch_failure());
    std::abort();
}

c10::Device npu(int device) { return {c10::DeviceType::PrivateUse1, static_cast<c10::DeviceIndex>(device)}; }

// Returns the stream's handle, without draining, and keeps the way back from it.
aclrtStream remember(NPUStream stream) {
    aclrtStream handle = stream.stream(false);
    std::lock_guard<Mutex> guard(streams_lock);
    known_streams.insert_or_assign(handle, stream);
    return handle;
}

// Like `remember`, for the thread's current stream.
C10_ALWAYS_INLINE aclrtStream remember_often(ThreadState &last, NPUStream stream) {
    uint32_t now = restarts.load(std::memory_order_relaxed);
    if (C10_UNLIKELY(last.stream_id != stream.id() || last.device != stream.device_index() || last.restarts != now))
        last.stream = remember(stream), last.device = stream.device_index(), last.stream_id = stream.id(), last.restarts = now;
    return last.stream;
}

std::optional<NPUStream> recall(aclrtStream handle) {
    std::lock_guard<Mutex> guard(streams_lock);
    auto found = known_streams.find(handle);
    return found == known_streams.end() ? std::nullopt : std::make_optional(found->second);
}

bool is_launch_thread() {
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    return std::strcmp(name, "acl_thread") == 0;
}

// couloir calls this, with none of its locks held, before it waits or records a fence itself. Returning false makes that fail.
bool drain_launch_queue(void *, uint32_t device, const couloir_stream *stream) noexcept {
    if (is_launch_thread()) return false;  // It would wait for itself.
    return keeping_launch_failure([&] {
        // torch_npu drains the queue of the current device, whichever the stream's is.
        c10::DeviceGuard guard(npu(static_cast<int>(device)));
        if (auto known = stream ? recall(stream->handle) : std::nullopt) return known->stream() != nullptr;
        return c10_npu::npuSynchronizeDevice(true);
    });
}

}  // namespace
