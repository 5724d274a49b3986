/* Arenas, keyed blocks, and recording. */
#define _GNU_SOURCE
#include <unistd.h>

#include "check.h"

static couloir_pool pool;

static void an_arena_rewinds_to_a_mark_and_keeps_its_quota(void) {
    couloir_arena_config config = COULOIR_INIT(couloir_arena_config);
    config.quota = MIB;
    couloir_arena arena;
    couloir_mark mark;
    void *first, *second, *again;
    OK(couloir_arena_create(pool, &config, &arena));
    OK(couloir_arena_allocate(arena, 10, 0, &first));
    OK(couloir_arena_mark(arena, &mark));
    OK(couloir_arena_allocate(arena, 10, 2, &second));
    CHECK((char *)second == (char *)first + 10);
    GIVES(COULOIR_QUOTA_EXCEEDED, couloir_arena_allocate(arena, MIB, 0, &again));
    GIVES(COULOIR_BAD_ADDRESS, couloir_pool_free(pool, first));
    OK(couloir_arena_rewind(arena, mark));
    OK(couloir_arena_allocate(arena, 10, 2, &again));
    CHECK(again == second);

    couloir_arena_usage usage = COULOIR_INIT(couloir_arena_usage);
    CHECK(!couloir_arena_stats(arena, &usage) && usage.used_bytes == 20 && usage.chunks == 1);
    OK(couloir_arena_reset(arena));
    GIVES(COULOIR_BAD_HANDLE, couloir_arena_rewind(arena, mark));
    CHECK(stats_of(pool).live_bytes == 0);
    OK(couloir_arena_allocate(arena, 10, 0, &first));
    OK(couloir_arena_destroy(arena));
    GIVES(COULOIR_BAD_HANDLE, couloir_arena_destroy(arena));
    CHECK(stats_of(pool).live_bytes == 0);
}

static void a_key_is_counted_and_never_too_small(void) {
    couloir_keyed keyed;
    couloir_key_info first, second;
    uint64_t remaining;
    OK(couloir_keyed_create(pool, &keyed));
    OK(couloir_keyed_acquire(keyed, "w\0a", 3, KIB, 0, NULL, &first));
    OK(couloir_keyed_acquire(keyed, "w\0a", 3, 1, 0, NULL, &second));
    CHECK(first.count == 1 && second.count == 2 && second.addr == first.addr && second.size == KIB);
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_keyed_acquire(keyed, "w\0a", 3, MIB, 0, NULL, &second));
    GIVES(COULOIR_NOT_FOUND, couloir_keyed_get(keyed, "w\0b", 3, &second));
    CHECK(!couloir_keyed_release(keyed, "w\0a", 3, NULL, &remaining) && remaining == 1);
    OK(couloir_keyed_release(keyed, "w\0a", 3, NULL, NULL));
    GIVES(COULOIR_NOT_FOUND, couloir_keyed_release(keyed, "w\0a", 3, NULL, NULL));
    OK(couloir_keyed_acquire(keyed, NULL, 0, KIB, 0, NULL, &first));
    OK(couloir_keyed_destroy(keyed));
    CHECK(stats_of(pool).live_bytes == 0);
}

static int32_t load(void *user, void *addr, uint64_t size) {
    memset(addr, 5, size);
    return (*(int32_t *)user)++;
}

static void a_key_is_loaded_once_and_a_failed_load_leaves_nothing(void) {
    couloir_keyed keyed;
    couloir_key_info info;
    int32_t answer = -1;
    OK(couloir_keyed_create(pool, &keyed));
    GIVES(COULOIR_DRIVER_ERROR, couloir_keyed_acquire_with(keyed, "w", 1, KIB, 0, NULL, load, &answer, &info));
    CHECK(couloir_last_driver_code() == -1 && stats_of(pool).live_bytes == 0);
    for (int i = 0; i < 2; i++) OK(couloir_keyed_acquire_with(keyed, "w", 1, KIB, 0, NULL, load, &answer, &info));
    CHECK(answer == 1 && info.count == 2 && ((char *)info.addr)[KIB - 1] == 5);
    OK(couloir_keyed_destroy(keyed));
}

static void what_outlives_its_pool_hands_out_no_address(void) {
    couloir_pool doomed = open_pool(COULOIR_BACKEND_HOST, 0);
    couloir_arena arena;
    couloir_keyed keyed;
    couloir_key_info info;
    void *addr;
    OK(couloir_arena_create(doomed, NULL, &arena));
    OK(couloir_arena_allocate(arena, 1, 0, &addr));
    OK(couloir_keyed_create(doomed, &keyed));
    OK(couloir_keyed_acquire(keyed, "w", 1, 1, 0, NULL, &info));
    OK(couloir_pool_destroy(doomed));
    GIVES(COULOIR_CLOSED, couloir_arena_allocate(arena, 1, 0, &addr));
    GIVES(COULOIR_CLOSED, couloir_keyed_get(keyed, "w", 1, &info));
    OK(couloir_arena_destroy(arena));
    OK(couloir_keyed_destroy(keyed));
}

static bool file_has(const char *path, const char *text) {
    char contents[4096];
    FILE *file = fopen(path, "rb");
    CHECK(file);
    size_t len = fread(contents, 1, sizeof contents, file);
    fclose(file);
    return memmem(contents, len, text, strlen(text));
}

static void traces_and_snapshots_are_written(void) {
    char path[] = "recording-XXXXXX";
    close(mkstemp(path));
    OK(couloir_pool_record(pool, path));
    void *block = allocate(pool, 12345, NULL);
    OK(couloir_pool_mark_step(pool));
    OK(couloir_pool_stop_recording(pool));
    CHECK(file_has(path, "12345") && file_has(path, "step"));
    OK(couloir_pool_write_snapshot(pool, path));
    CHECK(file_has(path, "active_allocated"));
    unlink(path);
    GIVES(COULOIR_DRIVER_ERROR, couloir_pool_record(pool, "no/such/directory"));
    SAYS("no/such/directory");
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_pool_write_snapshot(pool, NULL));
    OK(couloir_pool_free(pool, block));
}

int main(void) {
    pool = open_pool(COULOIR_BACKEND_HOST, 0);
    RUN(an_arena_rewinds_to_a_mark_and_keeps_its_quota);
    RUN(a_key_is_counted_and_never_too_small);
    RUN(a_key_is_loaded_once_and_a_failed_load_leaves_nothing);
    RUN(what_outlives_its_pool_hands_out_no_address);
    RUN(traces_and_snapshots_are_written);
    OK(couloir_pool_destroy(pool));
}
