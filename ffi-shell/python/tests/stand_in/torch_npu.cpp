// A stand-in for libtorch_npu.so, which needs an NPU. It defines what the shim takes from that library, under the
// real headers and on the simulator, and calls the shim's functions with torch_npu's own types.

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <couloir_sim.h>
#include <torch_npu/csrc/npu/NPUPluggableAllocator.h>

#include <atomic>
#include <string>

using c10::Device;
using c10::DeviceIndex;
using c10_npu::NPUStream;

namespace {

constexpr auto NPU = c10::DeviceType::PrivateUse1;
constexpr int DEVICES = 2, STREAMS = 4;

aclrtStream streams[DEVICES][STREAMS];
aclrtContext contexts[DEVICES];
thread_local DeviceIndex active_device = 0;
thread_local c10::StreamId current_stream = 0;

void set_device(DeviceIndex device) { aclrtSetCurrentContext(contexts[active_device = device]); }

c10::Stream stream_of(int device, c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, Device(NPU, device), id); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
    c10::DeviceType type() const override { return NPU; }
    Device getDevice() const override { return {NPU, active_device}; }
    void setDevice(Device device) const override { set_device(device.index()); }
    void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
    Device exchangeDevice(Device device) const override {
        Device previous = getDevice();
        setDevice(device);
        return previous;
    }
    c10::Stream getStream(Device device) const override { return stream_of(device.index(), current_stream); }
    c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
    DeviceIndex deviceCount() const noexcept override { return DEVICES; }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

// Runs a call, and gives Python the exception that torch would have raised, or NULL.
template <class Call> const char *attempt(Call call) {
    thread_local std::string text;
    try {
        call();
        return nullptr;
    } catch (const c10::OutOfMemoryError &error) {
        text = std::string("OutOfMemoryError:") + error.what_without_backtrace();
    } catch (const std::exception &error) {
        text = std::string("RuntimeError:") + error.what();
    }
    return text.c_str();
}

// The type of function that one of torch_npu's setters takes, so that a change of signature is noticed.
using Pluggable = torch::npu::NPUPluggableAllocator::NPUPluggableAllocator;
template <class Function> Function *argument_of(void (Pluggable::*)(std::function<Function>));
#define HOOK(setter) reinterpret_cast<decltype(argument_of(&Pluggable::setter))>(hook)

}  // namespace

extern "C" {
// Switches and counters for the tests.
bool drain_does_nothing, next_drain_fails;
int drains[DEVICES];
}

// As in torch_npu, it is the current device's queue that is drained.
aclrtStream NPUStream::stream() const {
    if (std::exchange(next_drain_fails, false)) throw std::runtime_error("an earlier launch failed");
    ++drains[active_device];
    if (!drain_does_nothing) couloirSimDrainLaunchQueue();
    return stream(false);
}

aclrtStream NPUStream::stream(const bool) const { return streams[device_index()][id()]; }

NPUStream c10_npu::getCurrentNPUStream(DeviceIndex device) {
    return NPUStream(NPUStream::UNCHECKED, stream_of(device, current_stream));
}

bool c10_npu::npuSynchronizeDevice(bool) {
    getCurrentNPUStream(active_device).stream();
    return aclrtSynchronizeDevice() == ACL_SUCCESS;
}

extern "C" {

void initialise() {
    aclInit(nullptr);
    for (int device = DEVICES - 1; device >= 0; --device) {
        aclrtSetDevice(device);
        aclrtGetCurrentContext(&contexts[device]);
        for (aclrtStream &stream : streams[device]) aclrtCreateStream(&stream);
    }
}

aclrtStream use_stream(int device, int id) {
    set_device(device);
    return streams[device][current_stream = id];
}

int get_device() { return active_device; }

const char *call_alloc(void *(*alloc)(size_t, int, aclrtStream), size_t size, void **data) {
    return attempt([&] { *data = alloc(size, active_device, streams[active_device][current_stream]); });
}

const char *call_record_stream(void *hook, void *data, int device, int id) {
    return attempt([&] { HOOK(set_record_stream_fn)(data, NPUStream(NPUStream::UNCHECKED, stream_of(device, id))); });
}

const char *call_reset(void *hook) {
    return attempt([&] { HOOK(set_reset_fn)(true); });
}

const char *call_memory_fraction(void *hook, double fraction) {
    return attempt([&] { HOOK(set_memory_fraction_fn)(fraction, active_device); });
}

const char *call_base_alloc(void *hook, void *data, void **base, size_t *size) {
    return attempt([&] { *base = HOOK(set_base_alloc_fn)(data, size); });
}

const char *call_get_device_stats(void *hook, int64_t figures[3]) {
    return attempt([&] {
        auto stats = HOOK(set_get_device_stats_fn)(active_device);
        figures[0] = stats.allocated_bytes[0].current;
        figures[1] = stats.allocated_bytes[0].peak;
        figures[2] = stats.reserved_bytes[0].current;
    });
}

const char *call_reset_peak_status(void *hook) {
    return attempt([&] { HOOK(set_reset_peak_status_fn)(active_device); });
}

// The capture takes in the first `count` streams of the current device.
const char *call_begin_allocate_to_pool(void *hook, unsigned graph, int count) {
    aclrtStream *first = streams[active_device];
    auto includes = [=](aclrtStream stream) { return std::count(first, first + count, stream) > 0; };
    return attempt([&] { HOOK(set_begin_allocate_to_pool)(active_device, {graph, 0}, includes); });
}

const char *call_end_allocate_to_pool(void *hook, unsigned graph) {
    return attempt([&] { HOOK(set_end_allocate_to_pool_fn)(active_device, {graph, 0}); });
}

const char *call_release_pool(void *hook, unsigned graph) {
    return attempt([&] { HOOK(set_release_pool)(active_device, {graph, 0}); });
}

}  // extern "C"
