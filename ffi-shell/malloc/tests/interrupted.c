// A signal handler forks in the middle of the allocator, and a thread that has been cancelled goes on allocating.
#include <signal.h>
#include <sys/time.h>

#include "check.h"

static volatile sig_atomic_t forks, is_child;

static void fork_now(int signal) {
    (void)signal;
    pid_t child = fork();
    // The child goes back into the call that was interrupted.
    if ((is_child = child == 0)) return;
    check_child(child);
    forks++;
    setitimer(ITIMER_PROF, &(struct itimerval){.it_value.tv_usec = 100}, NULL);
}

static void *grow_while_cancelled(void *block) {
    pthread_cancel(pthread_self());
    for (size_t size = MIB; size <= 64 * MIB; size *= 2) {
        CHECK((block = realloc(block, size)) && malloc(size));
        memset(block, 1, size);
        free(calloc(1, size));
    }
    malloc_trim(0);
    return NULL;
}

int main(void) {
    check_served("malloc");
    static void *blocks[2000];
    signal(SIGPROF, fork_now);
    setitimer(ITIMER_PROF, &(struct itimerval){.it_value.tv_usec = 100}, NULL);
    while (forks < 100 && !is_child) {
        for (size_t i = 0; i < COUNT(blocks); i++) CHECK(blocks[i] = malloc(i % 50 ? 1000 : 100 * KIB));
        for (size_t i = 0; i < COUNT(blocks); i++) free(blocks[i]);
    }
    signal(SIGPROF, SIG_IGN);
    churn(1);
    if (is_child) _exit(0);

    // glibc skips its locks at a fork only until there has been a second thread.
    CHECK(join(start(grow_while_cancelled, NULL)) != PTHREAD_CANCELED);
}
