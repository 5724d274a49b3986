// Destructors allocate as their thread ends, some after the allocator has seen it end.
#include <atomic>
#include <climits>

#include "check.h"

// More keys than glibc keeps without calloc.
static pthread_key_t keys[40];
static std::atomic<int> key_calls, local_calls;

struct Local {
    void *block = filled(500, 1);
    ~Local() {
        CHECK(holds(block, 500, 1));
        free(block);
        churn(local_calls++);
    }
};

// Sets its key again, so as to run in every round that glibc makes.
static void destroy(void *value) {
    uintptr_t round = reinterpret_cast<uintptr_t>(value);
    churn(key_calls++);
    if (round < PTHREAD_DESTRUCTOR_ITERATIONS) pthread_setspecific(keys[39], reinterpret_cast<void *>(round + 1));
}

static void *run(void *argument) {
    uintptr_t kind = reinterpret_cast<uintptr_t>(argument);
    CHECK(pthread_setspecific(keys[39], reinterpret_cast<void *>(1)) == 0);
    if (kind == 0) return nullptr;
    thread_local Local local;
    // glibc frees this text after the last destructor.
    CHECK(strerror(12345));
    if (kind == 1) pthread_exit(filled(200, 2));
    return filled(200, 2);
}

int main() {
    check_served("malloc");
    for (pthread_key_t &key : keys) CHECK(pthread_key_create(&key, destroy) == 0);
    size_t warm = 0;
    for (int round = 0; round < 400; round++) {
        pthread_t threads[3];
        for (uintptr_t i = 0; i < 3; i++) threads[i] = start(run, reinterpret_cast<void *>(i));
        for (int i = 0; i < 3; i++) {
            void *block = join(threads[i]);
            CHECK(i == 0 || holds(block, 200, 2));
            free(block);
        }
        if (round == 50) warm = resident(getpid());
    }
    CHECK(local_calls == 800 && key_calls == 1200 * PTHREAD_DESTRUCTOR_ITERATIONS);
    // Ended threads leave no caches behind.
    CHECK(resident(getpid()) < warm + 32 * MIB);
}
