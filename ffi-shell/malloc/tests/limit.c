// COULOIR_LIMIT is 64 MiB. Only couloir has it.
#include <couloir_malloc.h>

#include "check.h"

static size_t fill_up(void) {
    size_t bytes = 0;
    void **list = NULL;
    for (void **block; (block = malloc(1000)); bytes += 1000) *block = list, list = block;
    CHECK(errno == ENOMEM && (list = realloc(list, 700)));
    for (void **next; list; list = next) next = *list, free(list);
    return bytes;
}

int main(void) {
    check_served("malloc");
    char message[300] = "";
    int ends[2], errors = dup(STDERR_FILENO);
    CHECK(pipe(ends) == 0 && dup2(ends[1], STDERR_FILENO) > 0);
    size_t bytes = fill_up();
    CHECK(dup2(errors, STDERR_FILENO) > 0 && read(ends[0], message, sizeof message - 1) > 0);
    CHECK(strstr(message, "limit of 64.00 MiB is reached: 1000 B was refused"));
    CHECK(couloir_malloc_limit() == 64 * MIB && bytes > 58 * MIB && bytes <= 64 * MIB);

    couloir_malloc_set_limit(16 * MIB);
    CHECK(mallinfo2().arena <= 16 * MIB && fill_up() <= 16 * MIB && !malloc(300 * MIB));
    couloir_malloc_set_limit(0);
    free(filled(100 * MIB, 1));
    CHECK(couloir_malloc_set_numa_node(1000) == EINVAL);
}
