// What couloir/_checks.py calls in the shim. The package's bindings are made from this file.
#pragma once

#include "couloir_python.h"

#ifdef __cplusplus
extern "C" {
#endif

// From now on the checks hear of the operators on CPU tensors or, given those two calls of torch_npu.h, on an NPU's. With
// `checks_before` they get the operands as each begins, too.
void couloir_operators_follow(bool checks_before, void *current_stream, void *abort_if_launch_failed);

#ifdef __cplusplus
}
#endif
