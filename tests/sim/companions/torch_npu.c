/* What torch_npu links to beyond the simulated calls. Installed as libacl_op_compiler.so. */
#include "absent.h"

/* libstdc++'s std::__throw_runtime_error, in a process that has it. */
extern void throw_runtime_error(const char *) __asm__("_ZSt21__throw_runtime_errorPKc") __attribute__((weak));

/* torch_npu falls back on a compiled operator for each aclnn operator that is missing. It runs those on its
 * launch thread, and after one failure there it silently drops all later work. It describes their tensors on
 * the caller's thread, so an exception from here reaches the right line of Python and spoils nothing. */
void *aclCreateTensorDesc(void) {
    if (throw_runtime_error != NULL) throw_runtime_error("the simulator cannot run this operator");
    return NULL;
}

/* The rest of a compiled operator's description is dropped, and running it fails. */
FAILS(aclopCompileAndExecute)
FAILS(aclopCompileAndExecuteV2)
GIVES_NOTHING(aclCreateDataBuffer)
GIVES_NOTHING(aclDestroyDataBuffer)
GIVES_NOTHING(aclDestroyTensorDesc)
GIVES_NOTHING(aclGetTensorDescFormat)
GIVES_NOTHING(aclGetTensorDescNumDims)
GIVES_NOTHING(aclGetTensorDescType)
FAILS(aclGetTensorDescDimV2)
GIVES_NOTHING(aclSetTensorDescName)
GIVES_NOTHING(aclSetTensorFormat)
GIVES_NOTHING(aclSetTensorPlaceMent)
GIVES_NOTHING(aclSetTensorShape)
GIVES_NOTHING(aclopCreateAttr)
GIVES_NOTHING(aclopDestroyAttr)
GIVES_NOTHING(aclopSetAttrBool)
GIVES_NOTHING(aclopSetAttrDataType)
GIVES_NOTHING(aclopSetAttrFloat)
GIVES_NOTHING(aclopSetAttrInt)
GIVES_NOTHING(aclopSetAttrListBool)
GIVES_NOTHING(aclopSetAttrListFloat)
GIVES_NOTHING(aclopSetAttrListInt)
GIVES_NOTHING(aclopSetAttrListListInt)
GIVES_NOTHING(aclopSetAttrString)

/* Kernels in device code, and callbacks. */
FAILS(aclrtBinaryGetFunction)
FAILS(aclrtBinaryLoadFromData)
FAILS(aclrtGetFunctionAddr)
FAILS(aclrtProcessReport)
FAILS(rtDevBinaryRegister)
FAILS(rtFunctionRegister)
FAILS(rtGetC2cCtrlAddr)
FAILS(rtKernelLaunch)

/* Dumps, the log and the profiler, which is never on. */
FAILS(aclmdlInitDump)
FAILS(aclmdlSetDump)
FAILS(aclmdlFinalizeDump)
GIVES_NOTHING(aclAppLog)
GIVES_NOTHING(MsprofGetHashId)
GIVES_NOTHING(MsprofRegisterCallback)
GIVES_NOTHING(MsprofSysCycleTime)
FAILS(MsprofReportAdditionalInfo)
FAILS(MsprofReportApi)
FAILS(MsprofReportCompactInfo)

/* HCCL's calls for several ranks. Later releases look them up only when they are wanted. */
FAILS(HcclCommInitAll)
FAILS(HcclRecv)
FAILS(HcclSend)
