// What couloir/_checks.py calls in the shim. The package's bindings are made from this file.
#pragma once

#include "couloir_python.h"

#ifdef __cplusplus
extern "C" {
#endif

// From now on the checks hear of the operators on CPU tensors or, if `npu_stream` is couloir_npu_current_stream, on an
// NPU's. With `checks_before` they get the operands as each begins, too.
void couloir_operators_follow(void *npu_stream, bool checks_before);

#ifdef __cplusplus
}
#endif
