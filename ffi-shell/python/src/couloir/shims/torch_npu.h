// What couloir/torch_npu.py calls in the shim. The package's bindings are made from this file.
#pragma once

#include "couloir_python.h"

#ifdef __cplusplus
extern "C" {
#endif

// All that a c10::DeviceIndex can name.
#define COULOIR_NPU_DEVICES 128

// One pool on each device.
typedef struct couloir_npu_pools couloir_npu_pools;

// Returns the pools of the whole process, or NULL if torch_npu's allocator is already in use.
couloir_npu_pools *couloir_npu_install(const couloir_config *settings);
// Gives those other settings, and says whether it could, which is until the first is opened.
bool couloir_npu_reconfigure(const couloir_config *settings);
couloir_npu_pools *couloir_npu_make_region(const char *tag);
void couloir_npu_align_region(couloir_npu_pools *region, size_t alignment);
couloir_npu_pools *couloir_npu_make_mem_pool(int number, const couloir_config *settings);
couloir_status couloir_npu_open_pool(couloir_npu_pools *pools, int device, couloir_pool *pool);
// The null handle if that pool is not open.
couloir_pool couloir_npu_opened_pool(couloir_npu_pools *pools, int device);
couloir_status couloir_npu_set_limit_of_devices(uint64_t limit);

// Each returns the calling thread's previous choice. NULL is no region.
couloir_npu_pools *couloir_npu_enter_region(couloir_npu_pools *region);
bool couloir_npu_choose_own_pages(bool has_own_pages);

// The aclrtStream on which the calling thread queues its operators for `device`.
void *couloir_npu_current_stream(int device);
// Ends the process if the checks have met a failed launch on this thread, which torch_npu will not report again.
void couloir_npu_abort_if_launch_failed(void);

// What a listener hears of a block, with a stream for the last two. It is called with no lock held. NULL is no listener.
#define COULOIR_NPU_ALLOCATED 0
#define COULOIR_NPU_FREED 1
#define COULOIR_NPU_STREAM_RECORDED 2
#define COULOIR_NPU_STREAM_ERASED 3
typedef void (*couloir_npu_listener)(int event, void *addr, void *stream);
void couloir_npu_listen(couloir_npu_listener listener);

// These two go round the program's own wait for `device`.
void couloir_npu_begin_graces(int device);
void couloir_npu_end_graces(void);

void couloir_npu_count_sending(void *addr, const char *file, uint64_t index);
void couloir_npu_count_receipt(const char *file, uint64_t index);
void couloir_npu_clear_abandoned_counters(void);
void couloir_npu_end_unused_exports(void);
bool couloir_npu_has_receivers(couloir_pool pool);
void couloir_npu_begin_forced_sleep(couloir_pool pool);

// These two may leave a failure to take.
void couloir_npu_end_forced_sleep(couloir_pool pool, bool has_slept);
void couloir_npu_follow_sleep(void);

// The text of a launch's failure that the calling thread has met, once; otherwise NULL.
const char *couloir_npu_take_launch_failure(void);

#ifdef __cplusplus
}
#endif
