// Another allocator is preloaded first, and lacks the rarer calls. Ours must then pass its blocks on to it.
#include "check.h"

int main(void) {
    check_served("reallocarray");
    void (*const free_sized)(void *, size_t) = (void (*)(void *, size_t))dlsym(RTLD_DEFAULT, "free_sized");
    char *block = reallocarray(filled(100, 1), 1000, 8), *pages = pvalloc(1);
    CHECK(block && holds(block, 100, 1) && malloc_usable_size(block) >= 8000 && aligned(pages, (size_t)getpagesize()));
    free(block);
    free(pages);
    if (free_sized) free_sized(malloc(10), 10);
}
