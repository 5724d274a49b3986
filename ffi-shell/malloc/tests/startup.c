// Allocation before the allocator's own constructors, and after its destructors.
#include "check.h"

void *plugin_local(void);
static void *first, *second;

static void preinit(void) {
    first = filled(100000, 1);
    churn(1);
}
__attribute__((section(".preinit_array"), used)) static void (*const run_first)(void) = preinit;

static void *allocate(void *unused) { return (void)unused, filled(100, 2); }
__attribute__((constructor(101))) static void construct(void) { second = join(start(allocate, NULL)); }

static void at_exit(void) { churn(2); }

__attribute__((destructor)) static void destruct(void) {
    CHECK(holds(first, 100000, 1));
    free(first);
    churn(3);
}

int main(void) {
    // C promises this, whatever the allocator's start-up asked of the system.
    CHECK(errno == 0);
    check_served("malloc");
    CHECK(zeroed(plugin_local(), 3000) && holds(second, 100, 2));
    free(second);
    CHECK((first = realloc(first, 3 * MIB)));
    // More than glibc has room for without calloc.
    for (int i = 0; i < 100; i++) CHECK(atexit(at_exit) == 0);
}
