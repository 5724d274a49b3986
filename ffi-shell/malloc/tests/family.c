// Each function of the family, by glibc's rules.
#include "check.h"

#define FAILS(call, code) (errno = 0, CHECK((call) == NULL), CHECK(errno == (code)))

static const size_t sizes[] = {1,    8,     15,    16,    17,        24,      100,     1000,        4095,    4096,
                               4097, 20000, 65536, 65537, 128 * KIB, 300001, 1 * MIB, 2 * MIB + 1, 5 * MIB};
static const size_t impossible[] = {SIZE_MAX,         SIZE_MAX - 15, SIZE_MAX - 4096, SIZE_MAX - 2 * MIB,
                                    SIZE_MAX / 2 + 1, SIZE_MAX / 2,  (size_t)1 << 60};

// Every usable byte can be written, and survives realloc.
static void use(void *block, size_t size, size_t alignment) {
    CHECK(aligned(block, alignment));
    size_t usable = malloc_usable_size(block);
    CHECK(usable >= size);
    fill(block, usable, size);
    CHECK(malloc_usable_size(block) == usable);
    block = realloc(block, 2 * usable + 1);
    CHECK(block && holds(block, usable, size));
    free(block);
}

static void usable_bytes_do_not_overlap(void) {
    static void *blocks[2100];
    for (size_t i = 0; i < COUNT(blocks); i++) {
        // A block too small for max_align_t cannot hold one.
        CHECK(aligned(blocks[i] = malloc(i), i < 16 ? 8 : 16));
        CHECK(malloc_usable_size(blocks[i]) >= i);
        fill(blocks[i], malloc_usable_size(blocks[i]), i);
    }
    for (size_t i = 0; i < COUNT(blocks); i++) {
        CHECK(holds(blocks[i], malloc_usable_size(blocks[i]), i));
        free(blocks[i]);
    }
    for (size_t i = 0; i < COUNT(sizes); i++) use(malloc(sizes[i]), sizes[i], sizes[i] < 16 ? 8 : 16);
    CHECK(malloc_usable_size(NULL) == 0);
}

static void zero_sizes(void) {
    void *blocks[] = {malloc(0),       malloc(0),       calloc(0, SIZE_MAX),  calloc(SIZE_MAX, 0), realloc(NULL, 0),
                      memalign(64, 0), valloc(0),       aligned_alloc(64, 0), pvalloc(0),          reallocarray(NULL, 0, 8),
                      NULL};
    CHECK(posix_memalign(&blocks[COUNT(blocks) - 1], 64, 0) == 0);
    for (size_t i = 0; i < COUNT(blocks); i++) {
        CHECK(blocks[i]);
        for (size_t j = 0; j < i; j++) CHECK(blocks[i] != blocks[j]);
    }
    for (size_t i = 0; i < COUNT(blocks); i++) free(blocks[i]);
    errno = 0;
    CHECK(realloc(malloc(10), 0) == NULL && reallocarray(malloc(10), 0, 8) == NULL && errno == 0);
    size_t before = resident(getpid());
    for (int i = 0; i < 2000; i++) CHECK(realloc(filled(64 * KIB, 0), 0) == NULL);
    CHECK(resident(getpid()) < before + 64 * MIB);
}

static void calloc_clears_used_memory(void) {
    for (size_t i = 0; i < COUNT(sizes); i++)
        for (int round = 0; round < 4; round++) {
            free(filled(sizes[i], 1));
            if (round == 2) malloc_trim(0);
            void *block = round % 2 ? calloc(1, sizes[i]) : calloc(sizes[i], 1);
            CHECK(block && zeroed(block, sizes[i]));
            use(block, sizes[i], 8);
        }
}

static void realloc_keeps_contents(void) {
    for (size_t i = 0; i < COUNT(sizes); i++)
        for (size_t j = 0; j < COUNT(sizes); j++) {
            size_t from = sizes[i], to = sizes[j];
            void *block = j % 2 ? realloc(filled(from, i), to) : reallocarray(filled(from, i), to, 1);
            CHECK(aligned(block, to < 16 ? 8 : 16) && malloc_usable_size(block) >= to);
            CHECK(holds(block, from < to ? from : to, i));
            memset(block, 0xff, to);
            free(block);
        }
    use(realloc(NULL, 100), 100, 16);
    use(reallocarray(NULL, 30, 50), 1500, 16);
    use(calloc(30, 50), 1500, 16);
}

static void overflow(void) {
    void *small = filled(100, 1), *large = filled(5 * MIB, 2), *out = &out;
    for (size_t i = 0; i < COUNT(impossible); i++) {
        size_t size = impossible[i];
        FAILS(malloc(size), ENOMEM);
        FAILS(calloc(1, size), ENOMEM);
        FAILS(realloc(NULL, size), ENOMEM);
        FAILS(realloc(small, size), ENOMEM);
        FAILS(realloc(large, size), ENOMEM);
        FAILS(reallocarray(small, size, 1), ENOMEM);
        FAILS(memalign(4 * MIB, size), ENOMEM);
        FAILS(aligned_alloc(64, size), ENOMEM);
        FAILS(valloc(size), ENOMEM);
        FAILS(pvalloc(size), ENOMEM);
        CHECK(posix_memalign(&out, 64, size) == ENOMEM && out == &out);
    }
    // These products wrap to 0 and to 2.
    FAILS(calloc((size_t)1 << 32, (size_t)1 << 32), ENOMEM);
    FAILS(calloc(SIZE_MAX / 2 + 2, 2), ENOMEM);
    FAILS(reallocarray(small, (size_t)1 << 32, (size_t)1 << 32), ENOMEM);
    FAILS(reallocarray(small, SIZE_MAX / 2 + 2, 2), ENOMEM);
    CHECK(holds(small, 100, 1) && holds(large, 5 * MIB, 2));
    free(small);
    free(large);
}

static void alignments(void) {
    size_t page = (size_t)getpagesize();
    void *out;
    for (size_t alignment = 1; alignment <= 64 * MIB; alignment *= 2)
        for (size_t i = 0; i < COUNT(sizes); i += 3) {
            // Held together, since the first block of a slab is aligned by luck.
            void *first = memalign(alignment, sizes[i]), *second = aligned_alloc(alignment, sizes[i]);
            size_t least = alignment < sizeof(void *) ? sizeof(void *) : alignment;
            CHECK(posix_memalign(&out, least, sizes[i]) == 0);
            use(first, sizes[i], alignment);
            use(second, sizes[i], alignment);
            use(out, sizes[i], least);
        }
    for (size_t i = 0; i < COUNT(sizes); i++) {
        void *first = valloc(sizes[i]);
        use(pvalloc(sizes[i]), (sizes[i] + page - 1) / page * page, page);
        use(first, sizes[i], page);
    }

    static const size_t invalid[] = {0, 1, 2, 4, 12, 24, 4097, SIZE_MAX};
    out = &out;
    for (size_t i = 0; i < COUNT(invalid); i++) CHECK(posix_memalign(&out, invalid[i], 8) == EINVAL && out == &out);
    CHECK(posix_memalign(&out, SIZE_MAX / 2 + 1, 8) == ENOMEM && out == &out);
    use(memalign(0, 100), 100, 16);
    use(memalign(48, 100), 100, 64);
    use(memalign(5000, 100), 100, 8192);
    FAILS(memalign(SIZE_MAX / 2 + 2, 8), EINVAL);
    FAILS(memalign(SIZE_MAX / 2 + 1, 8), ENOMEM);
    // glibc rounded this up before 2.38, and has refused it since.
    errno = 0;
    out = aligned_alloc(48, 96);
    CHECK(out ? aligned(out, 64) : errno == EINVAL);
    free(out);
}

static void *free_keeping_errno(void *block) {
    errno = EDOM;
    free(block);
    CHECK(errno == EDOM);
    return NULL;
}

static void free_keeps_errno(void) {
    free_keeping_errno(NULL);
    free_keeping_errno(malloc(200 * MIB));
    for (size_t i = 0; i < COUNT(sizes); i++) {
        free_keeping_errno(filled(sizes[i], i));
        join(start(free_keeping_errno, filled(sizes[i], i)));
    }
}

static void trim_returns_memory(void) {
    static void *blocks[16384];
    for (size_t i = 0; i < COUNT(blocks); i++) blocks[i] = filled(4000, i);
    size_t full = resident(getpid());
    for (size_t i = 0; i < COUNT(blocks); i++)
        if (i % 256) free(blocks[i]);
    int released = malloc_trim(0);
    CHECK(released == 0 || released == 1);
    CHECK(resident(getpid()) + 32 * MIB < full);
    malloc_trim(SIZE_MAX);
    churn(1);
    for (size_t i = 0; i < COUNT(blocks); i += 256) {
        CHECK(holds(blocks[i], 4000, i));
        free(blocks[i]);
    }
}

int main(void) {
    static const char *const names[] = {"malloc",  "free",     "calloc",         "realloc",       "reallocarray",       "valloc",
                                        "pvalloc", "memalign", "posix_memalign", "aligned_alloc", "malloc_usable_size", "malloc_trim"};
    for (size_t i = 0; i < COUNT(names); i++) check_served(names[i]);
    usable_bytes_do_not_overlap();
    zero_sizes();
    calloc_clears_used_memory();
    realloc_keeps_contents();
    overflow();
    alignments();
    free_keeps_errno();
    trim_returns_memory();
}
