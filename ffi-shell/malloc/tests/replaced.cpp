// A program may replace only the plain new and delete: the standard has the other forms call those.
#include <new>

#include "check.h"

static int made, dropped;

// The offset makes a block that goes straight to free a foreign one.
void *operator new(size_t size) { return made++, static_cast<char *>(filled(size + 16, 0)) + 16; }
void operator delete(void *block) noexcept {
    if (block) dropped++, free(static_cast<char *>(block) - 16);
}

int main() {
    check_served("malloc");
    made = dropped = 0;
    operator delete(operator new(40), 40);
    operator delete(operator new(40, std::nothrow), std::nothrow);
    operator delete[](operator new[](40));
    operator delete[](operator new[](40), 40);
    operator delete[](operator new[](40, std::nothrow), std::nothrow);
    CHECK(made == 5 && dropped == 5);
}
