// Programs for the profile of the preloaded malloc. usage: holders MODE
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
// Over 3,600 samples, so that a tenth is six standard deviations.
#define HELD (2048 * MIB)
#define HOLDER __attribute__((noipa)) static

static void *volatile last;
static atomic_bool is_over;

HOLDER void small(void) { for (size_t i = 0; i < HELD / 16384; i++) assert((last = malloc(16384))); }
HOLDER void zeroed(void) { for (size_t i = 0; i < HELD / (256 << 10); i++) assert((last = calloc(256, 1024))); }
HOLDER void aligned(void) { for (size_t i = 0; i < HELD / MIB; i++) assert((last = aligned_alloc(1 << 16, MIB))); }
HOLDER void grown(void) {
    void *block = NULL;
    for (size_t size = 64; size <= HELD; size *= 2) assert((last = block = realloc(block, size)));
}
HOLDER void freed(void) {
    for (size_t size = 48; size < 4 * MIB; size *= 3)
        for (size_t i = 0; i < 64 * MIB / size; i++) free(last = malloc(size));
}
HOLDER void parent(void) { assert((last = malloc(64 * MIB))); }
HOLDER void child(void) { assert((last = malloc(32 * MIB))); }
HOLDER void hoard(void) { while ((last = malloc(100))) {} }

static void *churn(void *unused) {
    while (!is_over) free(last = malloc(300 << 10));
    return unused;
}

static void *churn_until_cancelled(void *unused) {
    pthread_cancel(pthread_self());
    hoard();
    is_over = 1;
    pthread_testcancel();
    return unused;
}

static void wait_for(pid_t id) {
    int status;
    assert(waitpid(id, &status, 0) == id && status == 0);
}

int main(int count, char **arguments) {
    const char *mode = arguments[count - 1];
    pthread_t threads[3];
    pid_t id;
    if (!strcmp(mode, "sizes")) {
        freed(), small(), zeroed(), aligned(), grown();
    } else if (!strcmp(mode, "call")) {
        int (*write_profile)(const char *) = dlsym(RTLD_DEFAULT, "couloir_malloc_write_profile");
        parent();
        int error = write_profile("call.pb");
        assert(write_profile(NULL) == EINVAL && write_profile("absent/call.pb") == (error ? error : ENOENT));
        return error;
    } else if (!strcmp(mode, "family")) {
        parent();
        assert(chdir("/") == 0);
        closefrom(3);
        if (!(id = fork())) return child(), 0;
        wait_for(id);
        if (!(id = fork())) return execl("/proc/self/exe", "holders", "child", NULL);
        wait_for(id);
    } else if (!strcmp(mode, "child")) {
        child();
    } else if (!strcmp(mode, "limit")) {
        hoard();
        for (int i = 0; i < 100000; i++) assert(!malloc(MIB));
    } else if (!strcmp(mode, "cancelled")) {
        assert(!pthread_create(threads, NULL, churn_until_cancelled, NULL) && !pthread_join(threads[0], NULL) && is_over);
    } else if (!strcmp(mode, "forks")) {
        for (int i = 0; i < 3; i++) assert(!pthread_create(threads + i, NULL, churn, NULL));
        for (int i = 0; i < 100; i++) {
            if (!(id = fork())) child(), _exit(0);
            wait_for(id);
        }
        is_over = 1;
        for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
    } else {
        return 2;
    }
}
