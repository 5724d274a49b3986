// Threads take each other's blocks from shared slots, and check, resize or replace them. usage: stress [SEED]
#include "check.h"

enum { SLOTS = 2048, STEPS = 60000 };
static struct slot {
    pthread_mutex_t lock;
    void *block;
    size_t size;
    uint64_t tag;
} slots[SLOTS];

static void *run(void *seed) {
    uint64_t state = (uintptr_t)seed;
    for (int step = 0; step < STEPS; step++) {
        struct slot *slot = &slots[next(&state) % SLOTS];
        size_t bits = next(&state) % 64 ? 4 + next(&state) % 10 : 14 + next(&state) % 9;
        size_t size = 1 + next(&state) % ((size_t)1 << bits), alignment = (size_t)8 << next(&state) % 12;
        uint64_t action = next(&state) % 5;
        pthread_mutex_lock(&slot->lock);
        CHECK(holds(slot->block, slot->size, slot->tag));
        if (action < 2) {
            CHECK((slot->block = realloc(slot->block, size)));
            CHECK(holds(slot->block, size < slot->size ? size : slot->size, slot->tag));
        } else {
            free(slot->block);
            slot->block = action == 2 ? malloc(size) : action == 3 ? calloc(1, size) : memalign(alignment, size);
            CHECK(aligned(slot->block, action == 4 ? alignment : 8));
            CHECK(action != 3 || zeroed(slot->block, size));
        }
        CHECK((slot->size = malloc_usable_size(slot->block)) >= size);
        fill(slot->block, slot->size, slot->tag = next(&state));
        pthread_mutex_unlock(&slot->lock);
        if (next(&state) % 5000 == 0) malloc_trim(0);
    }
    return NULL;
}

int main(int argc, char **argv) {
    check_served("malloc");
    uintptr_t seed = argc > 1 ? strtoull(argv[1], NULL, 0) * 8 : 0;
    for (size_t i = 0; i < SLOTS; i++) pthread_mutex_init(&slots[i].lock, NULL);
    // The second generation inherits the blocks of threads that have ended.
    for (int generation = 0; generation < 2; generation++) {
        pthread_t threads[4];
        for (size_t i = 0; i < 4; i++) threads[i] = start(run, (void *)seed++);
        for (size_t i = 0; i < 4; i++) join(threads[i]);
    }
    for (size_t i = 0; i < SLOTS; i++) {
        CHECK(holds(slots[i].block, slots[i].size, slots[i].tag));
        free(slots[i].block);
    }
}
