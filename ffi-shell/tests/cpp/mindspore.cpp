// Code as it is written against MindSpore's headers, on the simulator.
#include <couloir/mindspore.hpp>
#include <string>

#include "../c/simulator.h"

namespace mindspore = couloir::mindspore;
using mindspore::kernel::AscendAllocatorPlugin;

static void the_plugin_copies_source_first_and_caches() {
  auto &plugin = AscendAllocatorPlugin::GetInstance();
  CHECK(plugin.Register() && plugin.Register() && plugin.GetCurrentDeviceId() == 0);
  void *near = plugin.Malloc(8), *far = plugin.Malloc(16, 1);
  char text[] = "couloir", *back = static_cast<char *>(plugin.MallocHost(8));
  CHECK(plugin.CopyHostDataToDevice(text, near, 8) == mindspore::kSuccess);
  CHECK(plugin.CopyDeviceDataToDevice(near, far, 8, 16, 0, 1).IsOk());
  CHECK(plugin.CopyDeviceDataToHost(far, back, 8, 1) && std::string(back) == text);

  const mindspore::Status too_long = plugin.CopyDeviceDataToDevice(far, near, 16, 8, 1, 0);
  CHECK(too_long.StatusCode() == mindspore::kLiteError && !too_long.ToString().empty());
  CHECK(plugin.CopyDeviceDataToHost(nullptr, back, 8, 0) == mindspore::kLiteMemoryFailed);
  CHECK(!plugin.Malloc(0) && !plugin.Malloc(8, -2) && !plugin.Malloc(8, 2) && !plugin.MallocHost(0));

  const uint64_t calls = gauge("calls", 0);
  plugin.Free(far, -1);
  CHECK(plugin.Malloc(16, 1) == far && gauge("calls", 0) == calls);
  plugin.Free(far, 1);
  plugin.Free(near, 0);
  plugin.Free(nullptr, 0);
  plugin.FreeHost(back);
  plugin.Clear();
  CHECK(gauge("physical", 0) == 0 && gauge("physical", 1) == 0 && gauge("pinned", 0) == 0);
}

static void operators_take_their_workspace_from_the_pool() {
  auto &allocators = mindspore::transform::AclAllocatorRegister::Instance();
  void *stream = new_stream(), *first, *second;
  allocators.RegisterAllocator(stream);
  CHECK(!couloirSimRunOperator(stream, MIB, nullptr, &first));
  allocators.RegisterAllocator(stream);
  CHECK(!couloirSimRunOperator(stream, MIB, first, &second) && second == first);
  CHECK(gauge("aclrtAllocatorRegister", 0) == 1 && allocators.UnregisterAllocator(stream));
  CHECK(!aclrtDestroyStream(stream));
}

static void the_callbacks_reuse_a_block_in_stream_order() {
  using mindspore::transform::AclAllocator;
  void *stream = new_stream();
  {
    AclAllocator allocator(stream);
    void *block = AclAllocator::AllocFunc(&allocator, MIB);
    CHECK(!couloirSimFill(stream, AclAllocator::GetAddrFromBlock(block), MIB, 1));
    AclAllocator::FreeFunc(&allocator, block);
    CHECK(AclAllocator::AllocAdviseFunc(&allocator, MIB, block) == block && !AclAllocator::AllocFunc(nullptr, 1));
    AclAllocator::FreeFunc(&allocator, block);
  }
  CHECK(!aclrtDestroyStream(stream));
}

static void gmem_drops_whole_pages_and_keeps_their_addresses() {
  const auto &gmem = mindspore::device::ascend::AscendGmemAdapter::GetInstance();
  CHECK(gmem.is_eager_free_enabled());
  CHECK(gmem.GetRoundUpAlignSize(1) == 2 * MIB && gmem.GetRoundDownAlignSize(3 * MIB) == 2 * MIB);
  CHECK(gmem.GetRoundUpAlignSize(SIZE_MAX) == 0 && gmem.GetRoundUpAlignSize(0) == 0);

  mindspore::device::DeviceMemPtr addr;
  CHECK(gmem.AllocDeviceMem(0, &addr) == 0 && gmem.AllocDeviceMem(1, nullptr) == 0);
  CHECK(gmem.AllocDeviceMem(5 * MIB, &addr) == 6 * MIB);
  auto *bytes = static_cast<uint8_t *>(memset(addr, 7, 6 * MIB));
  CHECK(gmem.EagerFreeDeviceMem(bytes + 1, 3 * MIB) == 0 && gmem.EagerFreeDeviceMem(bytes + 1, 5 * MIB) == 2 * MIB);
  CHECK(bytes[2 * MIB - 1] == 7 && bytes[2 * MIB] != 7 && bytes[4 * MIB] == 7);
  CHECK(gmem.MunmapMemory(addr, 6 * MIB));
  CHECK(gmem.MmapMemory(2 * MIB, addr) == bytes && gmem.MunmapMemory(addr, 2 * MIB) && !gmem.MmapMemory(0, nullptr));
}

int main() {
  setenv("MS_ENABLE_GMEM", "1", 1);
  CHECK(!aclrtSetDevice(0));
  RUN(the_plugin_copies_source_first_and_caches);
  RUN(operators_take_their_workspace_from_the_pool);
  RUN(the_callbacks_reuse_a_block_in_stream_order);
  RUN(gmem_drops_whole_pages_and_keeps_their_addresses);
  CHECK(gauge("violations", 0) == 0);
}
