// A library whose constructor runs before the allocator's, as libpthread's did before glibc 2.34. Its fork handlers allocate.
#include <pthread.h>
#include <stdlib.h>

static void handler(void) {
    for (size_t size = 8; size < 100 << 20; size *= 3) free(malloc(size));
}

__attribute__((constructor)) static void first(void) { pthread_atfork(handler, handler, handler); }
