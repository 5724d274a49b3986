// What couloir/torch.py calls in the shim. The package's bindings are made from this file.
#pragma once

#include "couloir_python.h"

#ifdef __cplusplus
extern "C" {
#endif

// Returns false if another allocator has taken over since the first call.
bool couloir_torch_cpu_install(couloir_pool host);
// The allocator stays in place and passes requests on, because oneDNN may yet free our blocks through it.
void couloir_torch_cpu_uninstall(void);

#ifdef __cplusplus
}
#endif
