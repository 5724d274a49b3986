// A library with thread-local storage, which allocates as it is loaded and unloaded.
#include "check.h"

static __thread unsigned char local[3000];
static void *kept;

__attribute__((constructor)) static void load(void) { kept = filled(5000, 7); }

__attribute__((destructor)) static void unload(void) {
    CHECK(holds(kept, 5000, 7));
    free(kept);
    churn(1);
}

void *plugin_local(void) { return local; }
