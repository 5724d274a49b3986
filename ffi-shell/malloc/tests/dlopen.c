// The loader allocates and frees thread-local storage, and grows each thread's table of it, from inside other calls.
#include "check.h"

enum { LIBRARIES = 40, ROUNDS = 15, USERS = 2 };
static void *(*locals[LIBRARIES])(void);
static pthread_barrier_t barrier;

static void *use(void *unused) {
    for (int round = 0; round < ROUNDS; round++) {
        pthread_barrier_wait(&barrier);
        for (size_t i = 0; i < LIBRARIES; i++) {
            churn(i);
            CHECK(zeroed(locals[i](), 3000));
            fill(locals[i](), 3000, i);
        }
        for (size_t i = 0; i < LIBRARIES; i++) CHECK(holds(locals[i](), 3000, i));
        pthread_barrier_wait(&barrier);
    }
    return unused;
}

int main(void) {
    check_served("malloc");
    int stop = 0;
    CHECK(pthread_barrier_init(&barrier, NULL, USERS + 1) == 0);
    pthread_t threads[] = {start(churn_until, &stop), start(use, NULL), start(use, NULL)};
    for (int round = 0; round < ROUNDS; round++) {
        void *libraries[LIBRARIES];
        for (int i = 0; i < LIBRARIES; i++) {
            char path[32];
            snprintf(path, sizeof path, "./plugin%d.so", i);
            CHECK((libraries[i] = dlopen(path, RTLD_NOW)));
            CHECK((locals[i] = (void *(*)(void))dlsym(libraries[i], "plugin_local")));
        }
        pthread_barrier_wait(&barrier);
        pthread_barrier_wait(&barrier);
        for (int i = 0; i < LIBRARIES; i++) CHECK(dlclose(libraries[i]) == 0);
    }
    __atomic_store_n(&stop, 1, __ATOMIC_RELAXED);
    for (size_t i = 0; i < COUNT(threads); i++) join(threads[i]);
}
