// Code as it is written against GraphEngine's headers, on the simulator.
#include <couloir/ge.hpp>
#include <random>
#include <stdexcept>
#include <thread>

#include "../c/simulator.h"

namespace ge = couloir::ge;
namespace gert = couloir::gert;

static ge::MemManager &manager() { return ge::MemManager::Instance(); }

static void keys_are_counted_for_each_device() {
  ge::MemoryManager &memory = manager();
  uint8_t *weights = memory.MallocMemory(RT_MEMORY_HBM, "weights", "model", MIB, 0);
  CHECK(weights && memory.MallocMemory(RT_MEMORY_HBM, "weights", "model", 0, 0) == weights);
  CHECK(!memory.MallocMemory(RT_MEMORY_HBM, "weights", "model", 2 * MIB, 0));
  CHECK(memory.GetMemoryBase(RT_MEMORY_HBM, "model", 0) == weights && !memory.GetMemoryAddr(RT_MEMORY_HBM, "model", 1));
  manager().ReleaseResource();
  CHECK(memory.FreeMemory(RT_MEMORY_HBM, "model", 0) == ge::SUCCESS);
  CHECK(manager().MemInstance(RT_MEMORY_HBM).GetMemoryAddr("model") == weights);
  CHECK(memory.FreeMemory(RT_MEMORY_HBM, "model", 0) == ge::SUCCESS);
  CHECK(memory.FreeMemory(RT_MEMORY_HBM, "model", 0) == ge::INTERNAL_ERROR);

  uint8_t *plain = memory.MallocMemory(RT_MEMORY_P2P_DDR, "scratch", MIB, 1);
  CHECK(plain && gauge("physical", 1) > 0 && memory.FreeMemory(RT_MEMORY_P2P_DDR, plain, 1) == ge::SUCCESS);
  CHECK(memory.FreeMemory(RT_MEMORY_P2P_DDR, plain, 1) == ge::PARAM_INVALID);
  CHECK(!memory.MallocMemory(RT_MEMORY_RESERVED, "scratch", MIB, 0) && !memory.MallocMemory(RT_MEMORY_DDR, "", 1, 0));
  manager().ReleaseResource(1);
}

static void a_device_that_is_left_out_is_the_threads_or_the_blocks() {
  ge::CachingAllocator &cache = manager().CachingInstance(RT_MEMORY_HBM);
  uint8_t *block = nullptr;
  std::thread([&] { block = aclrtSetDevice(1) ? nullptr : cache.Malloc(0); }).join();
  CHECK(block && gauge("physical", 1) > 0);
  CHECK(cache.Free(block, 0) == ge::PARAM_INVALID && cache.Free(block) == ge::SUCCESS);
  CHECK(cache.Free(block) == ge::PARAM_INVALID && cache.Free(nullptr) == ge::PARAM_INVALID);
}

static void the_cache_takes_hints_and_waits_before_it_trims() {
  ge::CachingAllocator &cache = manager().CachingInstance(RT_MEMORY_HBM);
  uint8_t *first = cache.Malloc(KIB), *second = cache.Malloc(KIB);
  CHECK(cache.Free(first) == ge::SUCCESS && cache.Free(second) == ge::SUCCESS && cache.Malloc(KIB, second) == second);
  CHECK(cache.Free(second) == ge::SUCCESS);

  rtStream_t stream = new_stream();
  for (uint8_t *block : {cache.Malloc(4 * MIB), cache.MallocOn(4 * MIB, {stream, nullptr})})
    CHECK(!couloirSimFill(stream, block, 4 * MIB, 1) && cache.Free(block) == ge::SUCCESS);
  CHECK(cache.FreeBlocksAfterSynchronize(stream) == ge::SUCCESS && gauge("physical", 0) == 0);
}

// Malloc, launch and Free, with no wait, under a limit that makes pages move. The simulator sees any that go too soon.
static void one_stream_needs_no_wait_whether_it_is_bound_or_not() {
  void *stream = new_stream();
  for (bool is_bound : {false, true}) {
    ge::MemManager own;
    couloir_config config = COULOIR_INIT(couloir_config);
    config.limit = 96 * MIB;
    OK(couloir_manager_configure(own.handle(), &config, nullptr));
    CHECK(own.Initialize({RT_MEMORY_HBM}) == ge::SUCCESS);
    ge::CachingAllocator &cache = own.CachingInstance(RT_MEMORY_HBM);
    if (is_bound) cache.SetBindStream(couloir_stream{stream, nullptr});
    std::mt19937 draw(1);
    uint8_t *live[10] = {};
    CHECK(!couloirSimResetCounts());
    for (int step = 0; step < 2000; step++) {
      uint8_t *&block = live[draw() % 10];
      CHECK(!block || cache.Free(block) == ge::SUCCESS);
      size_t most = step % 400 < 200 ? 8 * MIB : MIB;
      CHECK((block = cache.Malloc(64 + draw() % most)) && !couloirSimFill(stream, block, 64, step));
      if (step % 400 == 399) cache.TryFreeBlocks();
    }
    CHECK(gauge("aclrtUnmapMem", 0) > 0 && gauge("violations", 0) == 0);
    CHECK((gauge("aclrtRecordEvent", 0) > 0) == is_bound);
    own.Finalize();
  }
}

static void sessions_are_freed_whole() {
  ge::SessionScopeMemAllocator &sessions = manager().SessionScopeMemInstance(RT_MEMORY_HBM);
  CHECK(sessions.Malloc(KIB, 7) && sessions.Malloc(KIB, 7) && sessions.Malloc(KIB, 8));
  manager().FreeSessionMemory(7);
  CHECK(sessions.Free(7) == ge::PARAM_INVALID && sessions.Free(8) == ge::SUCCESS);
}

static void host_memory_is_allocated_or_shared() {
  ge::HostMemAllocator &host = manager().HostMemInstance();
  void *bytes = memset(manager().GetHostPoolMemory(RT_MEMORY_HBM, KIB), 1, KIB);
  CHECK(host.Free(bytes) == ge::SUCCESS && host.Free(bytes) == ge::PARAM_INVALID);
  CHECK(host.Free(nullptr) == ge::GE_GRAPH_FREE_FAILED && !host.Malloc(0) && !host.Malloc(nullptr, 1));
  const auto shared = std::make_shared<ge::AlignedPtr>(KIB, 256);
  CHECK(host.Malloc(shared, KIB) == shared->Get() && reinterpret_cast<uintptr_t>(shared->Get()) % 256 == 0);
  CHECK(shared.use_count() == 2 && host.Free(shared->Get()) == ge::SUCCESS && shared.use_count() == 1);
}

static void variables_and_the_rdma_pool_are_registered() {
  uint64_t device_addr = 0, size = 0;
  ge::HostVarInfo var{};
  const ge::TensorInfo tensor{"embedding", {32, 32}, ge::DT_FLOAT};
  CHECK(ge::MallocSharedMemory(tensor, device_addr, size) == ge::SUCCESS && device_addr && size == 4128);
  CHECK(ge::MallocSharedMemory(tensor, device_addr, size) == ge::GRAPH_FAILED);
  CHECK(ge::MallocSharedMemory({"bad", {-1}, ge::DT_FLOAT}, device_addr, size) == ge::GRAPH_FAILED);
  CHECK(ge::GetVarBaseAddrAndSize({"embedding\0x", 11}, var.base_addr, var.var_size) == ge::FAILED);
  CHECK(ge::GetVarBaseAddrAndSize("embedding", var.base_addr, var.var_size) == ge::SUCCESS && var.var_size == size);
  CHECK(reinterpret_cast<const char *>(var.base_addr)[4095] == 0);

  ge::RdmaPoolAllocator &rdma = manager().RdmaPoolInstance(RT_MEMORY_HBM);
  uint64_t base = 0;
  CHECK(ge::RdmaRemoteRegister({var}) == ge::INTERNAL_ERROR && rdma.GetBaseAddr(base, size) == ge::INTERNAL_ERROR);
  CHECK(ge::InitRdmaPool(MIB) == ge::SUCCESS && ge::InitRdmaPool(MIB) == ge::GE_MULTI_INIT);
  CHECK(rdma.GetBaseAddr(base, size) == ge::SUCCESS && size == MIB);
  uint8_t *block = manager().GetRdmaPoolMemory(RT_MEMORY_HBM, MIB, 0);
  CHECK(block == reinterpret_cast<uint8_t *>(base) && block == manager().GetMemoryBase(RT_MEMORY_RDMA_HBM, "", 0));
  CHECK(!rdma.Malloc(1) && rdma.Free(block) == ge::SUCCESS && rdma.Free(nullptr) == ge::GE_GRAPH_FREE_FAILED);
  // On this chip the vendor's call would report success and register nothing.
  CHECK(ge::RdmaRemoteRegister({var}) != ge::SUCCESS);
  SAYS("communicator");
  couloir_transport transport = COULOIR_INIT(couloir_transport);
  transport.register_regions = [](void *, const couloir_region *, size_t) { return 0; };
  OK(couloir_manager_set_transport(manager().handle(), &transport));
  CHECK(ge::RdmaRemoteRegister({var}) == ge::SUCCESS && ge::RdmaRemoteRegister({var}) == ge::PARAM_INVALID);
}

struct Embedder : gert::memory::AllocatorManager, ge::Allocator {
  std::string calls;
  int segments = 0;

  ge::Status Initialize(const std::vector<rtMemType_t> &types) override {
    if (types != std::vector<rtMemType_t>{RT_MEMORY_HBM}) throw std::runtime_error("not this type");
    calls += "initialize ";
    return ge::SUCCESS;
  }
  void Finalize() override { calls += "finalize"; }
  void ReleaseResource(uint32_t) override {}
  ge::Allocator *CreateAllocator(uint32_t, rtMemType_t) override { return this; }

  ge::MemBlock *Malloc(size_t size) override { return segments++, new ge::MemBlock(*this, malloc(size), size); }
  void Free(ge::MemBlock *block) override { segments--, free(block->GetAddr()), delete block; }
};

static void an_embedders_allocator_is_used_and_its_exceptions_are_stopped() {
  Embedder embedder;
  ge::MemManager own;
  couloir_config config = COULOIR_INIT(couloir_config);
  config.backend = COULOIR_BACKEND_HOST;
  OK(couloir_manager_configure(own.handle(), &config, nullptr));
  CHECK(own.RegisterAllocatorManager(&embedder) == ge::SUCCESS && own.Initialize({RT_MEMORY_DDR}) != ge::SUCCESS);
  CHECK(own.Initialize({RT_MEMORY_HBM}) == ge::SUCCESS);
  ge::CachingAllocator &cache = own.CachingInstance(RT_MEMORY_HBM);
  CHECK(cache.Malloc(KIB) && embedder.segments == 1);
  own.Finalize();
  CHECK(embedder.segments == 0 && embedder.calls == "initialize finalize" && !cache.Malloc(KIB));
  SAYS("not initialized");
}

int main() {
  CHECK(!aclrtSetDevice(0) && manager().Initialize({RT_MEMORY_HBM, RT_MEMORY_P2P_DDR}) == ge::SUCCESS);
  CHECK(!manager().IsStandIn());
  RUN(keys_are_counted_for_each_device);
  RUN(a_device_that_is_left_out_is_the_threads_or_the_blocks);
  RUN(the_cache_takes_hints_and_waits_before_it_trims);
  RUN(one_stream_needs_no_wait_whether_it_is_bound_or_not);
  RUN(sessions_are_freed_whole);
  RUN(host_memory_is_allocated_or_shared);
  RUN(an_embedders_allocator_is_used_and_its_exceptions_are_stopped);
  // The transport cannot deregister, so from here on Finalize would have to abandon memory.
  RUN(variables_and_the_rdma_pool_are_registered);
  CHECK(gauge("violations", 0) == 0);
}
