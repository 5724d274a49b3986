// A filter that kills the process for any call that glibc's allocator and jemalloc do without, apart from reading at an offset.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "check.h"

#define ALLOW(call) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)

static void confine(void) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        ALLOW(brk), ALLOW(mmap), ALLOW(munmap), ALLOW(mremap), ALLOW(mprotect), ALLOW(madvise), ALLOW(futex),
        ALLOW(openat), ALLOW(read), ALLOW(pread64), ALLOW(write), ALLOW(close), ALLOW(clock_gettime), ALLOW(exit_group),
#ifdef SYS_open
        ALLOW(open),
#endif
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    struct sock_fprog program = {COUNT(code), code};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
}

static void *idle(void *has_worked) {
    churn(1);
    pthread_barrier_wait(has_worked);
    for (;;) pause();
    return NULL;
}

int main(void) {
    check_served("malloc");
    pthread_barrier_t has_worked;
    pthread_barrier_init(&has_worked, NULL, 2);
    start(idle, &has_worked);
    pthread_barrier_wait(&has_worked);
    confine();

    for (size_t i = 0; i < 16 * KIB; i++) filled(KIB, i);
    for (size_t size = MIB; size <= 512 * MIB; size *= 8) {
        free(filled(size < 64 * MIB ? size : 1, 1));
        char *block = calloc(1, size);
        CHECK(block && zeroed(block, MIB));
        fill(block, MIB, 2);
        // A neighbour keeps it from growing where it is.
        CHECK(malloc(size) && (block = realloc(block, 3 * size)) && holds(block, MIB, 2));
        free(block);
    }
    malloc_trim(0);
    CHECK(mallinfo2().arena > 0);
    _exit(0);
}
