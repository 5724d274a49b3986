/* What vllm-ascend's compiled module links to beyond what torch_npu does. Installed as libruntime.so. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "absent.h"

FAILS(aclrtBinaryGetFunctionByEntry)
FAILS(aclrtBinaryUnLoad)
FAILS(aclrtGetHardwareSyncAddr)
FAILS(aclrtLaunchHostFunc)
FAILS(aclrtLaunchKernelWithHostArgs)
FAILS(aclrtMemcpyBatchAsync)
FAILS(aclrtRegStreamStateCallback)
FAILS(rtDevBinaryUnRegister)
FAILS(rtFunctionGetMetaInfo)
FAILS(rtFunctionGetMetaInfoSize)
FAILS(rtKernelLaunchWithFlagV2)
FAILS(rtKernelLaunchWithHandle)
FAILS(rtKernelLaunchWithHandleV2)
FAILS(rtMalloc)
FAILS(rtRegStreamStateCallback)
FAILS(rtRegisterAllKernel)
FAILS(rtVectorCoreKernelLaunchWithHandle)
GIVES_NOTHING(CheckLogLevel)
GIVES_NOTHING(MsprofStr2Id)
GIVES_NOTHING(MsprofUnRegisterCallback)

int mmGetTid(void) { return (int)syscall(SYS_gettid); }

int strcpy_s(char *to, size_t room, const char *from) {
    if (to == NULL || from == NULL) return EINVAL;
    if (strlen(from) >= room) return ERANGE;
    strcpy(to, from);
    return 0;
}

/* C++ methods that describe the chip to a kernel's tiling code. They have no way to report an error. */
#define ABORTS(name)                                               \
    void name(void) {                                              \
        fputs("simulator: cannot run " #name "\n", stderr);        \
        abort();                                                   \
    }

ABORTS(_ZN2fe13PlatFormInfos13GetLocalMemBwERKNS_12LocalMemTypeERm)
ABORTS(_ZN2fe13PlatFormInfos15GetLocalMemSizeERKNS_12LocalMemTypeERm)
ABORTS(_ZN2fe13PlatFormInfos20SetCoreNumByCoreTypeERKSs)
ABORTS(_ZN2fe13PlatFormInfos22GetPlatformResWithLockERKSsS2_RSs)
ABORTS(_ZN2fe19PlatformInfoManager10GeInstanceEv)
ABORTS(_ZN2fe19PlatformInfoManager16GetPlatformInfosESsRNS_13PlatFormInfosERNS_13OptionalInfosE)
ABORTS(_ZN2fe19PlatformInfoManager24InitRuntimePlatformInfosERKSs)
ABORTS(_ZN2fe19PlatformInfoManager31GetRuntimePlatformInfosByDeviceERKjRNS_13PlatFormInfosEb)
ABORTS(_ZN2fe19PlatformInfoManager8InstanceEv)
ABORTS(_ZNK2fe13PlatFormInfos10GetCoreNumEv)
