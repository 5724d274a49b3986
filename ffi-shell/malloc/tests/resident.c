// What stays in memory when most is freed or shrunk, and that the statistics tell of it.
#include "check.h"

static void survivors_keep_only_their_pages(size_t size) {
    static void *blocks[1 << 19];
    size_t count = 64 * MIB / size, before = resident(getpid());
    for (size_t i = 0; i < count; i++) blocks[i] = filled(size, i);
    size_t step = 256 * KIB / size + 1, pages = count / step * (size / (size_t)getpagesize() + 3);
    for (size_t i = 0; i < count; i++)
        if (i % step) free(blocks[i]);
    CHECK(malloc_trim(0) == 1);
    CHECK(resident(getpid()) < before + pages * (size_t)getpagesize() + 8 * MIB);

    for (size_t i = 0; i < count; i++)
        if (i % step) blocks[i] = filled(size, i);
    CHECK(resident(getpid()) < before + 100 * MIB);
    for (size_t i = 0; i < count; i++) CHECK(holds(blocks[i], size, i)), free(blocks[i]);
    malloc_trim(0);
}

static void shrunk_blocks_keep_only_what_is_left(void) {
    size_t before = resident(getpid());
    for (size_t i = 0; i < 50; i++) {
        void *block = realloc(memset(malloc(16 * MIB), 1, 16 * MIB), 100000);
        CHECK(block && memchr(block, 0, 100000) == NULL);
    }
    CHECK(resident(getpid()) < before + 48 * MIB);
}

static size_t in_use(void) {
    struct mallinfo2 info = mallinfo2();
    CHECK(info.arena >= info.uordblks);
    return info.uordblks + info.hblkhd;
}

static void the_statistics_follow_the_heap(void) {
    size_t before = in_use(), len;
    void *huge = malloc(300 * MIB);
    for (size_t i = 0; i < 10 * KIB; i++) filled(KIB, i);
    CHECK(in_use() - before > 309 * MIB && in_use() - before < 312 * MIB && mallinfo2().hblkhd >= 300 * MIB);

    char *text, wanted[100];
    FILE *stream = open_memstream(&text, &len);
    CHECK(malloc_info(0, stream) == 0 && fclose(stream) == 0);
    snprintf(wanted, sizeof wanted, "<total type=\"mmap\" count=\"%zu\" size=\"%zu\"/>", mallinfo2().hblks, mallinfo2().hblkhd);
    CHECK(strstr(text, wanted) && strstr(text, "</malloc>"));

    char printed[2000] = "", *total;
    int ends[2], errors = dup(STDERR_FILENO);
    CHECK(pipe(ends) == 0 && dup2(ends[1], STDERR_FILENO) > 0);
    malloc_stats();
    CHECK(dup2(errors, STDERR_FILENO) > 0 && read(ends[0], printed, sizeof printed - 1) > 0);
    CHECK((total = strstr(printed, "Total")) && sscanf(strstr(total, "in use"), "in use bytes = %zu", &len) == 1 && len > 309 * MIB);
    free(huge);
    CHECK(in_use() - before < 12 * MIB);
}

int main(void) {
    check_served("malloc");
    for (size_t size = 200; size < 16 * KIB; size *= 4) survivors_keep_only_their_pages(size);
    shrunk_blocks_keep_only_what_is_left();
    the_statistics_follow_the_heap();
}
