// A library with its own copy of the C++ runtime, in a program that has no other.
#include <new>

#include "check.h"

static int handled;

int main() {
    check_served("malloc");
    volatile size_t too_much = (size_t)1 << 60;
    // A search for a C++ library would clear the loader's error.
    for (int i = 0; i < 3; i++) {
        CHECK(!dlsym(RTLD_DEFAULT, "no such symbol"));
        operator delete(operator new(8, std::nothrow));
        CHECK(i == 0 || strstr(dlerror() ?: "", "no such symbol"));
    }
    std::set_new_handler([] { handled++, std::set_new_handler(nullptr); });
    CHECK(!operator new(too_much, std::nothrow) && handled == 1);
    try {
        CHECK(!operator new(too_much));
    } catch (const std::bad_alloc &) {
        return 0;
    }
    return 1;
}
