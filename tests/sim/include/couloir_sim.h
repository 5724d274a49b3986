/* The simulator's own calls, which its libascendcl.so exports beside ACL's. Each returns 0 or an ACL error
 * code. None needs a context, except to name the default stream with NULL, and none is counted or failed. */
#ifndef COULOIR_SIM_H
#define COULOIR_SIM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Kernels, queued on a stream. They reach device memory and pinned memory. */

/* Fills memory with a little-endian word, repeated. */
int couloirSimFill(void *stream, void *address, size_t size, uint64_t word);
/* Records a violation unless the memory holds what couloirSimFill writes. */
int couloirSimCheck(void *stream, const void *address, size_t size, uint64_t word);
int couloirSimCopy(void *stream, void *to, const void *from, size_t size);
int couloirSimAdd(void *stream, float *to, const float *left, const float *right, size_t count);
/* Takes a workspace from the allocator registered for the stream, through its advise callback if `hint` is
 * not NULL, queues a fill and a check of it, and frees it. `workspace`, if not NULL, gets its address. */
int couloirSimRunOperator(void *stream, size_t size, void *hint, void **workspace);
/* With the setting launch_queue, kernels wait on the host until this gives them to their streams. */
int couloirSimDrainLaunchQueue(void);

/* Controls. */

/* While a stream is stalled its work does not finish, and a wait for it blocks or times out. */
int couloirSimStall(void *stream, int stalled);
/* Has another process hold this much of a device; 0 gives it back. */
int couloirSimTakeMemory(int device, uint64_t bytes);
/* Copies at once, needing no context and racing with nothing. */
int couloirSimPeek(void *to, const void *from, size_t size);
/* Lets kernels reach host memory, as they reach a GMem mapping. A size of 0 ends that. */
int couloirSimShareHost(void *address, size_t size);
/* How many kernels, copies, records and waits on a stream have not run yet. */
int couloirSimQueued(void *stream, uint64_t *count);
/* Zeroes the counts of calls and of bytes copied. */
int couloirSimResetCounts(void);
/* Lowers every peak to the quantity now. */
int couloirSimResetPeaks(void);
/* Fails with 207000, and has aclGetRecentErrMsg say that the simulator cannot run `call`. */
int couloirSimRefuse(const char *call);

/* These three are in libgmem.so and libhccl.so too. */

/* Changes a setting; README.md lists them. */
int couloirSimSet(const char *name, const char *value);
/* Reads a gauge; README.md lists them. Only the gauges of one device look at `device`. */
int couloirSimGet(const char *name, int device, uint64_t *value);
/* After `skip` calls of this name (of any name, if NULL), fails `times` of them with `code` (with a likely
 * code, if 0). A `times` of 0 cancels all failures. */
int couloirSimFail(const char *name, uint64_t skip, uint64_t times, int code);

#ifdef __cplusplus
}
#endif

#endif
