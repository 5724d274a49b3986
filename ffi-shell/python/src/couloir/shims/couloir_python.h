/* What only couloir's Python package and its shims call. It is private, and changes freely. */

#ifndef COULOIR_PYTHON_H
#define COULOIR_PYTHON_H

/* Generated from ffi-shell/src/python by ffi-shell/generate-header.sh --python. */

#include "couloir.h"

// A tensor that an operator is given or returns.
typedef struct {
    // That of its storage.
    const void *addr;
    // The `aclrtStream` that the operator runs on, if it `has_stream`.
    void *stream;
    // False on the CPU.
    bool has_stream;
    // Whether the operator has certainly queued a write to it there.
    bool is_written;
} couloir_operand;

// `Py_AddPendingCall`
typedef int (*couloir_add_pending_call)(void *call, void *argument);

// `PyEval_GetFrame`
typedef void *(*couloir_get_frame)(void);

// What a courier runs: it calls `couloir_python_next_message` until that gives NULL.
typedef void *(*couloir_courier)(void *unused);

// What it takes to read this interpreter's frames: calls that neither allocate nor count references, and offsets in bytes.
typedef struct {
    // `PyGILState_GetThisThreadState`
    size_t (*this_thread)(void);
    // `PyCode_Addr2Line`
    int (*line_at)(size_t code, int offset);
    // `PyUnicode_ReadChar`
    uint32_t (*read_char)(size_t text, size_t index);
    // The address of `PyCode_Type`.
    size_t code_type;
    // In a thread's state: its innermost frame, or with `has_c_frame` what has that at `c_frame_frame`.
    size_t thread_frame;
    // Before 3.13.
    bool has_c_frame;
    // In a `_PyCFrame`.
    size_t c_frame_frame;
    // In a `_PyInterpreterFrame`, or in 3.10 a frame object.
    size_t frame_code;
    // The same.
    size_t frame_previous;
    // The same.
    size_t frame_instruction;
    // Whether that is an `int` that counts instructions, as in 3.10, and not their address.
    bool has_instruction_index;
    // In a code object.
    size_t code_name;
    // The same.
    size_t code_file;
    // The same.
    size_t code_instructions;
    // In a `str` that is compact and ASCII.
    size_t ascii_text;
} couloir_python_layout;

// Frees what torch_npu can spare when a request on `device` is about to grow or, if `is_exhausted`, to fail. It says whether
// any memory went, and must not throw.
typedef bool (*couloir_relief)(uint32_t device, bool is_exhausted);

// A framework's own events, whose records it queues in order with its launches. Each call runs on any thread, with none of
// couloir's locks held, must not throw, and returns whether it worked.
typedef struct {
    // Queues the record of an `aclrtEvent` on an `aclrtStream`. It leaves `*event` NULL for a stream that is not the
    // framework's. The record must have reached the stream once the launch hook has run.
    bool (*record)(void *stream, void **event);
    // Whether the record has reached the stream, and the stream has passed it.
    bool (*query)(void *event, bool *passed);
    // The event is no longer needed, though it may not have passed.
    void (*release)(void *event);
    // Queues an `aclrtMemsetAsync` likewise. It leaves `*is_queued` false where it cannot.
    bool (*fill)(void *stream, void *addr, uint64_t len, uint8_t byte, bool *is_queued);
} couloir_event_queue;

// What a pool knows of a block.
typedef struct {
    // As `couloir_torch_npu_pool` gave it.
    couloir_pool pool;
    // The bytes asked for.
    uint64_t size;
    // Those with rounding and padding.
    uint64_t len;
    // The `aclrtStream` that it was allocated on. A free does not tell.
    void *stream;
    // The `couloir_private_set_number` of its set, or 0. A free does not tell.
    uint64_t set_number;
    // The device's number.
    uint32_t device;
} couloir_torch_npu_block;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The level that a pool with these settings has, once the environment is read.
couloir_status couloir_python_check_level(const couloir_config *config, couloir_check *level);

// The calling thread begins the operator with this `name`. Only `COULOIR_CHECK_OPERATORS` needs its operands yet.
void couloir_python_begin_operator(const char *name, const couloir_operand *operands, size_t count);

// It ends the last that it began.
void couloir_python_end_operator(const couloir_operand *operands, size_t count);

// Makes the check of the exit now, while the devices are still open, and after their work.
void couloir_python_check_at_exit(void);

// Calls `couloir_pool_decay_in_background` once the frame `forker` runs again. It is for the main thread.
void couloir_python_decay_after_fork(couloir_pool pool,
                                     uint64_t delay_ms,
                                     couloir_add_pending_call add_pending_call,
                                     couloir_get_frame get_frame,
                                     void *forker);

// Has messages passed on by `courier`, and forgets any that a parent process had queued.
couloir_status couloir_python_route_log(couloir_courier courier);

// Waits for the courier. Later messages go only to standard error.
void couloir_python_end_log(void);

// Says whether `logging` has a handler for couloir's messages, which then stay off standard error.
void couloir_python_set_has_handlers(bool has_handlers);

// For the courier: the oldest message, which lasts until the next call, or NULL if the courier is to end.
const char *couloir_python_next_message(couloir_log_level *level);

// The most detailed level that `COULOIR_LOG` asks for: 0 for `off`, and -1 if it is not set.
int couloir_python_named_log_level(void);

// Logs the failure of a call that has no way to return it, under the name of a `framework`.
void couloir_python_log_error(const char *framework, const char *message);

// Makes a NumPy `PyDataMem_Handler` named "couloir" over a pool of host memory, to be wrapped in a capsule for
// `PyDataMem_SetHandler`. It is never freed, since every array refers to its handler; the pool must not be destroyed
// while an array is in it. When an allocation gives NULL, `couloir_last_error` says why.
//
// If the pool is of the host's ordinary memory and neither records nor checks each block, arrays below 1 KiB come from a heap beside it, and
// count in neither its figures nor its limit. `huge_pages` is NumPy's switch, which decides for arrays of 4 MiB or more,
// unless the pool has chosen always or never.
couloir_status couloir_numpy_handler(couloir_pool pool,
                                     bool huge_pages,
                                     void **handler);

// From now on a thread is known by its Python frames, if it has any.
void couloir_python_follow_frames(const couloir_python_layout *layout);

// Writes the profile of the exit, before the interpreter frees what the program holds.
void couloir_python_write_profile_at_exit(void);

// Reads a size such as "24GiB", "1.5 GB", "512m" or "4096", as `COULOIR_LIMIT` is read. Every unit is a power of
// 1,024.
couloir_status couloir_parse_size(const char *text, uint64_t *size);

// What `COULOIR_INIT` gives, for a caller that has no preprocessor.
couloir_status couloir_default_config(couloir_config *config);

// Like `couloir_pool_export` to any process, in torch_npu's format if that can hold it.
// `offset` gets the place of `addr` in what an import gives.
couloir_status couloir_torch_npu_export(couloir_pool pool,
                                        const void *addr,
                                        uint64_t len,
                                        uint64_t *offset,
                                        couloir_export *exported);

// Like `couloir_pool_import`, and also takes torch_npu's format.
couloir_status couloir_torch_npu_import(couloir_pool pool, const void *data, size_t len, couloir_import *imported);

// Loads ACL, once, and opens no pool yet. The `limit` of `config` becomes each device's. The pools take their fences from
// `events`, so that a free need not drain the launch queue.
couloir_status couloir_torch_npu_open(const couloir_config *config,
                                      couloir_relief relieve,
                                      const couloir_event_queue *events);

// Opens the pool of a `region` on `device`, or for NULL the main one. Call it once for each, and do not destroy the handle.
// The devices in use get access to each other's pages, so that torch_npu's own copies between them work.
couloir_status couloir_torch_npu_pool(uint32_t device,
                                      const char *region,
                                      couloir_pool *pool);

// Likewise, for a pool of its own that gives segments to torch_npu's allocator. `config` names the device.
couloir_status couloir_torch_npu_segment_pool(const couloir_config *config,
                                              couloir_relief relieve,
                                              couloir_pool *pool);

// Frees a segment of such a pool: now, or when its exports have ended.
couloir_status couloir_torch_npu_free_segment(couloir_pool pool, void *addr);

// The common case of `couloir_pool_allocate_with`: from the main pool of `device`, which is open, on an `aclrtStream`.
couloir_status couloir_torch_npu_allocate(uint32_t device,
                                          uint64_t size,
                                          void *stream,
                                          couloir_range *block);

// Frees the block at `addr`, in the main pool or a region of any device: now, or when its exports have ended. It
// is quickest for the main pool of the `likely` device.
couloir_status couloir_torch_npu_free(void *addr, uint32_t likely, couloir_torch_npu_block *block);

// Whether a live block starts at `addr`, in those pools. If so it fills `block`.
bool couloir_torch_npu_find(const void *addr, couloir_torch_npu_block *block);

// Like `couloir_device_stats`, for those pools alone. torch_npu counts a segment pool's memory itself.
couloir_status couloir_torch_npu_stats(uint32_t device, couloir_stats *stats);

// Changes the limit of every device, whether or not it has a pool; 0 removes it.
couloir_status couloir_torch_npu_set_limit(uint64_t limit);

// Lets the requests of `stream` have a set's free memory rather than run out, or for NULL stops that.
couloir_status couloir_torch_npu_lend_set(couloir_private_set set, const couloir_stream *stream);

// Starts or stops a journal of the addresses at which the pool's memory comes and goes.
couloir_status couloir_torch_npu_keep_journal(couloir_pool pool, bool on);

// Takes the oldest entry out of that journal, and returns whether there was one.
bool couloir_torch_npu_next_change(couloir_pool pool, couloir_range *range, bool *has_come);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* COULOIR_PYTHON_H */
