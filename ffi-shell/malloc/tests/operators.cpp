// Every form of new and delete. Built as a program, and as a library for host.c.
#include <new>
#include <string>

#include "check.h"

namespace {
using std::nothrow;
using Align = std::align_val_t;

struct Form {
    bool aligns, throws;
    void *(*make)(size_t, Align);
    void (*drop)(void *, size_t, Align);
};
#define FORM(aligns, throws, make, drop) \
    {aligns, throws, [](size_t n, [[maybe_unused]] Align a) { return make; }, \
     [](void *p, [[maybe_unused]] size_t n, [[maybe_unused]] Align a) { drop; }}
#define FORMS(make, drop) \
    FORM(false, true, make(n), drop(p)), FORM(false, true, make(n), drop(p, n)), \
    FORM(false, false, make(n, nothrow), drop(p, nothrow)), FORM(true, true, make(n, a), drop(p, a)), \
    FORM(true, true, make(n, a), drop(p, n, a)), FORM(true, false, make(n, a, nothrow), drop(p, a, nothrow))
const Form forms[] = {FORMS(operator new, operator delete), FORMS(operator new[], operator delete[])};

void serves(const Form &form) {
    for (size_t alignment : {8, 16, 64, 4096, 4 << 20})
        for (size_t size : {0, 1, 24, 100, 5000, 70000, 3 << 20}) {
            void *blocks[3];
            for (size_t i = 0; i < 3; i++) {
                blocks[i] = form.make(size, Align(alignment));
                CHECK(aligned(blocks[i], form.aligns ? alignment : size < 16 ? 8 : 16));
                CHECK(i == 0 || blocks[i] != blocks[i - 1]);
                fill(blocks[i], size, i);
            }
            for (size_t i = 0; i < 3; i++) {
                CHECK(holds(blocks[i], size, i));
                form.drop(blocks[i], size, Align(alignment));
            }
            form.drop(nullptr, size, Align(alignment));
        }
}

struct Refusal : std::bad_alloc {};
int calls;

template <class Error> void refuses(const Form &form, std::new_handler handler, int expected_calls) {
    calls = 0;
    std::set_new_handler(handler);
    try {
        CHECK(form.make(size_t(1) << 60, Align(64)) == nullptr && !form.throws);
    } catch (const Error &error) {
        CHECK(form.throws && error.what()[0]);
    }
    CHECK(calls == expected_calls);
    std::set_new_handler(nullptr);
}

const std::string before_main(1000, 'x');
} // namespace

extern "C" int run_operators() {
    check_served("malloc");
    if (strcmp(getenv("EXPECTED_MALLOC"), "libc.so.6") != 0) {
        for (std::string name : {"_Znwm", "_Znam", "_ZdlPv", "_ZdaPv"})
            for (const char *tail : {"", "RKSt9nothrow_t", "St11align_val_t", "St11align_val_tRKSt9nothrow_t"})
                check_served((name + tail).c_str());
        for (std::string name : {"_ZdlPvm", "_ZdaPvm"})
            for (const char *tail : {"", "St11align_val_t"}) check_served((name + tail).c_str());
    }
    CHECK(before_main == std::string(1000, 'x'));
    for (const Form &form : forms) {
        serves(form);
        refuses<std::bad_alloc>(form, nullptr, 0);
        refuses<std::bad_alloc>(form, [] { churn(1); if (++calls == 3) std::set_new_handler(nullptr); }, 3);
        refuses<Refusal>(form, [] { ++calls; throw Refusal(); }, 1);
    }
    return 0;
}

int main() { return run_operators(); }
