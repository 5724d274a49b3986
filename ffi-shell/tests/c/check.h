/* The harness of the C and C++ tests. */
#ifndef CHECK_H
#define CHECK_H

#include <couloir.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)

static inline void fail(const char *file, int line, const char *what, const char *found) {
    fprintf(stderr, "%s:%d: %s: %s\n", file, line, what, found);
#ifndef COULOIR_NO_STD
    fprintf(stderr, "the last error was: %s\n", couloir_last_error());
#endif
    abort();
}

static inline void expect(const char *file, int line, const char *call, couloir_status got, couloir_status wanted) {
    if (got != wanted) fail(file, line, call, couloir_status_name(got));
}

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition, "false"))
#define GIVES(status, call) expect(__FILE__, __LINE__, #call, (call), (status))
#define OK(call) GIVES(COULOIR_OK, call)
#define SAYS(text) CHECK(strstr(couloir_last_error(), (text)))
#define RUN(test) (printf("%s\n", #test), fflush(stdout), test())

#ifndef COULOIR_NO_STD
static inline couloir_pool open_pool(couloir_backend_kind backend, uint64_t limit) {
    couloir_config config = COULOIR_INIT(couloir_config);
    config.backend = backend;
    config.limit = limit;
    couloir_pool pool;
    OK(couloir_pool_open(&config, &pool));
    return pool;
}

static inline couloir_stats stats_of(couloir_pool pool) {
    couloir_stats stats = COULOIR_INIT(couloir_stats);
    OK(couloir_pool_stats(pool, &stats));
    return stats;
}

static inline void *allocate(couloir_pool pool, uint64_t size, const couloir_stream *stream) {
    void *addr;
    OK(couloir_pool_allocate(pool, size, 0, stream, &addr));
    return addr;
}
#endif

#endif
