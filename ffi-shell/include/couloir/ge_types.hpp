// GraphEngine's types, constants and status values. Include <couloir/ge.hpp>.
#ifndef COULOIR_GE_TYPES_HPP
#define COULOIR_GE_TYPES_HPP

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <string>
#include <vector>

// The vendor has the runtime's names at global scope, some as macros. Where its headers came first, they are used;
// define COULOIR_GE_NO_GLOBALS to keep ours inside the namespace.
namespace couloir::ge {
namespace runtime {

using rtMemType_t = uint32_t;
using rtStream_t = void *;

#ifndef RT_MEMORY_HBM
inline constexpr rtMemType_t RT_MEMORY_DEFAULT = 0x0, RT_MEMORY_HBM = 0x2, RT_MEMORY_RDMA_HBM = 0x3,
                             RT_MEMORY_DDR = 0x4, RT_MEMORY_SPM = 0x8, RT_MEMORY_P2P_HBM = 0x10,
                             RT_MEMORY_P2P_DDR = 0x11, RT_MEMORY_DDR_NC = 0x20, RT_MEMORY_TS = 0x40,
                             RT_MEMORY_TS_4G = 0x40, RT_MEMORY_HOST = 0x81, RT_MEMORY_SVM = 0x90,
                             RT_MEMORY_HOST_SVM = 0x90, RT_MEMORY_RESERVED = 0x100;
inline constexpr rtMemType_t RT_MEMORY_POLICY_HUGE_PAGE_FIRST = 0x400, RT_MEMORY_POLICY_HUGE_PAGE_ONLY = 0x800,
                             RT_MEMORY_POLICY_DEFAULT_PAGE_ONLY = 0x1000,
                             RT_MEMORY_POLICY_HUGE_PAGE_FIRST_P2P = 0x2000,
                             RT_MEMORY_POLICY_HUGE_PAGE_ONLY_P2P = 0x4000,
                             RT_MEMORY_POLICY_DEFAULT_PAGE_ONLY_P2P = 0x8000;
#endif

}  // namespace runtime

using namespace runtime;

using Status = uint32_t;
using graphStatus = uint32_t;

inline constexpr Status SUCCESS = 0, GRAPH_SUCCESS = 0;
inline constexpr Status FAILED = 0xFFFFFFFF, GRAPH_FAILED = 0xFFFFFFFF;
inline constexpr Status PARAM_INVALID = 0x50100001;
inline constexpr Status RT_FAILED = 0x50100003;
inline constexpr Status INTERNAL_ERROR = 0x50100004;
inline constexpr Status GE_MULTI_INIT = 0x50102000;
inline constexpr Status GE_GRAPH_MALLOC_FAILED = 0x50104005;
inline constexpr Status GE_GRAPH_FREE_FAILED = 0x50104006;
inline constexpr Status GE_GRAPH_MEMORY_ALLOC_FAILED = 0x50104039;
// These are global in ACL's and HCCL's headers, which a program may well include too, so ours are not.
inline constexpr Status ACL_ERROR_GE_MEMORY_ALLOCATION = 245000;
inline constexpr Status ACL_ERROR_GE_INTERNAL_ERROR = 545000;
inline constexpr Status HCCL_E_INTERNAL = 4;

enum DataType : int {
  DT_FLOAT = 0, DT_FLOAT16 = 1, DT_INT8 = 2, DT_INT32 = 3, DT_UINT8 = 4, DT_INT16 = 6, DT_UINT16 = 7, DT_UINT32 = 8,
  DT_INT64 = 9, DT_UINT64 = 10, DT_DOUBLE = 11, DT_BOOL = 12, DT_STRING = 13, DT_DUAL_SUB_INT8 = 14,
  DT_DUAL_SUB_UINT8 = 15, DT_COMPLEX64 = 16, DT_COMPLEX128 = 17, DT_QINT8 = 18, DT_QINT16 = 19, DT_QINT32 = 20,
  DT_QUINT8 = 21, DT_QUINT16 = 22, DT_RESOURCE = 23, DT_STRING_REF = 24, DT_DUAL = 25, DT_VARIANT = 26, DT_BF16 = 27,
  DT_UNDEFINED = 28, DT_INT4 = 29, DT_UINT1 = 30, DT_INT2 = 31, DT_UINT2 = 32, DT_COMPLEX32 = 33, DT_HIFLOAT8 = 34,
  DT_FLOAT8_E5M2 = 35, DT_FLOAT8_E4M3FN = 36, DT_FLOAT8_E8M0 = 37, DT_FLOAT6_E3M2 = 38, DT_FLOAT6_E2M3 = 39,
  DT_FLOAT4_E2M1 = 40, DT_FLOAT4_E1M2 = 41, DT_HIFLOAT4 = 42, DT_MAX = 43,
};

enum MemStorageType { HBM = 0, RDMA_HBM = 1, HOST_DDR = 2 };

struct HostVarInfo {
  uint64_t base_addr;
  uint64_t var_size;
};

struct TensorInfo {
  std::string var_name;
  std::vector<int64_t> dims;
  DataType data_type;
};

// An aligned host buffer, to share with a HostMemAllocator. Get() is null if it could not be allocated.
class AlignedPtr {
 public:
  explicit AlignedPtr(size_t buffer_size, size_t alignment = 16) {
    size_t room = buffer_size + alignment;
    if (buffer_size == 0 || room < buffer_size || (alignment & (alignment - 1))) return;
    bytes_.reset(new (std::nothrow) uint8_t[room]);
    void *start = bytes_.get();
    if (start) aligned_ = static_cast<uint8_t *>(alignment ? std::align(alignment, buffer_size, start, room) : start);
  }

  const uint8_t *Get() const { return aligned_; }
  uint8_t *MutableGet() { return aligned_; }

 private:
  std::unique_ptr<uint8_t[]> bytes_;
  uint8_t *aligned_ = nullptr;
};

class MemBlock;

// An embedder's source of memory. It is asked for segments, which the manager cuts into blocks.
class Allocator {
 public:
  virtual ~Allocator() = default;
  virtual MemBlock *Malloc(size_t size) = 0;
  virtual void Free(MemBlock *block) = 0;
  virtual MemBlock *MallocAdvise(size_t size, void * /*addr*/) { return Malloc(size); }
};

// A counted block of an Allocator's. The last Free() gives it back.
class MemBlock {
 public:
  MemBlock(Allocator &allocator, void *addr, size_t size) : allocator_(allocator), addr_(addr), size_(size) {}
  virtual ~MemBlock() = default;

  void *GetAddr() const { return addr_; }
  size_t GetSize() const { return size_; }
  void SetSize(size_t size) { size_ = size; }
  size_t GetCount() const { return count_; }
  size_t AddCount() { return ++count_; }
  size_t SubCount() { return --count_; }
  void Free() {
    if (count_ > 0 && SubCount() == 0) allocator_.Free(this);
  }

 private:
  Allocator &allocator_;
  void *addr_;
  size_t size_;
  size_t count_ = 1;
};

}  // namespace couloir::ge

#ifndef COULOIR_GE_NO_GLOBALS
using namespace couloir::ge::runtime;
#endif

namespace couloir::gert::memory {

// An embedder's hooks into a MemManager's life.
class AllocatorManager {
 public:
  virtual ~AllocatorManager() = default;
  virtual ge::Status Initialize(const std::vector<ge::rtMemType_t> &memory_types) = 0;
  virtual void Finalize() = 0;
  virtual void ReleaseResource(uint32_t device_id = 0U) = 0;
  // The allocator is borrowed until the manager is finalized. Null leaves the type and device on the driver.
  virtual ge::Allocator *CreateAllocator(uint32_t device_id, ge::rtMemType_t memory_type) = 0;
};

}  // namespace couloir::gert::memory

#endif
