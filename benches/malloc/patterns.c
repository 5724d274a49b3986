// The usual patterns of allocation. usage: patterns NAME SCALE
// Each prints a sum of what it read back, which depends on neither the allocator nor the scheduler.
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static double scale;
static _Atomic uint64_t total;
static pthread_barrier_t barrier;

static size_t scaled(size_t count) { return 1 + (size_t)(count * scale); }

static uint64_t next(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return *state >> 33;
}

// From `least` up, each of `doublings` doublings being equally likely.
static size_t any_size(uint64_t *state, size_t least, unsigned doublings) {
    size_t base = least << next(state) % doublings;
    return base + next(state) % base;
}

static void *need(void *block) {
    if (!block) abort();
    return block;
}

// Written whole, since untouched memory would cost neither faults nor resident pages.
static void *make(size_t size) {
    size_t *block = memset(need(malloc(size)), (int)size, size);
    *block = size;
    return block;
}

static uint64_t drop(void *block) {
    if (!block) return 0;
    size_t size = *(size_t *)block;
    uint64_t sum = size + ((unsigned char *)block)[size - 1];
    free(block);
    return sum;
}

// Sessions move between workers, which replace the blocks that others made.
enum { WORKERS = 4, SESSION = 40000 };
static void *sessions[WORKERS][SESSION];

static void server(size_t id) {
    uint64_t state = id, sum = 0;
    for (size_t round = 0, rounds = scaled(30); round < rounds; round++) {
        void **blocks = sessions[(id + round) % WORKERS];
        for (int i = 0; i < SESSION; i++) {
            void **slot = &blocks[next(&state) % SESSION];
            sum += drop(*slot);
            *slot = make(any_size(&state, 16, 6));
        }
        pthread_barrier_wait(&barrier);
    }
    for (int i = 0; i < SESSION; i++) sum += drop(sessions[id][i]);
    total += sum;
}

// One thread fills a batch while the other frees the last.
enum { BATCH = 20000 };
static void *batches[2][BATCH];

static void producer(size_t id) {
    uint64_t state = 1, sum = 0;
    for (size_t round = 0, rounds = scaled(300); round < rounds; round++) {
        void **batch = batches[round % 2];
        if (id == 0)
            for (int i = 0; i < BATCH; i++) batch[i] = make(any_size(&state, 16, 5));
        pthread_barrier_wait(&barrier);
        if (id == 1)
            for (int i = 0; i < BATCH; i++) sum += drop(batch[i]);
    }
    total += sum;
}

// Each task has a thread of its own, and leaves a result that outlives it.
static void *task(void *seed) {
    uint64_t state = (uintptr_t)seed, sum = 0;
    void *blocks[500];
    for (int i = 0; i < 500; i++) blocks[i] = make(any_size(&state, 16, 8));
    for (int i = 1; i < 500; i++) sum += drop(blocks[i]);
    total += sum;
    return blocks[0];
}

static void spawner(size_t id) {
    void *results[1000] = {0};
    for (size_t i = 0, tasks = scaled(2000); i < tasks; i++) {
        pthread_t thread;
        total += drop(results[i % 1000]);
        if (pthread_create(&thread, NULL, task, (void *)(2 * i + id)) || pthread_join(thread, &results[i % 1000])) abort();
    }
    for (int i = 0; i < 1000; i++) total += drop(results[i]);
}

static void buffers(size_t id) {
    uint64_t state = id;
    void *blocks[48] = {0};
    for (size_t i = 0, steps = scaled(5000); i < steps; i++) {
        void **slot = &blocks[next(&state) % 48];
        total += drop(*slot);
        *slot = make(any_size(&state, 64 << 10, 6));
    }
    for (int i = 0; i < 48; i++) total += drop(blocks[i]);
}

// Vectors grow side by side by a half at a time, to between 256 bytes and 16 MiB.
static void growth(size_t id) {
    uint64_t state = id, sum = 0;
    struct { unsigned char *bytes; size_t size, goal; } vectors[128] = {0}, *vector;
    for (size_t i = 0, steps = scaled(40000); i < steps; i++) {
        vector = &vectors[next(&state) % 128];
        if (vector->size == vector->goal) {
            free(vector->bytes);
            vector->bytes = NULL, vector->size = 0, vector->goal = any_size(&state, 256, 16);
        }
        size_t size = vector->size + vector->size / 2 + 16;
        if (size > vector->goal) size = vector->goal;
        vector->bytes = need(realloc(vector->bytes, size));
        memset(vector->bytes + vector->size, (int)i, size - vector->size);
        sum += vector->bytes[next(&state) % size];
        vector->size = size;
    }
    for (int i = 0; i < 128; i++) free(vectors[i].bytes);
    total += sum;
}

// Adds up picoseconds for one call of `step`. It runs for a set time, since allocators differ a hundredfold.
static inline void time_steps(void (*step)(uint64_t *, void **)) {
    struct timespec from, to;
    double seconds, steps = 0;
    uint64_t state = 1;
    void *blocks[16] = {0};
    step(&state, blocks);
    pthread_barrier_wait(&barrier);
    clock_gettime(CLOCK_MONOTONIC, &from);
    do {
        for (int i = 0; i < 1000; i++) step(&state, blocks);
        steps += 1000;
        clock_gettime(CLOCK_MONOTONIC, &to);
        seconds = to.tv_sec - from.tv_sec + (to.tv_nsec - from.tv_nsec) / 1e9;
    } while (seconds < 0.2 * scale);
    total += (uint64_t)(seconds * 1e12 / steps);
}

#define TIMED(name, statement)                                   \
    static void name##_step(uint64_t *state, void **blocks) {    \
        (void)state, (void)blocks;                               \
        statement;                                               \
    }                                                            \
    static void name(size_t id) { (void)id, time_steps(name##_step); }
#define REPLACE(allocation) void **slot = &blocks[next(state) % 16]; free(*slot); *slot = need(allocation)

TIMED(pair, free(need(malloc(128 << 10))))
TIMED(large, free(need(malloc(1 << 20))))
TIMED(large_mixed, REPLACE(malloc(any_size(state, 512 << 10, 3))))
TIMED(aligned, free(need(aligned_alloc(4096, 32 << 10))))
TIMED(aligned_mixed, REPLACE(aligned_alloc(4096, any_size(state, 1, 6) << 12)))
TIMED(append, *blocks = need(realloc(*blocks, 16 + ++*state % (256 << 10) * 16)))

static const struct pattern {
    const char *name;
    size_t threads;
    void (*run)(size_t);
} patterns[] = {{"server", WORKERS, server}, {"producer", 2, producer}, {"threads", 2, spawner}, {"buffers", 2, buffers},
                {"growth", 1, growth},       {"pair1", 1, pair},        {"pair2", 2, pair},
                {"large", 1, large},         {"large_mixed", 1, large_mixed}, {"aligned", 1, aligned},
                {"aligned_mixed", 1, aligned_mixed}, {"append", 1, append}},
  *chosen;

static void *enter(void *id) { return chosen->run((size_t)id), NULL; }

int main(int argc, char **argv) {
    for (size_t i = 0; argc == 3 && i < sizeof patterns / sizeof *patterns; i++)
        if (strcmp(argv[1], patterns[i].name) == 0) chosen = &patterns[i];
    if (!chosen) return fputs("usage: patterns NAME SCALE\n", stderr), 2;
    scale = atof(argv[2]);
    pthread_t threads[WORKERS];
    pthread_barrier_init(&barrier, NULL, chosen->threads);
    for (size_t i = 1; i < chosen->threads; i++)
        if (pthread_create(&threads[i], NULL, enter, (void *)i)) abort();
    chosen->run(0);
    for (size_t i = 1; i < chosen->threads; i++) pthread_join(threads[i], NULL);
    printf("%llu\n", (unsigned long long)total);
}
