// GraphEngine's MemManager and memory API, over couloir. To port, include this and put `couloir::` before `ge::` and
// `gert::`. Beside GraphEngine's own headers, or inside its namespace, include <couloir/ge_port.hpp> instead.
//
// A failure is a null pointer or a Status, as in GraphEngine, and couloir_last_error() has the reason.
#ifndef COULOIR_GE_HPP
#define COULOIR_GE_HPP

#include <couloir.h>

#include <atomic>
#include <couloir/ge_allocators.hpp>
#include <couloir/ge_types.hpp>
#include <map>
#include <mutex>
#include <type_traits>

namespace couloir::ge {

namespace detail {

// A name with a NUL in it would be cut short, and so taken for another.
inline const char *NameOf(const std::string &name) { return name.find('\0') == name.npos ? name.c_str() : nullptr; }

// Exceptions must not unwind through the library.
template <typename Result, typename Body>
Result Caught(Result failure, Body body) noexcept {
#ifdef __cpp_exceptions
  try {
    return body();
  } catch (...) {
    return failure;
  }
#else
  return (void)failure, body();
#endif
}

// An embedder's Allocator, and the blocks that it has handed to the manager.
template <typename Allocator>
class SegmentsOf {
 public:
  explicit SegmentsOf(Allocator &allocator) : allocator_(allocator) {}

  void *Allocate(size_t size) {
    auto *block = allocator_.Malloc(size);
    if (!block) return nullptr;
    const std::lock_guard<std::mutex> lock(mutex_);
    return blocks_.emplace(block->GetAddr(), block).first->first;
  }

  void Free(void *addr) {
    std::unique_lock<std::mutex> lock(mutex_);
    const auto entry = blocks_.extract(addr);
    lock.unlock();
    if (entry) entry.mapped()->Free();
  }

 private:
  Allocator &allocator_;
  std::mutex mutex_;
  std::map<void *, decltype(std::declval<Allocator &>().Malloc(0))> blocks_;
};

// `Manager` is our AllocatorManager or the vendor's.
template <typename Manager>
Status RegisterHooks(couloir_manager handle, Manager *manager) {
  using Segments = SegmentsOf<std::remove_pointer_t<decltype(manager->CreateAllocator(0, 0))>>;
  couloir_allocator_manager hooks = COULOIR_INIT(couloir_allocator_manager);
  hooks.user = manager;
  hooks.initialize = [](void *user, const couloir_rt_mem_type *types, size_t count) {
    return static_cast<int32_t>(
        Caught(FAILED, [&] { return static_cast<Manager *>(user)->Initialize({types, types + count}); }));
  };
  hooks.create_allocator = [](void *user, uint32_t device, couloir_rt_mem_type type) {
    return Caught<void *>(nullptr, [&] {
      auto *allocator = static_cast<Manager *>(user)->CreateAllocator(device, type);
      return allocator ? new Segments(*allocator) : nullptr;
    });
  };
  hooks.allocate_segment = [](void *segments, uint64_t size) {
    return Caught<void *>(nullptr, [&] { return static_cast<Segments *>(segments)->Allocate(size); });
  };
  hooks.free_segment = [](void *segments, void *addr, uint64_t) {
    Caught(0, [&] { return static_cast<Segments *>(segments)->Free(addr), 0; });
  };
  hooks.destroy_allocator = [](void *segments) { delete static_cast<Segments *>(segments); };
  hooks.release_resource = [](void *user, uint32_t device) {
    Caught(0, [&] { return static_cast<Manager *>(user)->ReleaseResource(device), 0; });
  };
  hooks.finalize = [](void *user) { Caught(0, [&] { return static_cast<Manager *>(user)->Finalize(), 0; }); };
  return ToStatus(couloir_manager_register_allocator_manager(handle, manager ? &hooks : nullptr));
}

// Chooses the constructor of the process's manager.
struct OfProcess {};

}  // namespace detail

// What GraphEngine's executors ask of a manager.
class MemoryManager {
 public:
  virtual ~MemoryManager() = default;

  virtual uint8_t *MallocMemory(rtMemType_t memory_type, const std::string &purpose, const std::string &memory_key,
                                size_t memory_size, uint32_t device_id) = 0;
  virtual Status FreeMemory(rtMemType_t memory_type, const std::string &memory_key, uint32_t device_id) = 0;
  virtual uint8_t *GetMemoryBase(rtMemType_t memory_type, const std::string &memory_key, uint32_t device_id) = 0;
  virtual uint8_t *GetMemoryAddr(rtMemType_t memory_type, const std::string &memory_key, uint32_t device_id) = 0;
  virtual uint8_t *MallocMemory(rtMemType_t memory_type, const std::string &purpose, size_t memory_size,
                                uint32_t device_id) = 0;
  virtual Status FreeMemory(rtMemType_t memory_type, void *memory_addr, uint32_t device_id) = 0;
  virtual uint8_t *GetRdmaPoolMemory(rtMemType_t memory_type, size_t memory_size, uint32_t device_id) = 0;
  virtual uint8_t *GetHostPoolMemory(rtMemType_t memory_type, size_t memory_size) = 0;
};

// The memory of a process's devices, by type. Thread-safe. Unlike GraphEngine's, a device_id selects the device.
class MemManager : public MemoryManager {
 public:
  MemManager() { couloir_manager_create(&handle_); }
  MemManager(const MemManager &) = delete;
  MemManager &operator=(const MemManager &) = delete;
  ~MemManager() override {
    couloir_manager_destroy(handle_);
    delete first_.load();
  }

  // The process's manager. It is never destroyed, so nothing calls a driver as the process exits.
  static MemManager &Instance() {
    static auto *const instance = new MemManager(detail::OfProcess{});
    return *instance;
  }

  // Not in GraphEngine: the manager, for the couloir_manager calls.
  couloir_manager handle() const { return handle_; }

  Status Initialize(const std::vector<rtMemType_t> &memory_type) {
    return detail::ToStatus(couloir_manager_initialize(handle_, memory_type.data(), memory_type.size()));
  }

  // Not in GraphEngine: whether the manager is initialized, found no device and hands out host memory instead.
  bool IsStandIn() const {
    bool is_stand_in;
    return couloir_manager_is_stand_in(handle_, &is_stand_in) == COULOIR_OK && is_stand_in;
  }

  void Finalize() noexcept { couloir_manager_finalize(handle_, nullptr); }

  // The pointer is borrowed. Null clears it.
  Status RegisterAllocatorManager(gert::memory::AllocatorManager *allocator_manager) {
    return detail::RegisterHooks(handle_, allocator_manager);
  }

  // Gives idle memory back. Unlike GraphEngine's, it frees no keyed block that has a user.
  void ReleaseResource(uint32_t device_id = kCurrentDevice) {
    couloir_manager_release_resource(handle_, static_cast<int32_t>(device_id));
  }

  void FreeSessionMemory(uint64_t session_id, uint32_t device_id = kCurrentDevice) {
    couloir_manager_free_session_memory(handle_, session_id, static_cast<int32_t>(device_id));
  }

  uint8_t *MallocMemory(rtMemType_t memory_type, const std::string &purpose, const std::string &memory_key,
                        size_t memory_size, uint32_t device_id) override {
    return MemoryAllocator(handle_, memory_type).MallocMemory(purpose, memory_key, memory_size, device_id);
  }

  Status FreeMemory(rtMemType_t memory_type, const std::string &memory_key, uint32_t device_id) override {
    return MemoryAllocator(handle_, memory_type).FreeMemory(memory_key, device_id);
  }

  uint8_t *GetMemoryBase(rtMemType_t memory_type, const std::string &memory_key, uint32_t device_id) override {
    if (memory_type != COULOIR_RT_MEMORY_RDMA_HBM) return GetMemoryAddr(memory_type, memory_key, device_id);
    return RdmaPoolAllocator(handle_, RT_MEMORY_HBM).GetRdmaBaseAddr(device_id);
  }

  uint8_t *GetMemoryAddr(rtMemType_t memory_type, const std::string &memory_key, uint32_t device_id) override {
    return MemoryAllocator(handle_, memory_type).GetMemoryAddr(memory_key, device_id);
  }

  uint8_t *MallocMemory(rtMemType_t memory_type, const std::string &purpose, size_t memory_size,
                        uint32_t device_id) override {
    return MemoryAllocator(handle_, memory_type).MallocMemory(purpose, memory_size, device_id);
  }

  Status FreeMemory(rtMemType_t memory_type, void *memory_addr, uint32_t device_id) override {
    return MemoryAllocator(handle_, memory_type).FreeMemory(memory_addr, device_id);
  }

  uint8_t *GetRdmaPoolMemory(rtMemType_t memory_type, size_t memory_size, uint32_t device_id) override {
    return RdmaPoolAllocator(handle_, memory_type).Malloc(memory_size, device_id);
  }

  uint8_t *GetHostPoolMemory(rtMemType_t memory_type, size_t memory_size) override {
    return HostMemAllocator(handle_, memory_type).Malloc(memory_size);
  }

  // The references last as long as the manager. For a type that is not initialized, their calls fail.
  MemoryAllocator &MemInstance(rtMemType_t memory_type) { return Of(memory_type).plain; }
  CachingAllocator &CachingInstance(rtMemType_t memory_type) { return Of(memory_type).caching; }
  RdmaPoolAllocator &RdmaPoolInstance(rtMemType_t memory_type) { return Of(memory_type).rdma; }
  HostMemAllocator &HostMemInstance(rtMemType_t memory_type = RT_MEMORY_HBM) { return Of(memory_type).host; }
  SessionScopeMemAllocator &SessionScopeMemInstance(rtMemType_t memory_type) { return Of(memory_type).session; }

 protected:
  explicit MemManager(detail::OfProcess) { couloir_manager_instance(&handle_); }

 private:
  struct Allocators {
    Allocators(couloir_manager manager, rtMemType_t type)
        : plain(manager, type), caching(manager, type), rdma(manager, type), host(manager, type),
          session(manager, type) {}

    MemoryAllocator plain;
    CachingAllocator caching;
    RdmaPoolAllocator rdma;
    HostMemAllocator host;
    SessionScopeMemAllocator session;
  };

  // A list that only grows, so a look-up takes no lock.
  struct Entry {
    rtMemType_t type;
    Allocators allocators;
    std::atomic<Entry *> next{nullptr};
    ~Entry() { delete next.load(); }
  };

  Allocators &Of(rtMemType_t type) {
    for (std::atomic<Entry *> *link = &first_;;) {
      Entry *entry = link->load(std::memory_order_acquire);
      if (!entry) {
        std::unique_ptr<Entry> added(new Entry{type, {handle_, type}});
        if (link->compare_exchange_strong(entry, added.get())) entry = added.release();
      }
      if (entry->type == type) return entry->allocators;
      link = &entry->next;
    }
  }

  couloir_manager handle_;
  std::atomic<Entry *> first_{nullptr};
};

// The memory API acts on MemManager::Instance(), which must be initialized, and on the calling thread's device.

inline Status InitRdmaPool(size_t size, rtMemType_t mem_type = RT_MEMORY_HBM) {
  return MemManager::Instance().RdmaPoolInstance(mem_type).InitMemory(size);
}

inline Status RdmaRemoteRegister(const std::vector<HostVarInfo> &var_info, rtMemType_t mem_type = RT_MEMORY_HBM) {
  std::vector<couloir_range> ranges;
  for (const HostVarInfo &var : var_info) ranges.push_back({reinterpret_cast<void *>(var.base_addr), var.var_size});
  const couloir_status status = couloir_manager_rdma_remote_register(MemManager::Instance().handle(), ranges.data(),
                                                                     ranges.size(), mem_type, COULOIR_ANY_DEVICE);
  return status == COULOIR_DRIVER_ERROR ? HCCL_E_INTERNAL : detail::ToStatus(status);
}

// `dev_addr` is the device's address of the variable, and `memory_size` its padded size.
inline Status MallocSharedMemory(const TensorInfo &tensor_info, uint64_t &dev_addr, uint64_t &memory_size) {
  couloir_variable variable;
  if (couloir_manager_malloc_shared_memory(MemManager::Instance().handle(), detail::NameOf(tensor_info.var_name),
                                           tensor_info.dims.data(), tensor_info.dims.size(),
                                           static_cast<uint32_t>(tensor_info.data_type), COULOIR_ANY_DEVICE, 0,
                                           &variable)) {
    return GRAPH_FAILED;
  }
  dev_addr = reinterpret_cast<uintptr_t>(variable.device_addr);
  memory_size = variable.size;
  return SUCCESS;
}

// `base_addr` is the host's address of the variable.
inline Status GetVarBaseAddrAndSize(const std::string &var_name, uint64_t &base_addr, uint64_t &var_size) {
  couloir_variable variable;
  if (couloir_manager_variable(MemManager::Instance().handle(), detail::NameOf(var_name), &variable)) return FAILED;
  base_addr = reinterpret_cast<uintptr_t>(variable.addr);
  var_size = variable.size;
  return SUCCESS;
}

}  // namespace couloir::ge

#endif
