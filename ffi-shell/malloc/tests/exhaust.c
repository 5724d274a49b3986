// Runs out of addresses under `ulimit -v`, and recovers.
#include <sys/resource.h>

#include "check.h"

int main(void) {
    check_served("malloc");
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur <= 1024 * MIB);
    static const size_t sizes[] = {MIB, 200, 16 * MIB, 20000, MIB};
    void *kept = filled(1000, 1);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        void **last = NULL, **block, *out;
        size_t total = 0;
        for (; errno = 0, (block = malloc(sizes[i])); total += sizes[i]) *block = last, last = block;
        CHECK(errno == ENOMEM);
        // What one size freed serves the next.
        CHECK(total > limit.rlim_cur / 2);
        CHECK((errno = 0, !calloc(64, MIB)) && errno == ENOMEM);
        CHECK((errno = 0, !realloc(kept, 64 * MIB)) && errno == ENOMEM && holds(kept, 1000, 1));
        CHECK(posix_memalign(&out, 4096, 64 * MIB) == ENOMEM);
        errno = EDOM;
        while ((block = last)) last = *block, free(block);
        CHECK(errno == EDOM);
        churn(i);
    }
}
