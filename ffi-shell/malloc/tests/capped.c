// A program that caps its own addresses, after its first allocation, has them left for other uses.
#include <sys/mman.h>
#include <sys/resource.h>

#include "check.h"

int main(void) {
    check_served("malloc");
    churn(1);
    for (size_t size = 50 * MIB; size < 4096 * MIB; size *= 4) free(malloc(size));
    struct rlimit limit = {2048 * MIB, 2048 * MIB};
    CHECK(setrlimit(RLIMIT_AS, &limit) == 0);
    CHECK(malloc(50 * MIB) && malloc(50 * MIB));
    void *other = mmap(NULL, 1024 * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(other != MAP_FAILED && munmap(other, 1024 * MIB) == 0);

    // One block can grow into nearly all that is left, and a shrunk one keeps nothing of its first size.
    size_t size = MIB;
    char *block = filled(MIB, 1);
    for (char *grown; (grown = realloc(block, size + 8 * MIB)); block = grown) size += 8 * MIB;
    CHECK(size > 1750 * MIB && holds(block, MIB, 1));
    free(block);
    for (int i = 0; i < 500; i++) CHECK((block = malloc(32 * MIB)) && realloc(block, 256 * KIB));
}
