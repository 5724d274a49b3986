/* Pools on callbacks: a device of addresses alone, whose fences pass when they are waited for. */
#include "check.h"

#define BASE ((uintptr_t)1 << 44)
#define PAGE (2 * MIB)

static struct device {
    uint64_t pages, capacity, reserved, moves, recorded, passed, discarded;
    int32_t map_error;
    int destroyed;
    couloir_pool reenter;
} device;

static int32_t reserve(void *user, uint64_t len, void **addr) {
    CHECK(user == &device);
    static uintptr_t next = BASE;
    *addr = (void *)next;
    next += len;
    device.reserved += len;
    return 0;
}

static int32_t release(void *user, void *addr, uint64_t len) {
    CHECK(user && (uintptr_t)addr >= BASE);
    device.reserved -= len;
    return 0;
}

static int32_t map(void *user, void *addr, uint64_t len) {
    CHECK(user && (uintptr_t)addr % PAGE == 0 && len == PAGE);
    if (device.reenter.id) {
        stats_of(device.reenter);
        GIVES(COULOIR_BUSY, couloir_pool_destroy(device.reenter));
    }
    if (device.map_error) return device.map_error;
    if (device.pages == device.capacity) return COULOIR_FAULT_EXHAUSTED;
    device.pages++;
    return 0;
}

static int32_t unmap(void *user, void *addr, uint64_t len) {
    CHECK(user && addr && len == PAGE && device.pages-- > 0);
    return 0;
}

static int32_t move_page(void *user, void *from, void *to, uint64_t len, bool *source_lost) {
    CHECK(user && from != to && len == PAGE && !*source_lost);
    device.moves++;
    return 0;
}

static int32_t record(void *user, const couloir_stream *stream, uint64_t *fence) {
    CHECK(user && stream->context == &device);
    *fence = ++device.recorded;
    return 0;
}

static int32_t query(void *user, uint64_t fence, bool *passed) {
    *passed = fence <= ((struct device *)user)->passed;
    return 0;
}

static int32_t wait_for(void *user, uint64_t fence, uint64_t timeout_ms, bool *passed) {
    CHECK(timeout_ms > 0);
    if (device.passed < fence) device.passed = fence;
    return query(user, fence, passed);
}

static void discard(void *user, uint64_t fence) { CHECK(user && fence && ++device.discarded); }

static void destroy(void *user) { ((struct device *)user)->destroyed++; }

static const couloir_stream first = {(void *)1, &device}, second = {(void *)2, &device};

static couloir_backend paged(uint64_t capacity) {
    device = (struct device){.capacity = capacity};
    return (couloir_backend){
        .struct_size = sizeof(couloir_backend), .user = &device, .name = "toy", .kind = COULOIR_MEMORY_KIND_PAGES,
        .reserve = reserve, .release = release, .map = map, .unmap = unmap, .move_page = move_page,
        .record = record, .query = query, .wait = wait_for, .discard = discard,
        .destroy = destroy,
    };
}

static couloir_pool open_on(couloir_backend backend) {
    couloir_pool pool;
    OK(couloir_pool_with_backend(&backend, NULL, &pool));
    return pool;
}

static void finish(couloir_pool pool) {
    OK(couloir_pool_check(pool));
    OK(couloir_pool_destroy(pool));
    CHECK(!device.pages && !device.reserved && device.discarded == device.recorded && device.destroyed == 1);
}

static void a_full_device_moves_idle_pages(void) {
    couloir_pool pool = open_on(paged(8));
    void *blocks[8], *addr;
    for (int i = 0; i < 8; i++) blocks[i] = allocate(pool, PAGE, NULL);
    for (int i = 0; i < 8; i += 2) OK(couloir_pool_free(pool, blocks[i]));
    allocate(pool, 4 * PAGE, NULL);
    CHECK(device.moves > 0 && device.moves == stats_of(pool).moves);
    GIVES(COULOIR_OUT_OF_MEMORY, couloir_pool_allocate(pool, PAGE, 0, NULL, &addr));
    CHECK(couloir_last_shortage() == COULOIR_SHORTAGE_DEVICE_FULL);

    couloir_properties facts = COULOIR_INIT(couloir_properties);
    CHECK(!couloir_pool_properties(pool, &facts) && !strcmp(facts.backend_name, "toy") && !facts.is_host_memory);
    GIVES(COULOIR_DRIVER_ERROR, couloir_pool_read(pool, blocks[1], &addr, 1));
    GIVES(COULOIR_UNSUPPORTED, couloir_pool_allocate_zeroed(pool, 1, 0, &addr));
    finish(pool);
}

static void a_hole_crosses_streams_only_behind_a_fence(void) {
    couloir_pool pool = open_on(paged(1));
    void *block = allocate(pool, PAGE, &first);
    OK(couloir_pool_free(pool, block));
    CHECK(allocate(pool, PAGE, &first) == block && !device.recorded);
    OK(couloir_pool_free(pool, block));
    CHECK(allocate(pool, PAGE, &second) == block && device.passed == 1);

    OK(couloir_pool_use_on(pool, block, &first));
    OK(couloir_pool_free_after(pool, block, NULL));
    CHECK(stats_of(pool).pending_bytes == PAGE);
    OK(couloir_pool_all_streams_finished(pool));
    CHECK(stats_of(pool).pending_bytes == 0);
    OK(couloir_pool_retire_stream(pool, &first));
    finish(pool);
}

static void a_captures_memory_is_private_until_its_set_goes(void) {
    couloir_pool pool = open_on(paged(1)), other = open_pool(COULOIR_BACKEND_HOST, 0);
    couloir_private_set set, others, dropped;
    void *addr;
    OK(couloir_pool_create_private_set(pool, &set));
    OK(couloir_pool_create_private_set(other, &others));
    GIVES(COULOIR_BAD_HANDLE, couloir_pool_begin_capture(pool, &first, others));
    OK(couloir_pool_destroy(other));
    OK(couloir_private_set_destroy(others));

    OK(couloir_pool_create_private_set(pool, &dropped));
    OK(couloir_pool_begin_capture(pool, &first, set));
    OK(couloir_pool_free(pool, allocate(pool, PAGE, &first)));
    OK(couloir_private_set_destroy(dropped));
    GIVES(COULOIR_CAPTURING, couloir_pool_destroy(pool));
    OK(couloir_pool_end_capture(pool, &first));
    GIVES(COULOIR_OUT_OF_MEMORY, couloir_pool_allocate(pool, PAGE, 0, &first, &addr));
    OK(couloir_private_set_destroy(set));
    allocate(pool, PAGE, &first);
    finish(pool);
}

static void a_callbacks_error_reaches_the_caller(void) {
    couloir_pool pool = open_on(paged(1));
    void *addr;
    device.map_error = 507899;
    GIVES(COULOIR_DRIVER_ERROR, couloir_pool_allocate(pool, 1, 0, NULL, &addr));
    CHECK(couloir_last_driver_code() == 507899);
    SAYS("map failed with 507899");
    device.map_error = 0;
    allocate(pool, 1, NULL);
    finish(pool);
}

static void a_callback_may_use_its_pool_but_not_destroy_it(void) {
    couloir_pool pool = open_on(paged(1));
    device.reenter = pool;
    allocate(pool, 1, NULL);
    finish(pool);
}

static void an_incomplete_backend_is_refused(void) {
    couloir_backend backends[] = {paged(1), paged(1), paged(1), paged(1), paged(1)};
    backends[0].unmap = NULL;
    backends[1].query = NULL;
    backends[2].kind = 0;
    backends[3].kind = COULOIR_MEMORY_KIND_SEGMENTS;
    backends[4].page_size = 3000;
    couloir_pool pool;
    for (int i = 0; i < 5; i++) GIVES(COULOIR_BAD_CONFIG, couloir_pool_with_backend(&backends[i], NULL, &pool));
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_pool_with_backend(NULL, NULL, &pool));
    CHECK(!device.destroyed);
}

static void a_struct_from_an_older_header_is_refused(void) {
    couloir_backend backend = paged(8);
    couloir_pool pool;
    /* The size, then a backend of 0 where the edition now is. */
    const size_t old_config[20] = {sizeof old_config};
    GIVES(COULOIR_BAD_CONFIG, couloir_pool_with_backend(&backend, (const couloir_config *)old_config, &pool));
    SAYS("another version's couloir.h");
    OK(couloir_pool_with_backend(&backend, NULL, &pool));

    couloir_stats stats = {.struct_size = 160};
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_pool_stats(pool, &stats));
    finish(pool);
    backend.struct_size = 208;
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_pool_with_backend(&backend, NULL, &pool));
    SAYS("this version's couloir.h");
}

static int32_t allocate_segment(void *user, uint64_t len, void **addr) {
    *addr = user ? malloc(len) : NULL;
    return 0;
}

static int32_t free_segment(void *user, void *addr, uint64_t len) {
    CHECK(user && len);
    free(addr);
    return 0;
}

static void segments_and_fixed_ranges_of_host_memory_can_be_written(void) {
    couloir_backend backend = COULOIR_INIT(couloir_backend);
    backend.kind = COULOIR_MEMORY_KIND_SEGMENTS;
    backend.is_host_memory = true;
    backend.allocate_segment = allocate_segment;
    backend.free_segment = free_segment;
    couloir_pool gives_null = open_on(backend);
    void *addr;
    GIVES(COULOIR_DRIVER_ERROR, couloir_pool_allocate(gives_null, 1, 0, NULL, &addr));
    OK(couloir_pool_destroy(gives_null));

    static char range[4096];
    backend.user = range;
    couloir_pool pools[2] = {open_on(backend)};
    backend.kind = COULOIR_MEMORY_KIND_FIXED;
    pools[1] = open_on(backend);
    GIVES(COULOIR_UNSUPPORTED, couloir_pool_add_range(pools[0], range, sizeof range));
    OK(couloir_pool_add_range(pools[1], range, sizeof range));
    for (int i = 0; i < 2; i++) {
        char *block = allocate(pools[i], 100, NULL);
        CHECK(!couloir_pool_write(pools[i], block + 90, "couloir", 8) && !strcmp(block + 90, "couloir"));
        OK(couloir_pool_destroy(pools[i]));
    }
}

int main(void) {
    RUN(a_full_device_moves_idle_pages);
    RUN(a_hole_crosses_streams_only_behind_a_fence);
    RUN(a_captures_memory_is_private_until_its_set_goes);
    RUN(a_callbacks_error_reaches_the_caller);
    RUN(a_callback_may_use_its_pool_but_not_destroy_it);
    RUN(an_incomplete_backend_is_refused);
    RUN(a_struct_from_an_older_header_is_refused);
    RUN(segments_and_fixed_ranges_of_host_memory_can_be_written);
}
