// Forks while one thread allocates under a stream's lock, and another waits for that under the lock of all streams.
#include "check.h"

static int stop;

static void *flush_all(void *unused) {
    while (!__atomic_load_n(&stop, __ATOMIC_RELAXED)) fflush(NULL), usleep(100);
    return unused;
}

static void *read_lines(void *file) {
    while (!__atomic_load_n(&stop, __ATOMIC_RELAXED)) {
        char *line = NULL;
        size_t size = 0;
        rewind(file);
        CHECK(getline(&line, &size, file) == MIB);
        free(line);
        usleep(100);
    }
    return NULL;
}

static void *open_one(void *unused) { return fclose(tmpfile()), unused; }

static void fork_and_use_streams(void) {
    pid_t child = fork();
    if (child == 0) join(start(open_one, NULL)), _exit(0);
    check_child(child);
}

int main(void) {
    check_served("malloc");
    FILE *file = tmpfile();
    CHECK(file && fprintf(file, "%*s", (int)MIB, "") == MIB);
    // With one thread, the C library leaves the lock alone.
    fork_and_use_streams();
    pthread_t threads[] = {start(flush_all, NULL), start(read_lines, file)};
    for (int i = 0; i < 200; i++) fork_and_use_streams();
    __atomic_store_n(&stop, 1, __ATOMIC_RELAXED);
    for (size_t i = 0; i < COUNT(threads); i++) join(threads[i]);
}
