/* The fixed-range calls. It uses no C library, so that it also runs on bare metal; it exits with the number of the
 * test that failed. */
#include <couloir.h>

#define CHECK(condition) \
    if (!(condition)) return false

enum { BLOCKS = 500, RANGES = 9 };
static unsigned char buffer[COULOIR_PLACER_BYTES(BLOCKS, RANGES) + 2];

static bool blocks_are_placed_and_merge_again(void) {
    couloir_placer placer;
    couloir_placer_usage usage;
    uint64_t first, second;
    CHECK(!couloir_placer_create(buffer, sizeof buffer, 512, BLOCKS, 1, &placer));
    CHECK(!couloir_placer_add_range(placer, 0, 64ull << 30));
    CHECK(!couloir_placer_allocate(placer, 1, 0, &first) && first == 0);
    CHECK(!couloir_placer_allocate(placer, 5ull << 30, 4096, &second) && second == 4096);
    CHECK(!couloir_placer_resize(placer, first, 4096));
    CHECK(couloir_placer_resize(placer, first, 4097) == COULOIR_NO_ROOM);
    CHECK(couloir_placer_free(placer, second + 512) == COULOIR_BAD_ADDRESS);
    CHECK(!couloir_placer_free(placer, first) && !couloir_placer_free(placer, second));
    CHECK(couloir_placer_free(placer, first) == COULOIR_BAD_ADDRESS);
    CHECK(!couloir_placer_stats(placer, &usage) && usage.used == 0 && usage.largest_available == 64ull << 30);
    CHECK(usage.peak_used == (5ull << 30) + 4096);
    return !couloir_placer_destroy(placer);
}

/* The worst case: a hole beside every block, in a buffer that is misaligned. */
static bool fits(uint32_t blocks, uint32_t ranges) {
    const size_t len = COULOIR_PLACER_BYTES(blocks, ranges);
    couloir_placer placer;
    buffer[0] = buffer[len + 1] = 0xA5;
    CHECK(!couloir_placer_create(buffer + 1, len, 1, blocks, ranges, &placer));
    for (uint64_t i = 0; i < ranges; i++) CHECK(!couloir_placer_add_range(placer, i << 32 | 1, 1 << 20));
    for (uint64_t i = 0, addr; i < blocks; i++) CHECK(!couloir_placer_allocate(placer, 1, 64, &addr));
    CHECK(!couloir_placer_check(placer) && !couloir_placer_destroy(placer));
    return buffer[0] == 0xA5 && buffer[len + 1] == 0xA5;
}

static bool the_stated_buffer_is_enough(void) {
    for (uint32_t blocks = 0; blocks <= BLOCKS; blocks += 1 + blocks / 8)
        for (uint32_t ranges = 1; ranges <= RANGES; ranges += 4) CHECK(fits(blocks, ranges));
    return fits(0, 129);
}

static bool a_short_buffer_is_refused(void) {
    couloir_placer placer;
    for (size_t len = 0; len < 2048; len += 7)
        CHECK(couloir_placer_create(buffer, len, 1, BLOCKS, 1, &placer) == COULOIR_TABLES_FULL && !placer.id);
    CHECK(couloir_placer_create(buffer, sizeof buffer, 1, UINT32_MAX, 1, &placer) == COULOIR_TABLES_FULL);
    CHECK(couloir_placer_create(buffer, sizeof buffer, 3, 1, 1, &placer) == COULOIR_INVALID_ARGUMENT);
    return couloir_placer_create(NULL, sizeof buffer, 1, 1, 1, &placer) == COULOIR_INVALID_ARGUMENT;
}

static bool null_and_stale_handles_are_errors(void) {
    couloir_placer null = {0}, stale, successor;
    CHECK(!couloir_placer_create(buffer, sizeof buffer, 1, 1, 1, &stale) && !couloir_placer_destroy(stale));
    CHECK(!couloir_placer_create(buffer, sizeof buffer, 1, 1, 1, &successor));
    CHECK(couloir_placer_add_range(stale, 0, 1) == COULOIR_BAD_HANDLE);
    CHECK(couloir_placer_destroy(stale) == COULOIR_BAD_HANDLE && couloir_placer_destroy(null) == COULOIR_BAD_HANDLE);
    return !couloir_placer_destroy(successor);
}

static void count_entry(void *counts, const couloir_entry *entry) { ((int *)counts)[entry->kind]++; }

static bool blocks_and_retired_ranges_outlive_a_restart(void) {
    static unsigned char list[COULOIR_INVENTORY_BYTES(5, 0)];
    couloir_placer placer;
    couloir_placer_usage usage;
    uint64_t first, second, third;
    size_t len;
    CHECK(!couloir_placer_create(buffer, COULOIR_PLACER_BYTES(3, 3), 512, 3, 3, &placer));
    CHECK(!couloir_placer_add_range(placer, 0, 8192));
    CHECK(!couloir_placer_allocate(placer, 2048, 0, &first) && !couloir_placer_allocate(placer, 1024, 0, &second));
    CHECK(!couloir_placer_retire_range(placer, first + 600, 1) && !couloir_placer_retire_range(placer, 4096, 4096));
    CHECK(couloir_placer_retire_range(placer, 8192, 1) == COULOIR_BAD_ADDRESS);
    CHECK(couloir_placer_save(placer, NULL, 0, &len) == COULOIR_OUT_OF_BOUNDS && len == sizeof list);
    CHECK(!couloir_placer_save(placer, list, sizeof list, &len) && len == sizeof list);
    CHECK(couloir_placer_restore(placer, list, len) == COULOIR_WRONG_STATE && !couloir_placer_destroy(placer));

    int counts[4] = {0};
    CHECK(!couloir_inventory_walk(list, len, count_entry, counts));
    CHECK(counts[COULOIR_ENTRY_REGION] == 1 && counts[COULOIR_ENTRY_BLOCK] == 2 && counts[COULOIR_ENTRY_RETIRED] == 2);
    CHECK(!couloir_placer_create(buffer, COULOIR_PLACER_BYTES(3, 3), 512, 3, 3, &placer));
    CHECK(couloir_placer_restore(placer, list, len - 1) == COULOIR_BAD_INVENTORY);
    CHECK(!couloir_placer_restore(placer, list, len) && !couloir_placer_stats(placer, &usage));
    CHECK(usage.used == 3072 && usage.retired == 4096 && usage.retiring == 512);
    CHECK(!couloir_placer_free(placer, first) && !couloir_placer_stats(placer, &usage));
    CHECK(usage.retired == 4608 && usage.retiring == 0 && usage.largest_available == 1024);
    CHECK(couloir_placer_allocate(placer, 1025, 0, &third) == COULOIR_NO_ROOM);
    return !couloir_placer_free(placer, second) && !couloir_placer_check(placer) && !couloir_placer_destroy(placer);
}

int main(void) {
    if (!blocks_are_placed_and_merge_again()) return 1;
    if (!the_stated_buffer_is_enough()) return 2;
    if (!a_short_buffer_is_refused()) return 3;
    if (!null_and_stale_handles_are_errors()) return 4;
    if (!blocks_and_retired_ranges_outlive_a_restart()) return 5;
    return 0;
}
