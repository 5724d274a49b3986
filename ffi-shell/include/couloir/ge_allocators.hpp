// The five allocators of a MemManager. Include <couloir/ge.hpp>.
#ifndef COULOIR_GE_ALLOCATORS_HPP
#define COULOIR_GE_ALLOCATORS_HPP

#include <couloir.h>

#include <atomic>
#include <couloir/ge_types.hpp>
#include <cstdio>
#include <memory>
#include <mutex>
#include <optional>

namespace couloir::ge {

// The calling thread's device: what GraphEngine always uses, and so what a device_id that is left out means.
inline constexpr uint32_t kCurrentDevice = static_cast<uint32_t>(COULOIR_ANY_DEVICE);

namespace detail {

inline Status ToStatus(couloir_status status) { return status == COULOIR_OK ? SUCCESS : couloir_last_ge_status(); }

// Makes a call whose last argument receives an address, which is null after a failure.
template <typename Call, typename... Arguments>
uint8_t *AddressFrom(Call call, Arguments... arguments) {
  void *addr;
  call(arguments..., &addr);
  return static_cast<uint8_t *>(addr);
}

// An allocator is only a manager and a type, so a reference to one outlives Finalize(); its calls then fail.
class OfType {
 public:
  OfType(couloir_manager manager, rtMemType_t type) : manager_(manager), type_(type) {}

 protected:
  static int32_t Device(uint32_t device_id) { return static_cast<int32_t>(device_id); }

  couloir_manager manager_;
  rtMemType_t type_;
};

// The stream that a caching allocator is bound to. Any thread may change it.
class Binding {
 public:
  std::optional<couloir_stream> Get() {
    if (!is_bound_) return std::nullopt;
    std::lock_guard<std::mutex> guard(lock_);
    return stream_;
  }

  void Set(std::optional<couloir_stream> stream) {
    std::lock_guard<std::mutex> guard(lock_);
    stream_ = stream, is_bound_ = stream.has_value();
  }

  std::atomic<bool> has_advised{false};

 private:
  std::atomic<bool> is_bound_{false};
  std::mutex lock_;
  std::optional<couloir_stream> stream_;
};

}  // namespace detail

// Plain blocks, and counted ones under a key.
class MemoryAllocator : detail::OfType {
 public:
  using OfType::OfType;

  uint8_t *MallocMemory(const std::string &purpose, size_t memory_size, uint32_t device_id = kCurrentDevice) const {
    return detail::AddressFrom(couloir_manager_malloc_memory, manager_, type_, purpose.c_str(), memory_size,
                               Device(device_id));
  }

  Status FreeMemory(void *memory_addr, uint32_t device_id = kCurrentDevice) const {
    return detail::ToStatus(couloir_manager_free_memory(manager_, type_, memory_addr, Device(device_id)));
  }

  // Null for a known key whose block is smaller than `memory_size`.
  uint8_t *MallocMemory(const std::string &purpose, const std::string &memory_key, size_t memory_size,
                        uint32_t device_id = kCurrentDevice) const {
    // GraphEngine takes a size of 0 for a known key, and refuses it for a new one.
    if (memory_size == 0 && GetMemoryAddr(memory_key, device_id)) memory_size = 1;
    couloir_key_info info;
    couloir_manager_malloc_keyed(manager_, type_, purpose.c_str(), memory_key.data(), memory_key.size(), memory_size,
                                 Device(device_id), &info);
    return static_cast<uint8_t *>(info.addr);
  }

  Status FreeMemory(const std::string &memory_key, uint32_t device_id = kCurrentDevice) const {
    const couloir_status status =
        couloir_manager_free_keyed(manager_, type_, memory_key.data(), memory_key.size(), Device(device_id));
    return status == COULOIR_NOT_FOUND ? INTERNAL_ERROR : detail::ToStatus(status);
  }

  uint8_t *GetMemoryAddr(const std::string &memory_key, uint32_t device_id = kCurrentDevice) const {
    return detail::AddressFrom(couloir_manager_get_memory_addr, manager_, type_, memory_key.data(), memory_key.size(),
                               Device(device_id));
  }
};

// A block may be freed while work on it is queued. The next Malloc can have it at once, as in GraphEngine, and its pages
// move or go back only after a wait for the whole device. Naming the stream makes that a wait for the one stream.
class CachingAllocator : detail::OfType {
 public:
  using OfType::OfType;

  uint8_t *Malloc(size_t size, uint8_t *org_ptr = nullptr, uint32_t device_id = kCurrentDevice) const {
    const std::optional<couloir_stream> stream = binding_->Get();
    return detail::AddressFrom(couloir_manager_caching_malloc, manager_, type_, size ? size : 1, org_ptr,
                               stream ? &*stream : nullptr, Device(device_id));
  }

  // Not in GraphEngine: a block in the order of `stream`, as from couloir_pool_allocate.
  uint8_t *MallocOn(size_t size, const couloir_stream &stream, uint32_t device_id = kCurrentDevice) const {
    return detail::AddressFrom(couloir_manager_caching_malloc, manager_, type_, size ? size : 1, nullptr, &stream,
                               Device(device_id));
  }

  Status Free(uint8_t *memory_addr, uint32_t device_id = kCurrentDevice) const {
    return detail::ToStatus(couloir_manager_free_memory(manager_, type_, memory_addr, Device(device_id)));
  }

  void TryFreeBlocks() const { couloir_manager_try_free_blocks(manager_, type_, nullptr, COULOIR_ANY_DEVICE, nullptr); }

  // `stream` belongs to the default context of the calling thread's device.
  Status FreeBlocksAfterSynchronize(rtStream_t stream) const {
    const couloir_stream named{stream, nullptr};
    return detail::ToStatus(couloir_manager_try_free_blocks(manager_, type_, &named, COULOIR_ANY_DEVICE, nullptr));
  }

  // Not in GraphEngine: from now on Malloc is MallocOn(stream), on the stream's device. Unbind the stream, and retire it
  // from the pool, before you destroy it.
  void SetBindStream(const couloir_stream &stream) const { binding_->Set(stream); }

  // `false` undoes the call above. In GraphEngine `true` keeps Malloc from releasing memory under queued work, which it never
  // does here. It names no stream, though, and says once what that costs.
  void SetBindStream(bool bind_stream) const {
    if (!bind_stream) return binding_->Set(std::nullopt);
    if (!binding_->Get() && !binding_->has_advised.exchange(true))
      std::fputs("couloir: SetBindStream(true) names no stream, so on a full device Malloc waits for all of them. "
                 "SetBindStream(couloir_stream{stream, nullptr}) has it wait for that one.\n", stderr);
  }

 private:
  std::shared_ptr<detail::Binding> binding_ = std::make_shared<detail::Binding>();
};

// Blocks of a pool that never moves or grows, of which each device can have one.
class RdmaPoolAllocator : detail::OfType {
 public:
  using OfType::OfType;

  Status InitMemory(size_t mem_size, uint32_t device_id = kCurrentDevice) const {
    return detail::ToStatus(couloir_manager_init_rdma_pool(manager_, mem_size, type_, Device(device_id)));
  }

  uint8_t *Malloc(size_t size, uint32_t device_id = kCurrentDevice) const {
    return detail::AddressFrom(couloir_manager_rdma_malloc, manager_, type_, size ? size : 1, Device(device_id));
  }

  Status Free(uint8_t *memory_addr, uint32_t device_id = kCurrentDevice) const {
    const couloir_status status = couloir_manager_rdma_free(manager_, type_, memory_addr, Device(device_id));
    return memory_addr ? detail::ToStatus(status) : GE_GRAPH_FREE_FAILED;
  }

  Status GetBaseAddr(uint64_t &base_addr, uint64_t &mem_size) const {
    couloir_range range;
    if (couloir_manager_rdma_range(manager_, type_, COULOIR_ANY_DEVICE, &range)) return INTERNAL_ERROR;
    base_addr = reinterpret_cast<uintptr_t>(range.addr);
    mem_size = range.len;
    return SUCCESS;
  }

  uint8_t *GetRdmaBaseAddr(uint32_t device_id = kCurrentDevice) const {
    couloir_range range;
    couloir_manager_rdma_range(manager_, type_, Device(device_id), &range);
    return static_cast<uint8_t *>(range.addr);
  }
};

// Ordinary host memory.
class HostMemAllocator : detail::OfType {
 public:
  using OfType::OfType;

  uint8_t *Malloc(size_t size) const { return detail::AddressFrom(couloir_manager_host_malloc, manager_, type_, size); }

  // Keeps a share in the buffer until its address is freed.
  const void *Malloc(const std::shared_ptr<AlignedPtr> &aligned_ptr, size_t size) const {
    return Malloc<AlignedPtr>(aligned_ptr, size);
  }

  // The same for the vendor's AlignedPtr.
  template <typename Buffer>
  const void *Malloc(const std::shared_ptr<Buffer> &aligned_ptr, size_t size) const {
    using Share = std::shared_ptr<Buffer>;
    if (!aligned_ptr || !aligned_ptr->Get()) return nullptr;
    const auto release = [](void *share) { delete static_cast<Share *>(share); };
    const void *addr = aligned_ptr->Get();
    return couloir_manager_host_adopt(manager_, type_, addr, size, release, new Share(aligned_ptr)) ? nullptr : addr;
  }

  Status Free(const void *memory_addr) const {
    const couloir_status status = couloir_manager_host_free(manager_, type_, memory_addr);
    return memory_addr ? detail::ToStatus(status) : GE_GRAPH_FREE_FAILED;
  }
};

// Blocks that live until their session is freed.
class SessionScopeMemAllocator : detail::OfType {
 public:
  using OfType::OfType;

  uint8_t *Malloc(size_t size, uint64_t session_id, uint32_t device_id = kCurrentDevice) const {
    return detail::AddressFrom(couloir_manager_session_malloc, manager_, type_, size, session_id, Device(device_id));
  }

  Status Free(uint64_t session_id, uint32_t device_id = kCurrentDevice) const {
    return detail::ToStatus(couloir_manager_session_free(manager_, type_, session_id, Device(device_id)));
  }
};

}  // namespace couloir::ge

#endif
