/* A pool from C: on an Ascend device if there is one, and otherwise on the host.
 *
 *     cc pool.c $(pkg-config --cflags --libs couloir) */
#include <couloir.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define MIB ((uint64_t)1 << 20)

static void check(couloir_status status) {
    if (status == COULOIR_OK) return;
    fprintf(stderr, "%s: %s\n", couloir_status_name(status), couloir_last_error());
    exit(1);
}

int main(void) {
    couloir_config config = COULOIR_INIT(couloir_config);
    config.limit = 66 * MIB;
    couloir_pool pool;
    check(couloir_pool_open(&config, &pool));

    /* Fill the pool, then free every other block: half is free, in pieces of 8 MiB. */
    void *blocks[8], *large;
    for (int i = 0; i < 8; i++) check(couloir_pool_allocate(pool, 8 * MIB, 0, NULL, &blocks[i]));
    for (int i = 0; i < 8; i += 2) check(couloir_pool_free(pool, blocks[i]));

    /* This fits all the same, because the idle pages move under it. */
    check(couloir_pool_allocate(pool, 24 * MIB, 0, NULL, &large));
    couloir_stats stats = COULOIR_INIT(couloir_stats);
    check(couloir_pool_stats(pool, &stats));
    printf("live %" PRIu64 " MiB, held %" PRIu64 " MiB, moved %" PRIu64 " MiB\n", stats.live_bytes / MIB,
           stats.held_bytes / MIB, stats.moved_bytes / MIB);

    if (couloir_pool_allocate(pool, 24 * MIB, 0, NULL, &large) == COULOIR_OUT_OF_MEMORY) puts(couloir_last_error());
    check(couloir_pool_destroy(pool));
}
