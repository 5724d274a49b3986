/* What libcouloir_malloc.so has beyond glibc's calls. Link with -lcouloir_malloc, or find them with dlsym under LD_PRELOAD. */
#ifndef COULOIR_MALLOC_H
#define COULOIR_MALLOC_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Bounds the memory that the heap holds, or with 0 lifts the bound. It starts as COULOIR_LIMIT. Live blocks stay, and an allocation
 * that does not fit beside them fails with ENOMEM. */
void couloir_malloc_set_limit(size_t bytes);
size_t couloir_malloc_limit(void);

/* Takes memory only from this NUMA node from now on, as COULOIR_NUMA_NODE does from the start. Returns 0, or EINVAL if the node has
 * no memory or the process may not bind to it. */
int couloir_malloc_set_numa_node(unsigned node);

/* Writes who holds the heap's memory to `path`, in pprof's format. Returns 0, ENOTSUP if the program was started without
 * COULOIR_PROFILE, which turns sampling on, or the error number of the write. */
int couloir_malloc_write_profile(const char *path);

#ifdef __cplusplus
}
#endif

#endif
