/* What the tests need in order to play the framework, on the simulated Ascend machine. */
#ifndef SIMULATOR_H
#define SIMULATOR_H

#include <couloir_sim.h>

#include "check.h"

#ifdef __cplusplus
extern "C" {
#endif
int aclrtSetDevice(int32_t device);
int aclrtCreateStream(void **stream);
int aclrtSynchronizeStream(void *stream);
int aclrtDestroyStream(void *stream);
#ifdef __cplusplus
}
#endif

static inline uint64_t gauge(const char *name, int device) {
    uint64_t value;
    CHECK(!couloirSimGet(name, device, &value));
    return value;
}

static inline void *new_stream(void) {
    void *stream;
    CHECK(!aclrtCreateStream(&stream));
    return stream;
}

#endif
