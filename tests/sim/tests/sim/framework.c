/* Uses libhccl.so, libascendcl.so and a companion library together, as a framework does. */
#include <assert.h>
#include <string.h>

#include "couloir_sim.h"

int aclrtSetDevice(int device);
int aclrtCreateStream(void **stream);
int aclrtMalloc(void **block, size_t size, int policy);
int aclrtFree(void *block);
const char *aclGetRecentErrMsg(void);
int HcclGetRootInfo(void *root);
int HcclCommInitRootInfo(uint32_t ranks, const void *root, uint32_t rank, void **comm);
int HcclBroadcast(void *buffer, uint64_t count, int type, uint32_t root, void *comm, void *stream);
int rtKernelLaunch(void);

int main(void) {
    char root[4108];
    void *stream, *block, *comm;
    assert(aclrtSetDevice(0) == 0 && aclrtCreateStream(&stream) == 0 && aclrtMalloc(&block, 64, 0) == 0);
    assert(HcclGetRootInfo(root) == 0 && HcclCommInitRootInfo(1, root, 0, &comm) == 0);
    assert(HcclBroadcast(block, 64, 0, 0, comm, stream) == 0);
    assert(aclrtFree(block) == 0); /* The one violation: the broadcast has not run. */
    assert(rtKernelLaunch() == 207000 && strstr(aclGetRecentErrMsg(), "rtKernelLaunch") != NULL);
    return 0;
}
