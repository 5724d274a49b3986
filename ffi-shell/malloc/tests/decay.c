// With COULOIR_DECAY_THREAD=1, memory goes back while the program is quiet, and the process still ends with its last thread.
#include <sys/mman.h>

#include "check.h"

static void *wait_for_decay(void *unused) {
    char *block = filled(12 * MIB, 1);
    void *page = (void *)((uintptr_t)(block + 6 * MIB) & -(uintptr_t)getpagesize());
    free(block);
    // Nothing here allocates, since that would do the thread's work.
    unsigned char state = 1;
    for (int tenths = 0; mincore(page, 1, &state) == 0 && state & 1; usleep(100000)) CHECK(tenths++ < 300);
    return unused;
}

int main(void) {
    check_served("malloc");
    start(wait_for_decay, NULL);
    pthread_exit(NULL);
}
