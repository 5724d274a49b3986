// couloir for C++17: pools and arenas that destroy themselves, and throw. See <couloir.h> for what each call does.
#ifndef COULOIR_COULOIR_HPP
#define COULOIR_COULOIR_HPP

#include <couloir.h>

#include <cstdint>
#include <new>
#include <stdexcept>
#include <utility>

namespace couloir {

// A failed call, other than for lack of memory.
class Error : public std::runtime_error {
 public:
  explicit Error(couloir_status status) : std::runtime_error(couloir_last_error()), status_(status) {}
  couloir_status status() const noexcept { return status_; }

 private:
  couloir_status status_;
};

// A std::bad_alloc that says what ran short.
class OutOfMemory : public std::bad_alloc {
 public:
  const char *what() const noexcept override { return message_.what(); }
  couloir_shortage shortage() const noexcept { return shortage_; }

 private:
  // Copying it cannot throw, as copying a string can.
  std::runtime_error message_{couloir_last_error()};
  couloir_shortage shortage_ = couloir_last_shortage();
};

// Throws the calling thread's last failure, unless `status` is COULOIR_OK.
inline void check(couloir_status status) {
  if (status == COULOIR_OK) return;
  if (status == COULOIR_OUT_OF_MEMORY || status == COULOIR_QUOTA_EXCEEDED) throw OutOfMemory();
  throw Error(status);
}

// Owns any handle of the C API, such as Owned<couloir_keyed, couloir_keyed_destroy>, and converts to it.
template <typename Handle, couloir_status (*destroy)(Handle)>
class Owned {
 public:
  explicit Owned(Handle handle = {}) noexcept : handle_(handle) {}
  Owned(Owned &&other) noexcept : handle_(other.release()) {}
  Owned &operator=(Owned other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  // If the destroy is refused, as for a pool with a pinned block, the object is left alive.
  ~Owned() {
    if (handle_.id) destroy(handle_);
  }

  operator Handle() const noexcept { return handle_; }
  Handle release() noexcept { return std::exchange(handle_, Handle{}); }

 protected:
  Handle handle_;
};

// A pool, which gives everything back when it is destroyed. Pass it to any couloir_pool call.
class Pool : public Owned<couloir_pool, couloir_pool_destroy> {
 public:
  explicit Pool(couloir_pool handle) noexcept : Owned(handle) {}
  explicit Pool(const couloir_config &config = COULOIR_INIT(couloir_config)) {
    check(couloir_pool_open(&config, &handle_));
  }

  // A pool of this process's own memory.
  static Pool host() {
    couloir_config config = COULOIR_INIT(couloir_config);
    config.backend = COULOIR_BACKEND_HOST;
    return Pool(config);
  }

  [[nodiscard]] void *allocate(uint64_t size, uint64_t align = 0, const couloir_stream *stream = nullptr) const {
    void *addr;
    check(couloir_pool_allocate(handle_, size, align, stream, &addr));
    return addr;
  }

  void free(void *addr) const { check(couloir_pool_free(handle_, addr)); }

  uint64_t trim(uint64_t keep = 0) const {
    uint64_t released;
    check(couloir_pool_trim(handle_, keep, &released));
    return released;
  }

  couloir_stats stats() const {
    couloir_stats stats = COULOIR_INIT(couloir_stats);
    check(couloir_pool_stats(handle_, &stats));
    return stats;
  }
};

// An arena, which frees its blocks when it is destroyed. Pass it to any couloir_arena call.
class Arena : public Owned<couloir_arena, couloir_arena_destroy> {
 public:
  explicit Arena(couloir_pool pool, const couloir_arena_config &config = COULOIR_INIT(couloir_arena_config)) {
    check(couloir_arena_create(pool, &config, &handle_));
  }

  [[nodiscard]] void *allocate(uint64_t size, uint64_t align = 0) {
    void *addr;
    check(couloir_arena_allocate(handle_, size, align, &addr));
    return addr;
  }

  void reset() { check(couloir_arena_reset(handle_)); }
};

}  // namespace couloir

#endif
