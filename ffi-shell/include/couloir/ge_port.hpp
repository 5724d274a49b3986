// The MemManager and memory API of <couloir/ge.hpp>, declared in GraphEngine's own namespace and with its own types.
// Include this in place of the vendor's headers for the manager, its allocators and the memory API.
#ifndef COULOIR_GE_PORT_HPP
#define COULOIR_GE_PORT_HPP

#if __has_include(<ge/ge_api_error_codes.h>)
#include <ge/ge_api_error_codes.h>
#include <graph/types.h>

// Before ours, since it has the RT_MEMORY_ constants as macros.
#if __has_include(<runtime/mem.h>)
#include <runtime/mem.h>
#endif

#include <couloir/ge.hpp>

// Not every installation has the next four headers. Ours fill the gaps through using-directives, so a declaration of
// the vendor's that arrives by another path hides ours and does not clash with it.
namespace couloir::ge::detail::fallback {}
namespace couloir::gert::detail::fallback {}
namespace ge {
using namespace ::couloir::ge::detail::fallback;
}
namespace gert::memory {
using namespace ::couloir::gert::detail::fallback;
}

#if __has_include(<framework/common/ge_inner_error_codes.h>)
#include <framework/common/ge_inner_error_codes.h>
#else
namespace couloir::ge::detail::fallback {
using ge::GE_GRAPH_FREE_FAILED, ge::GE_GRAPH_MALLOC_FAILED, ge::GE_GRAPH_MEMORY_ALLOC_FAILED, ge::GE_MULTI_INIT;
using ge::INTERNAL_ERROR, ge::PARAM_INVALID, ge::RT_FAILED;
}  // namespace couloir::ge::detail::fallback
#endif

#if __has_include(<graph/aligned_ptr.h>)
#include <graph/aligned_ptr.h>
#else
namespace couloir::ge::detail::fallback {
using ge::AlignedPtr;
}
#endif

#if __has_include(<ge/ge_allocator.h>)
#include <ge/ge_allocator.h>
#else
namespace couloir::ge::detail::fallback {
using ge::Allocator, ge::MemBlock;
}
#endif

#if __has_include(<runtime/mem_allocator.h>)
#include <runtime/mem_allocator.h>
#else
namespace couloir::gert::detail::fallback {
// Not couloir::gert's, since the Allocator here may be the vendor's.
class AllocatorManager {
 public:
  virtual ~AllocatorManager() = default;
  virtual ::ge::Status Initialize(const std::vector<ge::rtMemType_t> &memory_types) = 0;
  virtual void Finalize() = 0;
  virtual void ReleaseResource(uint32_t device_id = 0U) = 0;
  virtual ::ge::Allocator *CreateAllocator(uint32_t device_id, ge::rtMemType_t memory_type) = 0;
};
}  // namespace couloir::gert::detail::fallback
#endif

// Nothing is defined in ::ge itself, where the linker would take it for the vendor's symbol of the same name.
namespace couloir::ge::detail::port {

class MemManager : public ge::MemManager {
 public:
  MemManager() = default;

  // The same memory as couloir::ge::MemManager::Instance().
  static MemManager &Instance() {
    static auto *const instance = new MemManager(OfProcess{});
    return *instance;
  }

  // The pointer is borrowed. Null clears it.
  ::ge::Status RegisterAllocatorManager(::gert::memory::AllocatorManager *allocator_manager) {
    return RegisterHooks(handle(), allocator_manager);
  }

 private:
  explicit MemManager(OfProcess process) : ge::MemManager(process) {}
};

struct TensorInfo {
  std::string var_name;
  std::vector<int64_t> dims;
  ::ge::DataType data_type;
};

inline ::ge::Status MallocSharedMemory(const TensorInfo &tensor_info, uint64_t &dev_addr, uint64_t &memory_size) {
  const auto data_type = static_cast<ge::DataType>(tensor_info.data_type);
  return ge::MallocSharedMemory({tensor_info.var_name, tensor_info.dims, data_type}, dev_addr, memory_size);
}

}  // namespace couloir::ge::detail::port

namespace ge {
using ::couloir::ge::CachingAllocator, ::couloir::ge::HostMemAllocator, ::couloir::ge::MemoryAllocator;
using ::couloir::ge::GetVarBaseAddrAndSize, ::couloir::ge::InitRdmaPool, ::couloir::ge::RdmaRemoteRegister;
using ::couloir::ge::HBM, ::couloir::ge::HOST_DDR, ::couloir::ge::MemStorageType, ::couloir::ge::RDMA_HBM;
using ::couloir::ge::HostVarInfo, ::couloir::ge::MemoryManager;
using ::couloir::ge::RdmaPoolAllocator, ::couloir::ge::SessionScopeMemAllocator;
using ::couloir::ge::detail::port::MallocSharedMemory;
using ::couloir::ge::detail::port::MemManager, ::couloir::ge::detail::port::TensorInfo;
}  // namespace ge

#else
// With none of the vendor's headers, every name is ours.
#include <couloir/ge.hpp>

namespace ge {
using namespace ::couloir::ge;
}
namespace gert::memory {
using namespace ::couloir::gert::memory;
}
#endif

#endif
