// A program that caps its own addresses, after its first allocation, has them left for other uses.
#include <sys/mman.h>
#include <sys/resource.h>

#include "check.h"

int main(void) {
    check_served("malloc");
    churn(1);
    struct rlimit limit = {2048 * MIB, 2048 * MIB};
    CHECK(setrlimit(RLIMIT_AS, &limit) == 0);
    CHECK(malloc(50 * MIB) && malloc(50 * MIB));
    CHECK(mmap(NULL, 1024 * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
}
