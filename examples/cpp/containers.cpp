// Standard containers in a pool, which gives their memory back when asked.
#include <couloir/pmr.hpp>
#include <iostream>
#include <vector>

int main() {
  const auto pool = couloir::Pool::host();
  couloir::MemoryResource resource(pool);
  for (size_t batch = 1; batch <= 16; batch++) {
    std::pmr::vector<float> activations(batch << 20, 1.0f, &resource);
  }
  std::cout << "held at most " << (pool.stats().peak_held_bytes >> 20) << " MiB; gave back " << (pool.trim() >> 20)
            << " MiB\n";
}
