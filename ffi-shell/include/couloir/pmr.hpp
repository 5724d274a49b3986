// A std::pmr::memory_resource over a pool.
#ifndef COULOIR_PMR_HPP
#define COULOIR_PMR_HPP

#include <couloir/couloir.hpp>
#include <cstddef>
#include <memory_resource>
#include <stdexcept>

namespace couloir {

// Thread-safe. The pool is borrowed, and must outlive whatever is allocated here.
class MemoryResource : public std::pmr::memory_resource {
 public:
  // Throws std::invalid_argument for a pool that the CPU cannot touch, since containers would.
  explicit MemoryResource(couloir_pool pool) : pool_(pool) {
    couloir_properties properties = COULOIR_INIT(couloir_properties);
    check(couloir_pool_properties(pool, &properties));
    if (!properties.is_host_memory) throw std::invalid_argument("a memory_resource needs a pool of host memory");
  }
  // A temporary pool would be gone before the first allocation.
  explicit MemoryResource(Pool &&) = delete;

  couloir_pool pool() const noexcept { return pool_; }

 private:
  void *do_allocate(std::size_t bytes, std::size_t alignment) override {
    void *addr;
    // The standard wants a pointer of its own for no bytes, and a bad_alloc for any failure.
    if (couloir_pool_allocate(pool_, bytes ? bytes : 1, alignment, nullptr, &addr)) throw OutOfMemory();
    return addr;
  }

  void do_deallocate(void *addr, std::size_t, std::size_t) override { couloir_pool_free(pool_, addr); }

  bool do_is_equal(const std::pmr::memory_resource &other) const noexcept override {
#ifdef __cpp_rtti
    const auto *ours = dynamic_cast<const MemoryResource *>(&other);
    return ours && ours->pool_.id == pool_.id;
#else
    return this == &other;
#endif
  }

  couloir_pool pool_;
};

}  // namespace couloir

#endif
