/* A callback backend that stitches real memory: each page is part of one file, which mmap can show at many addresses. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "check.h"

#define UNIT (64 * KIB)
#define BLOCK (16 * UNIT)
#define CAPACITY (512 * UNIT)
#define MOST_MAPPINGS 1024

typedef struct {
    char *addr;
    uint64_t len;
    off_t offset;
    bool is_alias;
} mapping;

static struct {
    int file;
    off_t file_end;
    mapping mappings[MOST_MAPPINGS];
    int count;
    uint64_t held, aliased, reserved, longest_page, calls;
} device;

static mapping *find(void *addr, uint64_t len, bool is_alias) {
    mapping *it = device.mappings, *end = it + device.count;
    while (it < end && it->addr != addr) it++;
    CHECK(it < end && it->len == len && it->is_alias == is_alias);
    return it;
}

static int32_t add(mapping it) {
    CHECK(device.count < MOST_MAPPINGS);
    if (mmap(it.addr, it.len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, device.file, it.offset) == MAP_FAILED)
        return errno;
    device.mappings[device.count++] = it;
    *(it.is_alias ? &device.aliased : &device.held) += it.len;
    device.calls++;
    return 0;
}

/* munmap would give the addresses up too. */
static int32_t drop(mapping *it) {
    if (mmap(it->addr, it->len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED) return errno;
    *(it->is_alias ? &device.aliased : &device.held) -= it->len;
    *it = device.mappings[--device.count];
    device.calls++;
    return 0;
}

static int32_t reserve(void *user, uint64_t len, void **addr) {
    char *start = mmap(NULL, len + UNIT, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return COULOIR_FAULT_EXHAUSTED;
    uint64_t before = -(uintptr_t)start % UNIT;
    CHECK(user && (!before || !munmap(start, before)) && !munmap(start + before + len, UNIT - before));
    *addr = start + before;
    device.reserved += len;
    device.calls++;
    return 0;
}

static int32_t release(void *user, void *addr, uint64_t len) {
    CHECK(user && !munmap(addr, len));
    device.reserved -= len;
    device.calls++;
    return 0;
}

static int32_t map(void *user, void *addr, uint64_t len) {
    CHECK(user && len % UNIT == 0);
    if (device.held + len > CAPACITY) return COULOIR_FAULT_EXHAUSTED;
    if (len > device.longest_page) device.longest_page = len;
    off_t offset = device.file_end;
    device.file_end += (off_t)len;
    return ftruncate(device.file, device.file_end) ? errno : add((mapping){addr, len, offset, false});
}

static int32_t unmap(void *user, void *addr, uint64_t len) {
    mapping *page = find(addr, len, false);
    for (mapping *it = device.mappings; it < device.mappings + device.count; it++)
        CHECK(it == page || it->offset != page->offset);
    CHECK(user && !fallocate(device.file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, page->offset, (off_t)len));
    return drop(page);
}

static int32_t alias(void *user, void *page, void *to, uint64_t len) {
    CHECK(user);
    return add((mapping){to, len, find(page, len, false)->offset, true});
}

static int32_t unalias(void *user, void *addr, uint64_t len) {
    CHECK(user);
    return drop(find(addr, len, true));
}

static int32_t memory_info(void *user, uint64_t *free_bytes, uint64_t *total_bytes) {
    CHECK(user);
    *free_bytes = CAPACITY - device.held;
    *total_bytes = CAPACITY;
    return 0;
}

/* What the kernel has behind the file. */
static uint64_t resident(void) {
    struct stat facts;
    CHECK(!fstat(device.file, &facts));
    return (uint64_t)facts.st_blocks * 512;
}

static couloir_backend stitching(void) {
    return (couloir_backend){
        .struct_size = sizeof(couloir_backend), .user = &device, .kind = COULOIR_MEMORY_KIND_PAGES,
        .is_host_memory = true, .zeroed = true, .page_size = UNIT, .reservation = 4 * CAPACITY,
        .reserve = reserve, .release = release, .map = map, .unmap = unmap, .alias = alias, .unalias = unalias,
        .memory_info = memory_info,
    };
}

static const couloir_config defaults = COULOIR_INIT(couloir_config);
static couloir_config changed;
#define WITH(...) (changed = defaults, changed.__VA_ARGS__, changed)

static couloir_pool open_on(couloir_backend backend, couloir_config config) {
    memset(&device, 0, sizeof device);
    CHECK((device.file = memfd_create("pages", MFD_CLOEXEC)) >= 0);
    config.mode = COULOIR_MODE_STEADY;
    couloir_pool pool;
    OK(couloir_pool_with_backend(&backend, &config, &pool));
    return pool;
}

static void finish(couloir_pool pool) {
    OK(couloir_pool_check(pool));
    OK(couloir_pool_destroy(pool));
    CHECK(!device.count && !device.reserved && !resident() && !close(device.file));
}

static bool stitches(couloir_pool pool) {
    couloir_properties facts = COULOIR_INIT(couloir_properties);
    OK(couloir_pool_properties(pool, &facts));
    return facts.stitches;
}

/* No two words of any two blocks are alike. */
static uint64_t *filled(couloir_pool pool, uint64_t size, uint64_t seed) {
    uint64_t *block = allocate(pool, size, NULL);
    for (uint64_t i = 0; i < size / 8; i++) block[i] = seed << 32 | i;
    return block;
}

static bool holds(const uint64_t *block, uint64_t size, uint64_t seed) {
    uint64_t i = 0;
    while (i < size / 8 && block[i] == (seed << 32 | i)) i++;
    return i == size / 8;
}

/* Allocates eight blocks, and frees the even ones. */
static void fragment(couloir_pool pool, uint64_t *blocks[8]) {
    for (int i = 0; i < 8; i++) blocks[i] = filled(pool, BLOCK, i);
    for (int i = 0; i < 8; i += 2) OK(couloir_pool_free(pool, blocks[i]));
}

static void check_neighbours(uint64_t *blocks[8]) {
    for (int i = 1; i < 8; i += 2) CHECK(holds(blocks[i], BLOCK, i));
}

static void a_full_pool_stitches_its_holes_and_keeps_the_view(void) {
    couloir_pool pool = open_on(stitching(), WITH(limit = 8 * BLOCK));
    uint64_t *blocks[8];
    fragment(pool, blocks);
    uint64_t *large = filled(pool, 4 * BLOCK, 8);
    couloir_stats stats = stats_of(pool);
    CHECK(stitches(pool) && stats.stitched_bytes == 4 * BLOCK && stats.view_bytes == device.aliased);
    CHECK(holds(large, 4 * BLOCK, 8) && resident() == 8 * BLOCK && stats.peak_held_bytes == 8 * BLOCK);
    check_neighbours(blocks);

    uint64_t calls = device.calls;
    OK(couloir_pool_free(pool, large));
    OK(couloir_pool_free(pool, filled(pool, BLOCK, 9)));
    CHECK(filled(pool, 4 * BLOCK, 10) == large && holds(large, 4 * BLOCK, 10) && device.calls == calls);

    OK(couloir_pool_free(pool, large));
    CHECK(stats_of(pool).view_bytes == 4 * BLOCK);
    OK(couloir_pool_trim(pool, 0, NULL));
    stats = stats_of(pool);
    CHECK(!device.aliased && !stats.view_bytes && stats.stitched_bytes == 4 * BLOCK && resident() == 4 * BLOCK);
    check_neighbours(blocks);
    finish(pool);
}

static void a_stitched_block_keeps_its_contents_through_a_suspend(void) {
    couloir_pool pool = open_on(stitching(), WITH(limit = 8 * BLOCK));
    uint64_t *blocks[8];
    fragment(pool, blocks);
    uint64_t *large = filled(pool, 3 * BLOCK, 8);
    OK(couloir_pool_suspend(pool, COULOIR_CONTENTS_SAVE));
    CHECK(!device.count && !resident());
    OK(couloir_pool_resume(pool));
    CHECK(device.aliased >= 3 * BLOCK && holds(large, 3 * BLOCK, 8));
    check_neighbours(blocks);
    finish(pool);
}

static void a_zeroed_block_is_cleared_though_it_is_stitched_from_used_pages(void) {
    couloir_pool pool = open_on(stitching(), defaults);
    uint64_t *blocks[8];
    void *zeroed;
    fragment(pool, blocks);
    OK(couloir_pool_allocate_zeroed(pool, 6 * BLOCK, 0, &zeroed));
    CHECK(device.aliased > 0);
    for (uint64_t i = 0; i < 6 * BLOCK / 8; i++) CHECK(!((uint64_t *)zeroed)[i]);
    check_neighbours(blocks);
    finish(pool);
}

static void stitching_can_be_turned_off(void) {
    for (int by_variable = 0; by_variable < 2; by_variable++) {
        setenv("COULOIR_STITCH", by_variable ? "0" : "1", 1);
        couloir_pool pool = open_on(stitching(), WITH(stitch = by_variable));
        uint64_t *blocks[8];
        fragment(pool, blocks);
        filled(pool, 4 * BLOCK, 8);
        CHECK(!stitches(pool) && !device.aliased && device.held == 12 * BLOCK);
        finish(pool);
    }
    unsetenv("COULOIR_STITCH");
}

static uint64_t longest_page(couloir_config config) {
    couloir_pool pool = open_on(stitching(), config);
    allocate(pool, CAPACITY, NULL);
    finish(pool);
    return device.longest_page;
}

static void pages_have_several_lengths_unless_one_is_asked_for(void) {
    uint64_t by_default = longest_page(defaults);
    CHECK(UNIT < by_default && by_default < BLOCK);
    CHECK(longest_page(WITH(large_pages = true)) > CAPACITY / 2);
    CHECK(longest_page(WITH(page_size = UNIT, changed.large_pages = true)) == UNIT);
}

/* Whether a pool that fills the device's last bytes takes the idle pages of its sibling first. */
static bool spares_the_device(bool is_shared, couloir_config config) {
    couloir_backend backend = stitching();
    backend.is_shared_device = is_shared;
    OK(couloir_budget_with_limit(0, &config.budget));
    config.mode = COULOIR_MODE_STEADY;
    couloir_pool pool = open_on(backend, config), sibling;
    OK(couloir_pool_with_backend(&backend, &config, &sibling));
    OK(couloir_pool_free(sibling, allocate(sibling, CAPACITY / 2, NULL)));
    allocate(pool, CAPACITY / 2, NULL);
    bool spared = device.held < CAPACITY;
    OK(couloir_pool_destroy(sibling));
    OK(couloir_budget_destroy(config.budget));
    finish(pool);
    return spared;
}

static void a_shared_device_keeps_a_headroom_unless_none_is_asked_for(void) {
    CHECK(spares_the_device(true, defaults));
    CHECK(!spares_the_device(true, WITH(headroom = 0)));
    CHECK(!spares_the_device(false, defaults));
    CHECK(spares_the_device(false, WITH(headroom = BLOCK)));
    setenv("COULOIR_HEADROOM", "1MiB", 1);
    CHECK(spares_the_device(false, defaults));
    CHECK(!spares_the_device(false, WITH(headroom = 0)));
    unsetenv("COULOIR_HEADROOM");
}

static void a_backend_that_cannot_work_is_refused_with_the_reason(void) {
    couloir_backend backends[] = {stitching(), stitching(), stitching(), stitching(), stitching()};
    const char *reasons[] = {"both alias and unalias", "both alias and unalias", "KIND_PAGES", "memory_info", "reserved"};
    backends[0].alias = NULL;
    backends[1].unalias = NULL;
    backends[2].kind = COULOIR_MEMORY_KIND_FIXED;
    backends[3].is_shared_device = true;
    backends[3].memory_info = NULL;
    backends[4].reserved[6] = 1;
    for (int i = 0; i < 5; i++) {
        couloir_pool pool;
        GIVES(COULOIR_BAD_CONFIG, couloir_pool_with_backend(&backends[i], NULL, &pool));
        SAYS(reasons[i]);
    }
}

int main(void) {
    RUN(a_full_pool_stitches_its_holes_and_keeps_the_view);
    RUN(a_stitched_block_keeps_its_contents_through_a_suspend);
    RUN(a_zeroed_block_is_cleared_though_it_is_stitched_from_used_pages);
    RUN(stitching_can_be_turned_off);
    RUN(pages_have_several_lengths_unless_one_is_asked_for);
    RUN(a_shared_device_keeps_a_headroom_unless_none_is_asked_for);
    RUN(a_backend_that_cannot_work_is_refused_with_the_reason);
}
