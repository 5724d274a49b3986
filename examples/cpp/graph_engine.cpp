// GraphEngine code, ported by this first line. With no Ascend device it runs on the host.
#include <couloir/ge_port.hpp>

#include <iostream>

int main() {
  ge::MemManager &manager = ge::MemManager::Instance();
  if (manager.Initialize({RT_MEMORY_HBM}) != ge::SUCCESS) {
    std::cerr << couloir_last_error() << '\n';
    return 1;
  }
  std::cout << "HBM is " << (manager.IsStandIn() ? "host memory, for want of a device\n" : "as configured\n");
  // Two sessions share one copy of the weights, and each has its own scratch memory.
  for (const uint64_t session : {1, 2}) {
    const void *weights = manager.MallocMemory(RT_MEMORY_HBM, "weights", "resnet", 64 << 20, 0);
    const void *scratch = manager.SessionScopeMemInstance(RT_MEMORY_HBM).Malloc(8 << 20, session, 0);
    if (!weights || !scratch) return 1;
    std::cout << "session " << session << ": weights at " << weights << ", scratch at " << scratch << '\n';
  }
  for (const uint64_t session : {1, 2}) {
    manager.FreeSessionMemory(session, 0);
    manager.FreeMemory(RT_MEMORY_HBM, "resnet", 0);
  }
  manager.Finalize();
}
