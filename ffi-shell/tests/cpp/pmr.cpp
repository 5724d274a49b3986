// The owning classes and the memory resource.
#include <couloir/pmr.hpp>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "../c/check.h"

template <typename Exception, typename Body>
static Exception thrown_by(Body body) {
  try {
    body();
  } catch (const Exception &exception) {
    return exception;
  }
  CHECK(!"it threw");
  abort();
}

static void containers_live_in_the_pool() {
  const auto pool = couloir::Pool::host();
  couloir::MemoryResource resource(pool), twin(pool);
  {
    std::pmr::vector<uint64_t> numbers(1 << 20, &resource);
    std::iota(numbers.begin(), numbers.end(), 0);
    std::pmr::map<int, std::pmr::string> names(&resource);
    names[1].assign(100, 'x');
    CHECK(pool.stats().live_blocks == 3 && pool.stats().live_bytes > 8 * MIB);
  }
  void *empty = resource.allocate(0), *aligned = resource.allocate(1, 1 << 16);
  CHECK(empty != aligned && reinterpret_cast<uintptr_t>(aligned) % (1 << 16) == 0);
  CHECK(resource == twin && resource != *std::pmr::new_delete_resource());
  twin.deallocate(empty, 0);
  twin.deallocate(aligned, 1, 1 << 16);
  CHECK(pool.stats().live_blocks == 0 && pool.trim() >= 8 * MIB);
}

static void running_out_is_a_bad_alloc_that_explains_itself() {
  const couloir::Pool pool(open_pool(COULOIR_BACKEND_HOST, 2 * MIB));
  couloir::MemoryResource resource(pool);
  const auto full = thrown_by<couloir::OutOfMemory>([&] { std::pmr::vector<char> bytes(3 * MIB, &resource); });
  const auto foreign = thrown_by<couloir::Error>([&] { pool.free(&resource); });
  CHECK(foreign.status() == COULOIR_BAD_ADDRESS);
  CHECK(full.shortage() == COULOIR_SHORTAGE_LIMIT && strstr(static_cast<const std::bad_alloc &>(full).what(), "limit"));
}

static void device_memory_is_refused() {
  const couloir::Pool pool(open_pool(COULOIR_BACKEND_ACL, 0));
  thrown_by<std::invalid_argument>([&] { couloir::MemoryResource resource(pool); });
}

static void a_handle_is_destroyed_once_by_its_last_owner() {
  couloir_pool first, second;
  {
    auto pool = couloir::Pool::host(), other = couloir::Pool::host();
    first = pool, second = other;
    pool = std::move(other);
    GIVES(COULOIR_BAD_HANDLE, couloir_pool_check(first));
    memset(couloir::Arena(pool).allocate(KIB), 0, KIB);
    CHECK(pool.stats().allocations == 1 && pool.stats().live_blocks == 0);
  }
  GIVES(COULOIR_BAD_HANDLE, couloir_pool_check(second));
}

int main() {
  RUN(containers_live_in_the_pool);
  RUN(running_out_is_a_bad_alloc_that_explains_itself);
  RUN(device_memory_is_refused);
  RUN(a_handle_is_destroyed_once_by_its_last_owner);
}
