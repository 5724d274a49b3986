// MindSpore's Ascend memory classes, over couloir. To port, include this and put `couloir::` before `mindspore::`.
//
// Nothing here throws. Where MindSpore would log or throw, couloir_last_error() has the reason.
#ifndef COULOIR_MINDSPORE_HPP
#define COULOIR_MINDSPORE_HPP

#include <couloir.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <ostream>
#include <string>
#include <utility>

namespace couloir::mindspore {

enum StatusCode : uint32_t {
  kSuccess = 0,
  kLiteError = 0xFFFFFFFF,
  kLiteNullptr = 0xFFFFFFFE,
  kLiteParamInvalid = 0xFFFFFFFD,
  kLiteMemoryFailed = 0xFFFFFFFA,
};

class Status {
 public:
  Status(enum StatusCode code = kSuccess, std::string message = "") : code_(code), message_(std::move(message)) {}

  static Status OK() { return {}; }
  enum StatusCode StatusCode() const { return code_; }
  std::string ToString() const { return message_; }
  std::string GetErrDescription() const { return message_; }
  bool IsOk() const { return code_ == kSuccess; }
  bool IsError() const { return !IsOk(); }
  explicit operator bool() const { return IsOk(); }
  explicit operator int() const { return static_cast<int>(code_); }

  friend bool operator==(const Status &left, const Status &right) { return left.code_ == right.code_; }
  friend bool operator!=(const Status &left, const Status &right) { return left.code_ != right.code_; }
  friend std::ostream &operator<<(std::ostream &out, const Status &status) { return out << status.message_; }

 private:
  enum StatusCode code_;
  std::string message_;
};

namespace kernel {

// For code that has an allocator of its own behind this interface.
class AscendAllocatorPluginImpl {
 public:
  virtual ~AscendAllocatorPluginImpl() = default;

  virtual int GetCurrentDeviceId() = 0;
  virtual void *Malloc(size_t size, int device_id = -1) = 0;
  virtual void Free(void *device_data, int device_id) = 0;
  virtual void *MallocHost(size_t size) = 0;
  virtual void FreeHost(void *host_data) = 0;
  virtual Status CopyDeviceDataToHost(void *device_data, void *host_data, size_t data_size, int device_id) = 0;
  virtual Status CopyHostDataToDevice(void *host_data, void *device_data, size_t data_size) = 0;
  virtual Status CopyDeviceDataToDevice(void *src_device, void *dst_device, size_t src_data_size,
                                        size_t dst_data_size, int src_device_id, int dst_device_id) = 0;
};

// The process's caching allocator for device memory and pinned host memory: the couloir_ascend calls.
class AscendAllocatorPlugin final : public AscendAllocatorPluginImpl {
 public:
  static AscendAllocatorPlugin &GetInstance() {
    // It is never destroyed, so other static destructors can still free.
    static auto *const instance = new AscendAllocatorPlugin;
    return *instance;
  }

  // Loads ACL, with settings from the environment. The other methods do this too if they come first.
  bool Register() { return couloir_ascend_register(nullptr) == COULOIR_OK; }

  int GetCurrentDeviceId() override {
    int32_t device;
    return couloir_ascend_current_device(&device) == COULOIR_OK ? device : -1;
  }

  void *Malloc(size_t size, int device_id = -1) override {
    void *addr;
    couloir_ascend_malloc(size, device_id, &addr);
    return addr;
  }

  // The address alone finds the device.
  void Free(void *device_data, int /*device_id*/) override { couloir_ascend_free(device_data); }

  void *MallocHost(size_t size) override {
    void *memory;
    couloir_ascend_malloc_host(size, &memory);
    return memory;
  }

  void FreeHost(void *host_data) override { couloir_ascend_free_host(host_data); }

  // Gives cached memory back to the driver. Live blocks stay.
  void Clear() { couloir_ascend_clear(nullptr); }

  Status CopyDeviceDataToHost(void *device_data, void *host_data, size_t data_size, int device_id) override {
    return Copied(couloir_ascend_copy_to_host(device_data, host_data, data_size, device_id));
  }

  Status CopyHostDataToDevice(void *host_data, void *device_data, size_t data_size) override {
    return Copied(couloir_ascend_copy_to_device(host_data, device_data, data_size, COULOIR_ANY_DEVICE));
  }

  Status CopyDeviceDataToDevice(void *src_device, void *dst_device, size_t src_data_size, size_t dst_data_size,
                                int src_device_id, int dst_device_id) override {
    const couloir_status status = couloir_ascend_copy_between(src_device, dst_device, src_data_size, dst_data_size,
                                                              src_device_id, dst_device_id);
    const bool bad_request = status == COULOIR_OUT_OF_BOUNDS || status == COULOIR_INVALID_ARGUMENT;
    return Copied(status, bad_request && src_device && dst_device ? kLiteError : kLiteMemoryFailed);
  }

 private:
  AscendAllocatorPlugin() = default;

  static Status Copied(couloir_status status, StatusCode failure = kLiteMemoryFailed) {
    return status == COULOIR_OK ? Status() : Status(failure, couloir_last_error());
  }
};

}  // namespace kernel

namespace transform {

using aclrtAllocatorDesc = void *;

// ACL's four allocator callbacks, for code that fills in a descriptor itself; AclAllocatorRegister needs none.
// Blocks are in the order of `stream`, of the calling thread's context, which must outlive this object.
class AclAllocator {
 public:
  explicit AclAllocator(void *stream) : stream_(stream) { couloir_acl_stream_adopt(stream, &adopted_); }
  AclAllocator(const AclAllocator &) = delete;
  AclAllocator &operator=(const AclAllocator &) = delete;
  ~AclAllocator() {
    if (adopted_.id) couloir_acl_stream_destroy(adopted_);
  }

  static void *AllocFunc(void *obj, size_t size) {
    void *addr;
    couloir_ascend_malloc_on(size, StreamOf(obj), &addr);
    return addr;
  }
  static void *AllocAdviseFunc(void *obj, size_t size, void * /*addr*/) { return AllocFunc(obj, size); }
  static void FreeFunc(void *obj, void *block) { couloir_ascend_free_on(block, StreamOf(obj)); }
  static void *GetAddrFromBlock(void *block) { return block; }

  void set_allocator_desc(const aclrtAllocatorDesc &allocator_desc) { allocator_desc_ = allocator_desc; }
  aclrtAllocatorDesc allocator_desc() const { return allocator_desc_; }
  void *stream() const { return stream_; }

 private:
  static couloir_acl_stream StreamOf(void *obj) {
    return obj ? static_cast<AclAllocator *>(obj)->adopted_ : couloir_acl_stream{};
  }

  void *stream_;
  couloir_acl_stream adopted_{};
  aclrtAllocatorDesc allocator_desc_ = nullptr;
};

using AclAllocatorPtr = std::shared_ptr<AclAllocator>;

// Lends the process's pools to ACL, for the workspaces of operators: the couloir_lender calls.
class AclAllocatorRegister {
 public:
  static AclAllocatorRegister &Instance() {
    static AclAllocatorRegister instance;
    return instance;
  }

  // A repeat does nothing. If it fails, ACL allocates the workspaces itself.
  void RegisterAllocator(void *stream) { couloir_lender_register(stream); }

  // Not in MindSpore. Call it before destroying a stream, unless the process is about to exit.
  bool UnregisterAllocator(void *stream) { return couloir_lender_unregister(stream) == COULOIR_OK; }

 private:
  AclAllocatorRegister() = default;
};

}  // namespace transform

namespace device {

using DeviceMemPtr = void *;

namespace ascend {

// Memory that host and device share, backed on demand: the couloir_gmem calls. MS_ENABLE_GMEM=1 turns it on.
class AscendGmemAdapter {
 public:
  static AscendGmemAdapter &GetInstance() {
    static AscendGmemAdapter instance;
    return instance;
  }

  AscendGmemAdapter() { couloir_gmem_is_eager_free_enabled(&enabled_); }

  // 0 if it overflows.
  size_t GetRoundUpAlignSize(size_t input_size) const {
    return GetRoundDownAlignSize(input_size + (COULOIR_GMEM_PAGE_SIZE - 1));
  }
  size_t GetRoundDownAlignSize(size_t input_size) const { return input_size - input_size % COULOIR_GMEM_PAGE_SIZE; }

  // The size mapped, or 0.
  size_t AllocDeviceMem(size_t size, DeviceMemPtr *addr) const {
    couloir_range mapping{};
    couloir_gmem_map(size, nullptr, addr ? &mapping : nullptr);
    if (addr) *addr = mapping.addr;
    return mapping.len;
  }

  // The bytes in the whole pages that were dropped, or 0.
  size_t EagerFreeDeviceMem(DeviceMemPtr addr, size_t size) const {
    uint64_t dropped;
    couloir_gmem_eager_free(addr, size, &dropped);
    return dropped;
  }

  // `addr` is only a hint. Null if it fails.
  uint8_t *MmapMemory(size_t size, void *addr) const {
    couloir_range mapping;
    couloir_gmem_map(size, addr, &mapping);
    return static_cast<uint8_t *>(mapping.addr);
  }

  bool MunmapMemory(void *addr, size_t size) const { return couloir_gmem_unmap(addr, size) == COULOIR_OK; }

  bool is_eager_free_enabled() const { return enabled_; }

 private:
  bool enabled_;
};

}  // namespace ascend
}  // namespace device
}  // namespace couloir::mindspore

#endif
