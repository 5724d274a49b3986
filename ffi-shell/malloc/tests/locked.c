// Under mlockall the allocator works, and does not fill the machine.
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "check.h"

#define MOST (256 * MIB)

static int is_locked(const char *byte) {
    return msync((void *)((uintptr_t)byte & -(uintptr_t)getpagesize()), 1, MS_INVALIDATE) != 0 && errno == EBUSY;
}

// Moving a block's pages would unlock its neighbours'.
static void check_blocks_stay_locked(void) {
    char *blocks[4];
    for (size_t i = 0; i < COUNT(blocks); i++) blocks[i] = filled(16 * MIB, i);
    CHECK((blocks[1] = realloc(blocks[1], 24 * MIB)) && holds(blocks[1], 16 * MIB, 1));
    free(blocks[2]);
    blocks[2] = filled(40 * MIB, 2);
    for (size_t i = 0; i < COUNT(blocks); i++)
        for (size_t at = 0; at < 16 * MIB; at += MIB) CHECK(is_locked(blocks[i] + at));
    for (size_t i = 0; i < COUNT(blocks); i++) free(blocks[i]);
}

static void locked(void) {
    struct rlimit limit;
    churn(1);
    CHECK(getrlimit(RLIMIT_MEMLOCK, &limit) == 0);
    limit.rlim_cur = limit.rlim_max;
    CHECK(setrlimit(RLIMIT_MEMLOCK, &limit) == 0);
    // The limit counts reserved addresses too, so the test needs it lifted.
    size_t size = (size_t)1 << 36;
    void *probe = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
    if (probe == MAP_FAILED) {
        CHECK(errno == EAGAIN || errno == EPERM);
        fputs("NOT RUN: mlockall needs CAP_IPC_LOCK or `ulimit -l unlimited`.\n", stderr);
        return;
    }
    CHECK(munmap(probe, size) == 0 && mlockall(MCL_CURRENT | MCL_FUTURE) == 0);
    int stop = 1;
    join(start(churn_until, &stop));
    for (size = 64; size <= 16 * MIB; size *= 4) {
        void *block = filled(size, 1);
        // Locked pages refuse MADV_DONTNEED, which sets errno and leaves them dirty.
        errno = EDOM;
        free(block);
        CHECK(errno == EDOM);
        malloc_trim(0);
        CHECK((block = calloc(1, size)) && zeroed(block, size));
        free(block);
    }
    check_blocks_stay_locked();
    CHECK(resident(getpid()) < MOST);
}

int main(void) {
    check_served("malloc");
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) locked(), _exit(0);
    // Watched from outside, since one call could lock everything.
    int status = -1;
    for (; waitpid(child, &status, WNOHANG) == 0; usleep(1000))
        if (resident(child) > MOST) {
            kill(child, SIGKILL);
            fail(__FILE__, __LINE__, "too much memory is locked");
        }
    CHECK(status == 0);
}
