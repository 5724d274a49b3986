// Shared by the tests, in C and C++.
#pragma once
#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))

static inline void fail(const char *file, int line, const char *what) {
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, what);
    _exit(1);
}

// The loader only warns of a preload that it cannot use, and the test would then pass on glibc.
static inline void check_served(const char *symbol) {
    const char *library = getenv("EXPECTED_MALLOC");
    CHECK(library);
    void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD), *wanted = NULL, *found = NULL;
    Dl_info info;
    CHECK(handle && dlinfo(handle, RTLD_DI_LINKMAP, &wanted) == 0);
    CHECK(dladdr1(dlsym(RTLD_DEFAULT, symbol), &info, &found, RTLD_DL_LINKMAP));
    if (found != wanted) {
        fprintf(stderr, "%s comes from %s, not %s\n", symbol, info.dli_fname, library);
        _exit(1);
    }
}

static inline uint64_t next(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return *state >> 33;
}

// The bytes vary along the block, so that a copy from the wrong offset shows.
static inline unsigned char byte_at(size_t i, uint64_t seed) { return (unsigned char)(seed + i + (i >> 8) * 7 + (i >> 16)); }

static inline void fill(void *block, size_t size, uint64_t seed) {
    for (size_t i = 0; i < size; i++) ((unsigned char *)block)[i] = byte_at(i, seed);
}

static inline int holds(const void *block, size_t size, uint64_t seed) {
    unsigned char wrong = 0;
    for (size_t i = 0; i < size; i++) wrong |= ((const unsigned char *)block)[i] ^ byte_at(i, seed);
    return !wrong;
}

static inline int zeroed(const void *block, size_t size) {
    const char *bytes = (const char *)block;
    return size == 0 || (bytes[0] == 0 && memcmp(bytes, bytes + 1, size - 1) == 0);
}

static inline int aligned(const void *block, size_t alignment) { return block && (uintptr_t)block % alignment == 0; }

static inline void *filled(size_t size, uint64_t seed) {
    void *block = malloc(size);
    CHECK(block);
    fill(block, size, seed);
    return block;
}

// Allocates, checks and frees blocks of up to 256 KiB, most of them small.
static inline void churn(uint64_t seed) {
    void *blocks[24];
    size_t sizes[24];
    for (size_t i = 0; i < 24; i++) {
        sizes[i] = next(&seed) % (i ? (size_t)16 << i % 10 : 256 * KIB);
        blocks[i] = filled(sizes[i], i);
    }
    for (size_t i = 0; i < 24; i++) {
        CHECK(holds(blocks[i], sizes[i], i));
        free(blocks[i]);
    }
}

static inline pthread_t start(void *(*run)(void *), void *argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, run, argument) == 0);
    return thread;
}

static inline void *join(pthread_t thread) {
    void *result;
    CHECK(pthread_join(thread, &result) == 0);
    return result;
}

static inline void *churn_until(void *stop) {
    uint64_t seed = (uintptr_t)&stop;
    do churn(seed++);
    while (!__atomic_load_n((int *)stop, __ATOMIC_RELAXED));
    return NULL;
}

static inline void check_child(pid_t child) {
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

static inline size_t resident(pid_t process) {
    char path[64];
    size_t pages;
    snprintf(path, sizeof path, "/proc/%d/statm", process);
    FILE *file = fopen(path, "r");
    CHECK(file && fscanf(file, "%*s %zu", &pages) == 1);
    fclose(file);
    return pages * (size_t)getpagesize();
}
