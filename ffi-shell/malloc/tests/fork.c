// Forks while other threads allocate. With an argument, fork handlers allocate too.
#include "check.h"

static int handled, stop;

static void handler(void) {
    churn((uint64_t)handled++);
    free(malloc(40 * MIB));
}

// Registered ahead of the allocator's handlers, so these run between its own, as a linked library's may.
static void preinit(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "early") == 0) CHECK(pthread_atfork(handler, handler, handler) == 0);
}
__attribute__((section(".preinit_array"), used)) static void (*const run_first)(int, char **) = preinit;

static void *allocate(void *unused) { return (void)unused, filled(3000, 5); }

static void *churn_large(void *unused) {
    for (uint64_t seed = 1; !__atomic_load_n(&stop, __ATOMIC_RELAXED);) {
        free(malloc(next(&seed) % (8 * MIB)));
        free(join(start(allocate, NULL)));
    }
    return unused;
}

// Any handler that allocates then makes this thread's first allocation.
static void *fork_at_once(void *unused) {
    pid_t child = fork();
    if (child == 0) _exit(0);
    check_child(child);
    return unused;
}

int main(int argc, char **argv) {
    check_served("malloc");
    join(start(fork_at_once, NULL));
    handled = 0;
    if (argc > 1 && strcmp(argv[1], "late") == 0) CHECK(pthread_atfork(handler, handler, handler) == 0);
    pthread_t threads[] = {start(churn_until, &stop), start(churn_until, &stop), start(churn_large, NULL)};
    for (int i = 0; i < 100; i++) {
        void *block = join(start(allocate, NULL));
        pid_t child = fork();
        CHECK(handled == (argc > 1 ? 2 * (i + 1) : 0));
        if (child == 0) {
            CHECK(holds(block, 3000, 5));
            memset(block, 0, 3000);
            free(block);
            free(filled(3 * MIB, 1));
            stop = 1;
            join(start(churn_until, &stop));
            malloc_trim(0);
            if (i % 10 == 0 && (child = fork())) check_child(child);
            churn(1);
            _exit(0);
        }
        check_child(child);
        CHECK(holds(block, 3000, 5));
        free(block);
    }
    __atomic_store_n(&stop, 1, __ATOMIC_RELAXED);
    for (size_t i = 0; i < COUNT(threads); i++) join(threads[i]);
}
