// A bad free ends the program, and never hands a block out twice.
#include <signal.h>
#include <sys/resource.h>

#include "check.h"

// The compiler is not to know where a pointer came from.
static void *hidden(void *volatile pointer) { return pointer; }

static void twice(size_t size) {
    void *block = malloc(size);
    free(hidden(block));
    free(block);
}

static void twice_with_others_between(size_t size) {
    void *blocks[5];
    for (size_t i = 0; i < COUNT(blocks); i++) blocks[i] = malloc(size);
    for (size_t i = 0; i < COUNT(blocks) - 1; i++) free(hidden(blocks[i]));
    free(blocks[1]);
}

static void inside(size_t size) { free((char *)hidden(calloc(1, size)) + (size > 128 ? 64 : 16)); }
static void unaligned(size_t size) { free((char *)hidden(calloc(1, size)) + 1); }
static void resized_from_inside(size_t size) { hidden(realloc((char *)hidden(calloc(1, size)) + 16, size)); }

static void foreign(size_t size) {
    static _Alignas(64) char global[256];
    free((char *)hidden(global) + 64 + size % 2);
}

int main(void) {
    check_served("malloc");
    void (*const mistakes[])(size_t) = {twice, twice_with_others_between, inside, unaligned, resized_from_inside, foreign};
    const size_t sizes[] = {32, 100, 1000, 5000, 40 * KIB, MIB, 300 * MIB};
    const int is_glibc = strstr(getenv("EXPECTED_MALLOC"), "libc.so") != NULL;
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    for (size_t turn = 0; turn < 2 * COUNT(mistakes) * COUNT(sizes); turn++) {
        size_t size = sizes[turn / 2 % COUNT(sizes)], mistake = turn / 2 / COUNT(sizes);
        int message[2], status;
        char text[200] = "";
        CHECK(pipe(message) == 0);
        pid_t child = fork();
        if (child == 0) {
            dup2(message[1], STDERR_FILENO);
            // Every other time the thread's cache has earned room for the size.
            for (size_t i = 0; i < turn % 2 * 100; i++) free(malloc(size));
            mistakes[mistake](size);
            _exit(0);
        }
        close(message[1]);
        CHECK(waitpid(child, &status, 0) == child && read(message[0], text, sizeof text - 1) >= 0);
        close(message[0]);
        // glibc can crash on the header of a block that it has unmapped.
        if (is_glibc ? WIFSIGNALED(status) : WTERMSIG(status) == SIGABRT && strstr(text, "couloir: ")) continue;
        fprintf(stderr, "mistake %zu on %zu bytes gave the status %d: %s\n", mistake, size, status, text);
        return 1;
    }
}
