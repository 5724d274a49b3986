/* couloir: a memory manager for Huawei Ascend accelerators and their hosts. MIT OR Apache-2.0.
 *
 * Most programs need only these eight calls:
 *
 *     couloir_pool_open(NULL, &pool)                      an Ascend device if one answers, otherwise the host
 *     couloir_pool_allocate(pool, size, 0, &on, &addr)    in the order of a stream: couloir_stream on = {aclrt_stream, NULL}
 *     couloir_pool_free(pool, addr)                       after the work queued on that stream; it does not wait
 *     couloir_pool_retire_stream(pool, &on)               before you destroy a stream that the pool has seen
 *     couloir_pool_trim(pool, 0, NULL)                    gives idle memory back
 *     couloir_pool_stats(pool, &stats)                    live, held and peak bytes
 *     couloir_pool_destroy(pool)
 *     couloir_last_error()                                why a call did not return COULOIR_OK
 *
 * For more: couloir_arena (blocks freed together), couloir_keyed (blocks shared by name), couloir_ascend (several
 * devices, and copies), couloir_device (all the pools of one) and
 * couloir_placer and couloir_bare_pool (firmware). The couloir_manager, couloir_lender and couloir_gmem calls
 * have the shapes of Huawei's own, and are for porting code that uses those.
 *
 * Errors. A call returns COULOIR_OK, which is 0, or the kind of failure; couloir_last_error() then explains it.
 * A failure leaves live blocks intact, and sets a result to zero unless that is a struct with a struct_size. A
 * double, foreign or interior free is an error, never corruption; but once an address has been handed out again,
 * freeing it frees the new block. Nothing unwinds into the caller.
 *
 * Handles are small structs, passed by value; all zeros is the null handle. Each one that a call gives you is
 * yours, unless it says otherwise, to be passed once to the _destroy call of its type. A null, destroyed or made-up
 * handle gives COULOIR_BAD_HANDLE, even while another thread is destroying it: a destroy waits for the calls in
 * progress. Up to 4,194,303 can be open at once.
 *
 * Pointers. Strings, structs and buffers are borrowed for the call alone, unless it says otherwise. NULL gives
 * COULOIR_INVALID_ARGUMENT, except where a call gives it a meaning. Any other pointer must be valid and aligned,
 * a buffer as long as is said, and a stream or context alive: those cannot be checked. The two sides of a copy
 * must not overlap, and nothing else may write to them meanwhile. The address of a block on a device is not a
 * pointer that the CPU can follow.
 *
 * Threads. Any call can be made from any thread, at the same time as any other, and a block can be freed on
 * another thread than its own. Only an arena, a placer and a bare pool serve one call at a time, and give
 * COULOIR_BUSY to a second. No call may be made from a signal handler, apart from those of the last two. After fork(),
 * host pools work in the child, and device pools give COULOIR_FORKED.
 *
 * Waiting. No call has a deadline unless you set couloir_config.timeout. An allocation waits only where it would
 * otherwise run out of memory, and no stream is made to wait for memory.
 *
 * Versions. A struct from another version's header is read correctly or refused, never misread. CHANGELOG.md has the
 * step to take for each change.
 *
 * Bare metal. A library built without its `std` feature has couloir_version, couloir_status_name and the
 * couloir_placer, couloir_bare_pool and couloir_inventory calls. Define COULOIR_NO_STD to hide the rest. */

#ifndef COULOIR_H
#define COULOIR_H

/* Generated from ffi-shell/src by ffi-shell/generate-header.sh. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A struct with its struct_size set, and the defaults. Start every struct that has a struct_size this way, results too:
// `couloir_stats stats = COULOIR_INIT(couloir_stats);`
#ifdef __cplusplus
#define COULOIR_INIT(type) \
    ([] { type value{}; value.struct_size = sizeof value; COULOIR_DEFAULTS_##type(COULOIR_SET_) return value; }())
#define COULOIR_SET_(field, initial) value.field = initial;
#else
#define COULOIR_INIT(type) {.struct_size = sizeof(type) COULOIR_DEFAULTS_##type(COULOIR_SET_)}
#define COULOIR_SET_(field, initial) , .field = initial
#endif

// The defaults that are not zero.
#define COULOIR_DEFAULTS_couloir_config(SET) \
    SET(edition, COULOIR_CONFIG_EDITION) SET(device, COULOIR_ANY_DEVICE) SET(headroom, COULOIR_UNSET) \
    SET(idle_budget, COULOIR_UNSET) SET(timeout, -1) SET(numa_node, -1) SET(stitch, true) SET(tail_padding, true) \
    SET(use_env, true)
#define COULOIR_DEFAULTS_couloir_allocator_manager(SET)
#define COULOIR_DEFAULTS_couloir_arena_config(SET)
#define COULOIR_DEFAULTS_couloir_arena_usage(SET)
#define COULOIR_DEFAULTS_couloir_backend(SET)
#define COULOIR_DEFAULTS_couloir_properties(SET)
#define COULOIR_DEFAULTS_couloir_request(SET)
#define COULOIR_DEFAULTS_couloir_stats(SET)
#define COULOIR_DEFAULTS_couloir_transport(SET)

// The bytes of buffer that are enough for a placer of at most `blocks` live blocks in `ranges` ranges.
#define COULOIR_PLACER_BYTES(blocks, ranges) (6144 + 128 * (size_t)(blocks) + 384 * (size_t)(ranges))

// Likewise for a bare pool. Its `blocks` include those of its `keys`, each of up to 46 bytes, and one for each of its
// reservations and retired ranges. Its reservations have addresses for `pages` pages in all.
#define COULOIR_BARE_POOL_BYTES(blocks, keys, pages) \
    (20480 + 160 * (size_t)(blocks) + 512 * (size_t)(keys) + (size_t)(pages) / 8)

// The length of a saved list of so many ranges, reservations, blocks and retired ranges, and of keys that have `key_bytes`
// in all. A key is two entries.
#define COULOIR_INVENTORY_BYTES(entries, key_bytes) (56 + 32 * (size_t)(entries) + (size_t)(key_bytes))

// From a callback: no memory or addresses are left. The pool makes room, or asks for less, and tries again.
#define COULOIR_FAULT_EXHAUSTED -1000001

// From a callback: it cannot do this. From `wait` or `quiesce` it says that waiting would spoil a capture.
#define COULOIR_FAULT_UNSUPPORTED -1000002

#ifndef COULOIR_NO_STD
// In place of a device's number: the block's own device if couloir knows the block, and otherwise the calling
// thread's.
#define COULOIR_ANY_DEVICE -1

// In place of a number of bytes that may be 0: the default.
#define COULOIR_UNSET 18446744073709551615ull

// Tells this header's `couloir_config` from an older one's, and from one that was only zeroed.
#define COULOIR_CONFIG_EDITION 1668218882

// In place of a process's id: every process that can use the device.
#define COULOIR_ANY_PROCESS 18446744073709551615ull

// The unit in which GMem backs and drops memory.
#define COULOIR_GMEM_PAGE_SIZE 2097152

// Maps a variable for no device, which every chip and kernel allows.
#define COULOIR_VARIABLE_HOST_ONLY 1

// Uses GraphEngine's name for the shared-memory object, which has no user or job in it, to share it with a
// GraphEngine process. Such an object is never removed.
#define COULOIR_VARIABLE_GE_NAME 2
#endif

// The most placers that can be open at once.
#define COULOIR_MAX_PLACERS 64

// The most bare pools that can be open at once.
#define COULOIR_MAX_BARE_POOLS 16

#ifndef COULOIR_NO_STD
// What ran short when a call gave `COULOIR_OUT_OF_MEMORY`.
typedef uint32_t couloir_shortage;
#endif

// `COULOIR_OK` or the kind of failure. Later versions may add kinds.
typedef int32_t couloir_status;

#ifndef COULOIR_NO_STD
// The memory that some pools of one device may hold between them. One that runs short takes the others' idle pages.
typedef struct {
    // Opaque; 0 is the null handle.
    uint64_t id;
} couloir_budget;

// How much a message matters.
typedef uint32_t couloir_log_level;

// Receives one message, with no newline at its end, which lasts for the call. It runs on any thread, also inside an
// allocation, and must neither throw nor call couloir.
typedef void (*couloir_log_handler)(void *context, couloir_log_level level, const char *message);

// A source of memory that couloir can open by name.
typedef uint32_t couloir_backend_kind;

// What a pool gives up in order to hold less.
typedef uint32_t couloir_mode;

// When the host's memory is in transparent huge pages. One touch makes all 2 MiB of such a page resident.
typedef uint32_t couloir_huge_pages;

// How hard a pool looks for memory bugs in the code that uses its blocks.
typedef uint64_t couloir_check;

// The settings of a pool. Start from `COULOIR_INIT(couloir_config)`. A field that is left as that sets it takes its
// environment variable, if that is set: `COULOIR_` and the name in capitals, such as `COULOIR_PAGE_SIZE`.
typedef struct {
    // See `COULOIR_INIT`.
    size_t struct_size;
    // Likewise.
    uint32_t edition;
    // A backend that is named never falls back.
    couloir_backend_kind backend;
    // What the pool gives up in order to hold less.
    couloir_mode mode;
    // The device's number. Default: `COULOIR_ANY_DEVICE`.
    int32_t device;
    // The most bytes that the pool may hold. `COULOIR_LIMIT` bounds all the pools of a device together, beside this.
    // Default: 0, for no limit.
    uint64_t limit;
    // Device memory that the pool leaves to others for as long as idle memory can serve instead. No request is refused
    // for it, and it means nothing where the backend cannot tell what is free. Default: `COULOIR_UNSET`, which on an
    // Ascend device or another shared one is a sixteenth of it, up to 2 GiB, and otherwise none.
    uint64_t headroom;
    // A budget to share with other pools, in place of `limit`. It has no variable.
    couloir_budget budget;
    // The one size of all pages: a power of two no smaller than the backend's page. Larger pages take fewer driver
    // calls and waste more. Default: 0, for the backend's, but a steady pool that stitches takes longer ones as it grows.
    uint64_t page_size;
    // Every block starts on, and takes, a multiple of this power of two. Default: 0, for the backend's alignment.
    uint64_t alignment;
    // Eager free: a free that leaves more idle bytes than this gives the excess back, as far as it can without
    // waiting. Default: `COULOIR_UNSET`, which keeps everything.
    uint64_t idle_budget;
    // The most seconds that one call waits in all, for queued work and for other threads. A call that runs out of time
    // loses nothing, and can be repeated. Default: -1, for no deadline.
    double timeout;
    // The path of the ACL library, in place of the search.
    const char *acl_lib;
    // Likewise for GMem.
    const char *gmem_lib;
    // Likewise for HCCL.
    const char *hccl_lib;
    // A file to record to, as `couloir_pool_record` does.
    const char *trace;
    // This and the next three are for the host backend.
    couloir_huge_pages huge_pages;
    // Takes memory only from this NUMA node. Default: -1, for any.
    int32_t numa_node;
    // Takes the whole `limit` up front, from the huge pages that are set aside for hugetlbfs.
    bool hugetlb;
    // Takes the whole `limit` up front, faulted in and locked.
    bool locked;
    // Whether idle pages are mapped at a second address to make a block, where the backend can. That needs no wait or
    // unmap, as moving them does. Default: true.
    bool stitch;
    // Gives each block of a pool that stitches few pages, of up to 1 GiB, so that suspending and resuming take few
    // driver calls. Freed memory is then reused less well. It gives way to `page_size`.
    bool large_pages;
    // Whether a block gets the bytes that kernels may touch past its end. Turn it off only under an allocator that pads
    // its own blocks. Default: true.
    bool tail_padding;
    // For a framework with PyTorch's rule: any stream may use a block without saying so, provided that the block's own
    // stream waits for that work before its next use, and a launch may follow the free. A freed block then goes to nothing
    // but its own stream until the pool has waited for the whole device.
    bool undeclared_uses;
    // Whether the environment is read at all. Default: true.
    bool use_env;
    // Takes an Ascend device's pages from its memory for peers. A 310P needs that for another device to reach them.
    bool p2p_pages;
    // A bug that is found is written to standard error, and ends the process: see `couloir_catch_memory_bugs`.
    couloir_check check;
} couloir_config;

// A thread-safe caching allocator for one device's or the host's memory.
typedef struct {
    // Opaque; 0 is the null handle.
    uint64_t id;
} couloir_pool;

// What becomes of the bytes in a pool's blocks while it is suspended.
typedef uint32_t couloir_contents;

// A queue of device work, which stays the caller's. A pool learns of it when a call first names it, and may record
// fences on it from any thread until `couloir_pool_retire_stream`. The host backend ignores streams.
typedef struct {
    // The driver's handle, such as an `aclrtStream`. NULL is the context's default stream.
    void *handle;
    // The `aclrtContext` that owns the stream, or NULL for the default context of the pool's device.
    void *context;
} couloir_stream;

// The memory that one or more captured graphs use, freed temporaries included. It works only with the pool
// handle that made it.
typedef struct {
    // Opaque; 0 is the null handle.
    uint64_t id;
} couloir_private_set;

// All that can be said of a block to allocate.
typedef struct {
    // See `COULOIR_INIT`.
    size_t struct_size;
    // As for `couloir_pool_allocate`.
    uint64_t size;
    // Likewise.
    uint64_t align;
    // Likewise.
    const couloir_stream *stream;
    // Unless it is null, the block comes from this set, whether or not its stream is being captured. Once it is freed,
    // only that set gets its memory.
    couloir_private_set set;
    // Unless it is NULL, the block starts here, or the call gives `COULOIR_NO_ROOM`. It waits for earlier owners' work if
    // it must. A set keeps its addresses, so this can bring back any block that the set once had.
    void *at;
    // Whether the block gets new pages, or a new segment, that no other block will ever have, so that a process that it
    // is exported to sees nothing else. Each such block costs driver calls, and it cannot be in a set.
    bool own_pages;
    // For a block with no stream: it gets memory whose work has finished, so that any stream may use it at once. You name
    // each stream that does to `couloir_pool_use_on`, and its free comes after those alone.
    bool declared;
    // Zero; later versions may give it a meaning.
    uint8_t reserved[6];
} couloir_request;

// A block, a mapping or another run of addresses.
typedef struct {
    // Where it starts.
    void *addr;
    // How long it is. For a pool's block, the bytes that were asked for, unless a call says otherwise.
    uint64_t len;
} couloir_range;

// Keeps a block allocated and backed.
typedef struct {
    // Opaque; 0 is the null handle.
    uint64_t id;
} couloir_pin;

// Keeps a block where other processes can import it.
typedef struct {
    // Opaque; 0 is the null handle.
    uint64_t id;
} couloir_export;

// Another process's memory, mapped here. It stays valid even if that process dies.
typedef struct {
    // Opaque; 0 is the null handle.
    uint64_t id;
} couloir_import;

// How a backend supplies memory.
typedef uint32_t couloir_memory_kind;

// Any device, as callbacks. Set those of your `kind`, and leave the rest NULL.
//
// Each gets `user` first, and returns 0, a `COULOIR_FAULT_` value, or an error code of its own, which the pool's
// caller sees as `COULOIR_DRIVER_ERROR`. One that fails must have changed nothing. No address may be NULL.
//
// The pool holds no lock during a callback. So callbacks may block, may call couloir, even on the same pool, and
// may run on several threads at once, though never on the same addresses or fence. They must not throw or
// `longjmp`. The pool gives memory back only after it has seen the work on it finish.
typedef struct {
    // See `COULOIR_INIT`.
    size_t struct_size;
    // Passed to every callback. It must stay valid until `destroy` is called.
    void *user;
    // A short name for reports, which is copied. Default: "callbacks".
    const char *name;
    // How memory is supplied.
    couloir_memory_kind kind;
    // The CPU can use the addresses as pointers, so even its own stream reuses a block only once the work on it
    // has finished.
    bool is_host_memory;
    // Newly mapped pages read as zero.
    bool zeroed;
    // `map` and `unmap` take a run of pages, all or nothing. Otherwise, and always in a pool that stitches, they get
    // one page a call.
    bool maps_runs;
    // The memory and the callbacks still work in a forked child.
    bool survives_fork;
    // Every block starts on, and takes, a multiple of this power of two. Default: 64.
    uint64_t alignment;
    // Bytes that every block owns beyond its size.
    uint64_t tail_padding;
    // The smallest page, or the unit of segment sizes: a power of two. Default: 2 MiB.
    uint64_t page_size;
    // How many addresses to reserve at a time. Default: 64 GiB.
    uint64_t reservation;
    // The most that one reservation or segment can be. Default: no limit.
    uint64_t largest_region;
    // Segments: allocates `len` bytes.
    int32_t (*allocate_segment)(void *user, uint64_t len, void **addr);
    // Segments: frees one whole segment.
    int32_t (*free_segment)(void *user, void *addr, uint64_t len);
    // Pages: reserves `len` addresses, starting on a multiple of `page_size`.
    int32_t (*reserve)(void *user, uint64_t len, void **addr);
    // Pages: releases one whole reservation, in which nothing is mapped.
    int32_t (*release)(void *user, void *addr, uint64_t len);
    // Pages: puts memory behind reserved addresses.
    int32_t (*map)(void *user, void *addr, uint64_t len);
    // Pages: gives the memory back to the device, and keeps the addresses.
    int32_t (*unmap)(void *user, void *addr, uint64_t len);
    // Pages, optional: takes the memory from behind the page at `from` and puts it behind `to`; its contents do
    // not matter. If it fails and cannot put the page back, it releases the page and sets `*source_lost`.
    int32_t (*move_page)(void *user, void *from, void *to, uint64_t len, bool *source_lost);
    // Fences: records one after the work queued on `stream` so far. Set `record`, `query` and `wait` together;
    // without them the pool ignores streams.
    int32_t (*record)(void *user, const couloir_stream *stream, uint64_t *fence);
    // Fences: whether one has passed, without blocking.
    int32_t (*query)(void *user, uint64_t fence, bool *passed);
    // Fences: blocks until one has passed or the time is over.
    int32_t (*wait)(void *user, uint64_t fence, uint64_t timeout_ms, bool *passed);
    // Must be NULL.
    void (*reserved_2)(void);
    // Fences, optional: the pool is done with one, which may not have passed.
    void (*discard)(void *user, uint64_t fence);
    // Optional: waits for all the work queued so far, on streams that the pool was never told of too. It comes before a
    // suspend or destroy, and before memory that any stream may have used goes to another owner or back to the backend.
    int32_t (*quiesce)(void *user);
    // Optional: the device's free and total bytes, for headroom and error reports.
    int32_t (*memory_info)(void *user, uint64_t *free_bytes, uint64_t *total_bytes);
    // Optional, and not needed for host memory: copies from the device at once, without waiting for queued work.
    int32_t (*read)(void *user, const void *addr, void *bytes, size_t len);
    // Likewise, to the device. Saving a suspended pool's contents needs both.
    int32_t (*write)(void *user, void *addr, const void *bytes, size_t len);
    // Optional: the last callback, made once the pool and all that was made from it are destroyed. It is not
    // made if opening the pool fails, nor in a forked child unless `survives_fork`.
    void (*destroy)(void *user);
    // Pages, optional: maps the one `page`, as it was given to `map`, at the reserved addresses from `to` as well.
    // Set it together with `unalias`. The pool then stitches blocks from idle pages, and its pages have several
    // lengths: the `len` of `map`, `unmap`, `move_page` and these two can be any multiple of `page_size`.
    //
    // Each byte is used through one address at a time, in stream order, and what is written through one address is
    // never read through another. Different bytes of a page may be in use through different addresses at once, if
    // they lie in different 4 KiB blocks. It may be called during a graph capture.
    int32_t (*alias)(void *user, void *page, void *to, uint64_t len);
    // Pages, optional: removes the one mapping that `alias` made at `addr`, and keeps the addresses. The page stays
    // where else it is mapped, and may be in use there. The pool removes all of a page's aliases before it unmaps
    // or moves the page.
    int32_t (*unalias)(void *user, void *addr, uint64_t len);
    // Others allocate from this device too, so by default the pool leaves them a `headroom`. It needs
    // `memory_info`.
    bool is_shared_device;
    // Must be zero.
    uint8_t reserved[7];
} couloir_backend;

// A pool's counters at one moment.
typedef struct {
    // See `COULOIR_INIT`.
    size_t struct_size;
    // Bytes asked for and not freed.
    uint64_t live_bytes;
    // The most that `live_bytes` has been.
    uint64_t peak_live_bytes;
    // Bytes in live blocks, with rounding and padding.
    uint64_t block_bytes;
    // The most that `block_bytes` has been.
    uint64_t peak_block_bytes;
    // Bytes taken from the backend, resident or not, or added as fixed ranges.
    uint64_t held_bytes;
    // The most that `held_bytes` has been.
    uint64_t peak_held_bytes;
    // Freed bytes whose work is not known to have finished.
    uint64_t pending_bytes;
    // Held bytes in pages or segments that no block touches, pending or not.
    uint64_t idle_bytes;
    // Blocks that are live.
    uint64_t live_blocks;
    // Blocks ever allocated.
    uint64_t allocations;
    // Bytes ever asked for, in blocks that were allocated.
    uint64_t cumulative_bytes;
    // Allocations that ran out of memory.
    uint64_t failures;
    // Calls to the backend.
    uint64_t driver_calls;
    // Pages moved from under a hole to under a block.
    uint64_t moves;
    // The bytes in those pages.
    uint64_t moved_bytes;
    // Times that the host blocked on a stream, or on the whole device.
    uint64_t host_waits;
    // Zero.
    uint64_t reserved;
    // Fixed ranges, segments or reservations, those of views included.
    uint64_t regions;
    // Bytes of bookkeeping.
    uint64_t table_bytes;
    // Bytes ever mapped at a second address, to stitch a block.
    uint64_t stitched_bytes;
    // Bytes that are mapped at a second address now, for live blocks or for later ones.
    uint64_t view_bytes;
    // The most that all the pools of its budget have held together.
    uint64_t peak_budget_bytes;
    // Bytes ever taken from the backend, or added as fixed ranges.
    uint64_t taken_bytes;
    // Pages, segments or fixed ranges ever taken.
    uint64_t pages_taken;
    // Those that have gone back.
    uint64_t pages_returned;
    // Bytes of other processes' pages and segments that this process has mapped on the pool's device.
    uint64_t imported_bytes;
} couloir_stats;

// The fixed facts about a pool.
typedef struct {
    // See `COULOIR_INIT`.
    size_t struct_size;
    // "host", "acl", "gmem" or the name of a `couloir_backend`. The string is static.
    const char *backend_name;
    // Every block starts on a multiple of this.
    uint64_t alignment;
    // Bytes that every block owns beyond its size.
    uint64_t tail_padding;
    // The unit in which the pool takes memory and gives it back. If it stitches, a page can be several of these.
    uint64_t page_size;
    // How the backend supplies memory.
    couloir_memory_kind kind;
    // What the pool gives up in order to hold less.
    couloir_mode mode;
    // Whether the CPU can use the pool's addresses as pointers.
    bool is_host_memory;
    // Whether the pool maps idle pages at a second address to make a block.
    bool stitches;
    // Zero; later versions may give it a meaning.
    uint8_t reserved[6];
} couloir_properties;

// What some of a pool's addresses are used for. Later versions may add kinds.
typedef uint32_t couloir_extent_kind;

// One step of a walk over a pool.
typedef struct {
    // Set by couloir. Later versions may add fields.
    size_t struct_size;
    // The addresses, with any rounding and padding.
    couloir_range range;
    // The bytes that a live block asked for, and otherwise 0.
    uint64_t size;
    // The `couloir_private_set_number` of the set that has this block or hole, or 0.
    uint64_t set_number;
    // What the addresses are used for.
    couloir_extent_kind kind;
} couloir_extent;

// An arena's settings.
typedef struct {
    // See `COULOIR_INIT`.
    size_t struct_size;
    // The stream whose work uses the blocks. Without one, a reset says that the work on them is done.
    const couloir_stream *stream;
    // The most that the blocks may take, counting the alignment and padding between them. Default: no limit.
    uint64_t quota;
    // The size of the first chunk taken from the pool. Later ones double, up to 8 MiB. Default: 256 KiB.
    uint64_t chunk_size;
} couloir_arena_config;

// A bump allocator for the blocks of one session or request, which are all freed together. It serves one call at
// a time: one that overlaps another gives `COULOIR_BUSY`, so give each thread its own.
typedef struct {
    // Opaque; 0 is the null handle.
    uint64_t id;
} couloir_arena;

// A point to rewind an arena to; it needs no destroying. It gives `COULOIR_BAD_HANDLE` once the arena has been
// reset, or rewound to an earlier one.
typedef struct {
    // Opaque.
    uint64_t parts[4];
} couloir_mark;

// What an arena has taken.
typedef struct {
    // See `COULOIR_INIT`.
    size_t struct_size;
    // Bytes in blocks, with their alignment and padding.
    uint64_t used_bytes;
    // Bytes in chunks.
    uint64_t held_bytes;
    // The number of chunks.
    uint64_t chunks;
} couloir_arena_usage;

// A table of named blocks that their users share, such as a model's weights. Any `key_len` bytes are a key.
typedef struct {
    // Opaque; 0 is the null handle.
    uint64_t id;
} couloir_keyed;

// The block under a key.
typedef struct {
    // Where it starts.
    void *addr;
    // The size that its first user asked for.
    uint64_t size;
    // Its users. One, after an acquire, means that the block is new.
    uint64_t count;
    // Zero; later versions may give it a meaning.
    uint64_t reserved[2];
} couloir_key_info;

// One accelerator, as this process uses it, whichever call opened a pool there. Its pools share one limit, take each other's
// idle memory when the device is short, and all keep from waiting during a capture.
typedef struct {
    // Opaque; 0 is the null handle.
    uint64_t id;
} couloir_device;

// A kind of device memory.
typedef uint32_t couloir_memory_type;

// An ACL stream that any thread may use under any context, and that needs no retiring from pools.
typedef struct {
    // Opaque; 0 is the null handle.
    uint64_t id;
} couloir_acl_stream;

// For porting: the memory of a process's devices, by type, as GraphEngine's `MemManager` has it. The plain, keyed,
// caching and session blocks of one type and device share one pool.
//
// In its calls `device` selects the device; `COULOIR_ANY_DEVICE` is the calling thread's, or in a free the block's
// own. A `purpose` is what `couloir_manager_usage` lists a block under, and may be NULL. Until it is initialized,
// and after it is finalized, its calls give `COULOIR_WRONG_STATE`.
typedef struct {
    // Opaque; 0 is the null handle.
    uint64_t id;
} couloir_manager;

// GraphEngine's `rtMemType_t`; <couloir/ge.hpp> names them all. Any value can be passed, and is checked.
typedef uint32_t couloir_rt_mem_type;

// Live memory that has one owner and purpose.
typedef struct {
    // The size of this struct in the library's version.
    size_t struct_size;
    // All of it on one line, with its key, session or name.
    const char *description;
    // What it is for.
    const char *purpose;
    // The type that it was asked for under.
    couloir_rt_mem_type memory;
    // Its device, or `COULOIR_ANY_DEVICE` for ordinary or shared host memory.
    int32_t device;
    // Its size. The blocks of an RDMA pool are counted in the pool's holding too.
    uint64_t bytes;
    // The number of blocks or chunks.
    uint64_t blocks;
} couloir_holding;

// An embedder's hooks into a manager's life, and its own source of memory. Each may be NULL. They run on any
// thread and must not throw; one that calls back to initialize, finalize or open something gets `COULOIR_BUSY`.
typedef struct {
    // See `COULOIR_INIT`.
    size_t struct_size;
    // Passed to the hooks. It must stay valid until they are replaced and the manager has been finalized.
    void *user;
    // Called before `count` types can be used. Anything but 0 fails the call that caused it.
    int32_t (*initialize)(void *user, const couloir_rt_mem_type *types, size_t count);
    // Called once for each type and device, when it is first used. Its blocks are then cut from the segments of the
    // allocator that this returns; NULL leaves them on the driver.
    void *(*create_allocator)(void *user, uint32_t device, couloir_rt_mem_type memory);
    // Needed with `create_allocator`: a segment of that device and type, or NULL if there is no room.
    void *(*allocate_segment)(void *allocator, uint64_t size);
    // Needed with `create_allocator`: takes back a segment whose work has finished.
    void (*free_segment)(void *allocator, void *addr, uint64_t size);
    // Optional with `create_allocator`: the manager is done with that allocator.
    void (*destroy_allocator)(void *allocator);
    // Called after a device's idle memory has gone back.
    void (*release_resource)(void *user, uint32_t device);
    // Called last, when the manager is finalized.
    void (*finalize)(void *user);
} couloir_allocator_manager;

// Memory that is opened to remote peers.
typedef struct {
    // Where it starts.
    void *addr;
    // How long it is.
    uint64_t len;
    // Its device, or `COULOIR_ANY_DEVICE` if the CPU can use the addresses as pointers.
    int32_t device;
} couloir_region;

// A network library that gives remote peers access to memory. Its callbacks return 0 or a code of their own.
typedef struct {
    // See `COULOIR_INIT`.
    size_t struct_size;
    // Passed to the callbacks. It must stay valid until they are replaced and the manager has been finalized.
    void *user;
    // Registers all of the regions, or none.
    int32_t (*register_regions)(void *user, const couloir_region *regions, size_t count);
    // Optional: ends all remote access to the regions of one `register_regions` call. Unless it succeeds, the
    // manager never frees them.
    int32_t (*deregister_regions)(void *user, const couloir_region *regions, size_t count);
} couloir_transport;

// A host variable that processes share. Other processes and the device can change its bytes at any time.
typedef struct {
    // The address by which the host reaches it.
    void *addr;
    // The address by which the device reaches it, or NULL if it is host-only.
    void *device_addr;
    // Its size, with GraphEngine's padding.
    uint64_t size;
    // Whether this manager made it, rather than attached to it.
    bool is_new;
    // Zero; later versions may give it a meaning.
    uint8_t reserved[23];
} couloir_variable;
#endif

// What an entry of a saved list stands for. Later versions may add kinds.
typedef uint32_t couloir_entry_kind;

// One entry of a saved list. What does not apply to its kind is zero.
typedef struct {
    // Where it starts.
    uint64_t addr;
    // How long it is. For a pool's block or key, the bytes that were asked for.
    uint64_t len;
    // A key's users.
    uint64_t count;
    // A key's bytes, which lie in the list.
    const char *key;
    // How many they are.
    size_t key_len;
    // What it stands for.
    couloir_entry_kind kind;
    // A block's tag.
    uint16_t tag;
} couloir_entry;

// Hands out blocks from fixed address ranges that it never reads or writes, with its bookkeeping in a buffer of
// the caller's. It has no streams or pages, and needs no OS.
//
// Its calls never wait: one that overlaps another on the same placer, from a thread or an interrupt, gives
// `COULOIR_BUSY`. To share a placer, put your own lock around it.
typedef struct {
    // Opaque; 0 is the null handle.
    uint64_t id;
} couloir_placer;

// A placer's counters, in bytes with rounding.
typedef struct {
    // All its ranges.
    uint64_t capacity;
    // Its live blocks.
    uint64_t used;
    // The most that `used` has been.
    uint64_t peak_used;
    // The largest size that can be allocated now at the unit's alignment.
    uint64_t largest_available;
    // What has been retired, and no block has. It counts in `capacity`.
    uint64_t retired;
    // What is to be retired when its blocks are freed.
    uint64_t retiring;
    // Zero; later versions may give it a meaning.
    uint64_t reserved[2];
} couloir_placer_usage;

// A device with pages, as callbacks. Start from all zeros, which are the defaults.
//
// Each callback gets `user` first, and returns 0, a `COULOIR_FAULT_` value, or an error code of its own, which the pool's
// caller sees as `COULOIR_DRIVER_ERROR`. One that fails must have changed nothing. None may throw or `longjmp`.
typedef struct {
    // The size of every page: a power of two. Default: 2 MiB.
    uint64_t page_size;
    // Every block starts on, and takes, a multiple of this power of two. Default: 64.
    uint64_t alignment;
    // The most addresses to reserve at a time, and so the largest block. Default: 64 GiB.
    uint64_t reservation;
    // Must be zero.
    uint64_t reserved[4];
    // Passed to every callback.
    void *user;
    // Reserves `len` addresses, starting on a multiple of `page_size`. The pool makes several reservations: small blocks
    // have their own, of a 64th of `reservation`.
    int32_t (*reserve)(void *user, uint64_t len, uint64_t *addr);
    // Releases one whole reservation, in which nothing is mapped.
    int32_t (*release)(void *user, uint64_t addr, uint64_t len);
    // Puts memory behind one page of reserved addresses.
    int32_t (*map)(void *user, uint64_t addr);
    // Gives one page's memory back to the device, and keeps the addresses.
    int32_t (*unmap)(void *user, uint64_t addr);
    // To restore: takes a reservation from before a restart again, and leaves what is mapped in it as it is. If the
    // restore fails it is not released, and may be asked for again.
    int32_t (*reserve_at)(void *user, uint64_t addr, uint64_t len);
    // To restore: whether one page of such a reservation still has its memory.
    int32_t (*is_mapped)(void *user, uint64_t addr, bool *mapped);
    // Optional: waits for all the device's work. It comes before a restore, and before a destroy with live blocks.
    int32_t (*quiesce)(void *user);
} couloir_mmu;

// A pool of pages with a table of keyed blocks, whose bookkeeping is in a buffer of the caller's. It needs no OS. It has
// no streams, so free a block only once the work on it has finished.
//
// Its calls never wait for each other: one that overlaps another on the same pool, from a thread, an interrupt or a
// callback, gives `COULOIR_BUSY`. To share a pool, put your own lock around it.
typedef struct {
    // Opaque; 0 is the null handle.
    uint64_t id;
} couloir_bare_pool;

// A block to allocate. All but `size` may be zero.
typedef struct {
    // At least 1.
    uint64_t size;
    // A power of two, or 0 for the pool's alignment.
    uint64_t align;
    // Unless it is 0, the block starts here, or the call gives `COULOIR_NO_ROOM`.
    uint64_t at;
    // A number of your own, which a saved list keeps with the block.
    uint16_t tag;
} couloir_bare_request;

// The block under a key.
typedef struct {
    // Where it starts.
    uint64_t addr;
    // The size that its first user asked for.
    uint64_t size;
    // Its users. One, after an acquire, means that the block is new.
    uint64_t count;
} couloir_bare_key;

// What a restore found.
typedef struct {
    // The blocks that are back at their addresses, with their memory as it was. Those of keys count.
    uint64_t blocks;
    // The blocks that were left out, with their keys, because a page of theirs is no longer mapped.
    uint64_t lost_blocks;
    // The retired ranges that were left out, wholly or in part, for the same reason. The device has their pages.
    uint64_t lost_retired_ranges;
} couloir_restored;

// A bare pool's counters.
typedef struct {
    // Blocks that are live, those of keys included.
    uint64_t live_blocks;
    // Bytes asked for and not freed.
    uint64_t live_bytes;
    // Bytes in mapped pages.
    uint64_t held_bytes;
    // Those in pages that no block touches.
    uint64_t idle_bytes;
    // Bytes that have been retired, and that no block has.
    uint64_t retired_bytes;
    // Bytes that are to be retired when their blocks are freed.
    uint64_t retiring_bytes;
    // Zero; later versions may give it a meaning.
    uint64_t reserved[4];
} couloir_bare_usage;

#ifndef COULOIR_NO_STD
// The failure was not a lack of memory.
#define COULOIR_SHORTAGE_NONE 0

// The pool's own limit was reached.
#define COULOIR_SHORTAGE_LIMIT 1

// The backend has no more memory.
#define COULOIR_SHORTAGE_DEVICE_FULL 2

// Enough bytes are free, but not in one piece, and this backend cannot move them together.
#define COULOIR_SHORTAGE_FRAGMENTATION 3

// Enough bytes were freed, but the work that uses them has not finished.
#define COULOIR_SHORTAGE_WORK_QUEUED 4

// The backend has no more addresses to reserve.
#define COULOIR_SHORTAGE_ADDRESSES 5

// The block is larger than the backend can ever supply in one piece.
#define COULOIR_SHORTAGE_BLOCK_TOO_LARGE 6
#endif

// Success.
#define COULOIR_OK 0

// Everything was tried, and the request does not fit. `couloir_last_shortage` says what ran short.
#define COULOIR_OUT_OF_MEMORY 1

// A NULL pointer, a size of zero or one that overflows, a bad alignment, range, device, name or `struct_size`.
#define COULOIR_INVALID_ARGUMENT 2

// The handle is null, was destroyed, or was never made.
#define COULOIR_BAD_HANDLE 3

// The address is not that of a live block: a double, foreign or interior free.
#define COULOIR_BAD_ADDRESS 4

// A setting or environment variable cannot be honoured.
#define COULOIR_BAD_CONFIG 5

// No hole fits: in a placer, or for a resize in place.
#define COULOIR_NO_ROOM 6

// There is no room for more bookkeeping.
#define COULOIR_TABLES_FULL 7

// A pinned block is in the way.
#define COULOIR_PINNED 8

// The pool is suspended.
#define COULOIR_SUSPENDED 9

// The call would wait, query or unmap, which a graph capture forbids.
#define COULOIR_CAPTURING 10

// The call is out of turn, such as resuming what is not suspended or initialising twice.
#define COULOIR_WRONG_STATE 11

// Another call is in the middle of work that this one would disturb. It can be tried again.
#define COULOIR_BUSY 12

// Queued work did not finish in time.
#define COULOIR_TIMED_OUT 13

// The pool behind this object was destroyed.
#define COULOIR_CLOSED 14

// Device memory cannot be used in a forked child.
#define COULOIR_FORKED 15

// The backend, or this kind of memory, cannot do it.
#define COULOIR_UNSUPPORTED 16

// A driver, a callback or the OS failed. `couloir_last_driver_code` has its own code.
#define COULOIR_DRIVER_ERROR 17

// A driver's library could not be loaded.
#define COULOIR_LOAD_ERROR 18

// A copy would run past the end of a block, or a saved list past that of its buffer.
#define COULOIR_OUT_OF_BOUNDS 19

// Nothing has this key or name.
#define COULOIR_NOT_FOUND 20

// An arena's blocks would take more than its quota.
#define COULOIR_QUOTA_EXCEEDED 21

// A bug in couloir, which was stopped before it reached the caller.
#define COULOIR_INTERNAL_ERROR 22

// A failure of another kind; the message explains it.
#define COULOIR_FAILED 23

// A request that may not block found the pool in use, or no memory ready. An ordinary one may succeed.
#define COULOIR_WOULD_BLOCK 24

// A saved list is damaged, contradicts itself, or was saved with other settings.
#define COULOIR_BAD_INVENTORY 25

// A check has found that something wrote where it must not. The message is the report, which may be cut short.
#define COULOIR_MEMORY_BUG 26

#ifndef COULOIR_NO_STD
// `COULOIR_BACKEND` if it is set; otherwise ACL if a device answers, and the host if ACL is not installed.
#define COULOIR_BACKEND_DEFAULT 0

// An Ascend device, through ACL.
#define COULOIR_BACKEND_ACL 1

// Memory that host and device share, through GMem.
#define COULOIR_BACKEND_GMEM 2

// This process's own memory.
#define COULOIR_BACKEND_HOST 3

// `COULOIR_MODE` if it is set; otherwise tight on the host and steady on a device.
#define COULOIR_MODE_DEFAULT 0

// Reuses the idle pages whose work has finished before it grows, and keeps its pages small. Holds the least.
#define COULOIR_MODE_TIGHT 1

// Stitches if it can, and otherwise grows. It moves pages only when memory is short. A repeating workload
// makes no driver call.
#define COULOIR_MODE_STEADY 2

// `COULOIR_HUGE_PAGES` if it is set; otherwise auto.
#define COULOIR_HUGE_PAGES_DEFAULT 0

// Once the pages before have been used densely.
#define COULOIR_HUGE_PAGES_AUTO 1

// Wherever the kernel has them.
#define COULOIR_HUGE_PAGES_ALWAYS 2

// Not even where the kernel would use them by itself.
#define COULOIR_HUGE_PAGES_NEVER 3

// `COULOIR_CHECK` if it is set; otherwise off.
#define COULOIR_CHECK_DEFAULT 0

// Not at all.
#define COULOIR_CHECK_OFF 1

// A few blocks at a time lie against an unmapped page, and their addresses stay unmapped after the free.
#define COULOIR_CHECK_SAMPLE 2

// Every block is poisoned, lies between red zones, and rests in a quarantine after its free. It is `COULOIR_CHECK=1`.
#define COULOIR_CHECK_BLOCKS 3

// Under PyTorch, the host also waits for each operator and reads its tensors' red zones. It is `COULOIR_CHECK=2`.
#define COULOIR_CHECK_OPERATORS 4

// A call has failed, and has no way to return that.
#define COULOIR_LOG_ERROR 1

// couloir goes on, but not as the program may expect.
#define COULOIR_LOG_WARN 2

// What each device is, and what is on or off.
#define COULOIR_LOG_INFO 3

// Why couloir took a slower way.
#define COULOIR_LOG_DEBUG 4

// They are lost: right for a cache that will be refilled.
#define COULOIR_CONTENTS_DISCARD 0

// Those of live blocks and private sets are copied to the host, and back on resuming.
#define COULOIR_CONTENTS_SAVE 1

// The caller adds ranges with `couloir_pool_add_range`.
#define COULOIR_MEMORY_KIND_FIXED 1

// Plain allocations, each given back whole.
#define COULOIR_MEMORY_KIND_SEGMENTS 2

// Pages behind reserved addresses. Only this kind can undo fragmentation, and be suspended.
#define COULOIR_MEMORY_KIND_PAGES 3

// Opens a fixed range, segment or reservation, which the extents up to the next such one tile.
#define COULOIR_EXTENT_REGION 0

// A live block.
#define COULOIR_EXTENT_LIVE 1

// Free, with memory behind it.
#define COULOIR_EXTENT_FREE 2

// Freed, but queued work may still use it.
#define COULOIR_EXTENT_PENDING 3

// Free addresses with no memory behind them.
#define COULOIR_EXTENT_UNBACKED 4

// Addresses whose memory is reported at others: the pages of a stitched block, or a view that no block uses.
#define COULOIR_EXTENT_ALIASED 5

// The device's main memory, which is DDR on a chip without HBM. It alone can be paged.
#define COULOIR_MEMORY_TYPE_HBM 0

// Low-bandwidth memory.
#define COULOIR_MEMORY_TYPE_DDR 1

// Memory for copies between devices.
#define COULOIR_MEMORY_TYPE_P2P 2

// The device's main memory.
#define COULOIR_RT_MEMORY_HBM 2

// Main memory; for the RDMA pool, another name for HBM.
#define COULOIR_RT_MEMORY_RDMA_HBM 3

// Low-bandwidth device memory.
#define COULOIR_RT_MEMORY_DDR 4

// Memory for copies between devices.
#define COULOIR_RT_MEMORY_P2P_DDR 17

// Pinned host memory.
#define COULOIR_RT_MEMORY_HOST 129
#endif

// A fixed range or a reservation.
#define COULOIR_ENTRY_REGION 0

// A live block that has no key.
#define COULOIR_ENTRY_BLOCK 1

// Bad memory, which a block may still have.
#define COULOIR_ENTRY_RETIRED 2

// A key, with its block.
#define COULOIR_ENTRY_KEY 3

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

#ifndef COULOIR_NO_STD
// The explanation of the calling thread's last failure, in UTF-8, or "" if it has had none. Never NULL. The
// text lasts until the thread's next failure or its exit; a success does not clear it.
const char *couloir_last_error(void);

// What ran short in the calling thread's last failure.
couloir_shortage couloir_last_shortage(void);

// The `aclError`, `errno` or callback result behind the calling thread's last failure, or 0.
int64_t couloir_last_driver_code(void);

// After a failed `couloir_manager` call, the nearest of GraphEngine's `Status` values.
uint32_t couloir_last_ge_status(void);
#endif

// The library's version, such as "0.1.0". The string is static.
const char *couloir_version(void);

// The name of a status, such as "COULOIR_BAD_HANDLE", or "unknown status". The string is static.
const char *couloir_status_name(couloir_status status);

#ifndef COULOIR_NO_STD
// Makes a budget of `limit` bytes (0 for no limit).
couloir_status couloir_budget_with_limit(uint64_t limit, couloir_budget *budget);

// What the budget's pools hold now.
couloir_status couloir_budget_held(couloir_budget budget, uint64_t *bytes);

// Destroys the handle. Pools that share the budget go on sharing it.
couloir_status couloir_budget_destroy(couloir_budget budget);

// Gives `handler` the messages of `level` and of those that matter more. With NULL, as at the start, they go to standard
// error, as far as the variable `COULOIR_LOG` says: `off`, `warn` (the default), `info` or `debug`. A message that is
// under way may still reach the handler that was set before.
couloir_status couloir_set_log_handler(couloir_log_handler handler,
                                       void *context,
                                       couloir_log_level level);

// Opens a pool, which holds no memory yet. `config` may be NULL for the defaults.
couloir_status couloir_pool_open(const couloir_config *config, couloir_pool *pool);

// Waits for queued work, gives everything back, live blocks included, and destroys the handle. Calls that race
// with this may give `COULOIR_BUSY` or `COULOIR_CLOSED`. Its arenas and keyed tables give
// `COULOIR_CLOSED` from then on, and must still be destroyed.
//
// It is refused while a block is pinned or a capture is under way. After any failure the handle is still valid,
// and the call can be repeated. In a forked child it leaves a device's memory alone.
couloir_status couloir_pool_destroy(couloir_pool pool);

// Gives idle memory back until at most `keep` idle bytes remain, waiting for the work on it if need be.
// `released`, which may be NULL, gets the bytes that went.
couloir_status couloir_pool_trim(couloir_pool pool, uint64_t keep, uint64_t *released);

// Starts a thread that gives a host pool's memory back once it has gone unused for `delay_ms`, or for half of that. It
// ends with the pool, or before the next such call returns. A delay of over a year starts none. A forked child must start
// its own.
couloir_status couloir_pool_decay_in_background(couloir_pool pool,
                                                uint64_t delay_ms);

// The limit of the pool's budget, or 0 if it has none.
couloir_status couloir_pool_limit(couloir_pool pool, uint64_t *limit);

// Changes the limit of the pool's budget; 0 removes it. Idle memory above it goes back, which waits for its work.
couloir_status couloir_pool_set_limit(couloir_pool pool, uint64_t limit);

// Waits for all queued work, then gives every page back to the device and keeps the addresses. Blocks can still
// be freed, but nothing may touch them until `couloir_pool_resume`.
//
// It is refused during a capture, while a block is pinned, and on a backend without virtual memory.
couloir_status couloir_pool_suspend(couloir_pool pool, couloir_contents contents);

// Like `couloir_pool_suspend` with `COULOIR_CONTENTS_SAVE`, but the blocks that start at the `count` addresses in
// `discarded` may lose their bytes. Other addresses there are ignored.
//
// # Safety
//
// `discarded` has `count` items.
couloir_status couloir_pool_suspend_discarding(couloir_pool pool, const void *const *discarded, size_t count);

// Puts pages behind every block again, at the same addresses. After a failure the pool is still suspended, with
// all that was saved, and the call can be repeated.
couloir_status couloir_pool_resume(couloir_pool pool);

// With true, takes the host memory for saving the present contents now, and from then on keeps it between suspends,
// since pinning memory can take far longer than copying to it. With false, the default, each resume gives it back.
couloir_status couloir_pool_keep_backup(couloir_pool pool, bool keep);

// Whether the pool has given its pages back.
couloir_status couloir_pool_is_suspended(couloir_pool pool, bool *suspended);

// Allocates `size` bytes, which is at least 1, with arbitrary contents. `align` is a power of two, or 0 for the
// backend's alignment.
//
// Work queued on `stream` may use the block at once, and anybody else only after that stream's earlier work.
//
// On a device, a block with a NULL `stream` may be used on any. Once it is freed, the next request with no stream can
// have it at once, as in GraphEngine, so order your streams among themselves. Anything else gets it only after the pool has
// waited for the whole device, or after `couloir_pool_free_after` with no stream.
couloir_status couloir_pool_allocate(couloir_pool pool,
                                     uint64_t size,
                                     uint64_t align,
                                     const couloir_stream *stream,
                                     void **addr);

// Like `couloir_pool_allocate`, with every option. The `len` of `block` includes its padding and rounding.
couloir_status couloir_pool_allocate_with(couloir_pool pool, const couloir_request *options, couloir_range *block);

// Allocates host memory that reads as zero, without touching fresh pages. `COULOIR_UNSUPPORTED` on a device.
couloir_status couloir_pool_allocate_zeroed(couloir_pool pool, uint64_t size, uint64_t align, void **addr);

// Frees the block that starts at `addr`, after the work queued so far on the stream that it was allocated on. It
// does not wait. A NULL `addr` does nothing.
couloir_status couloir_pool_free(couloir_pool pool, void *addr);

// Frees a block after the work queued so far on `stream`, which the caller has ordered after its other work on
// the block. A NULL `stream` says that this work is done. Streams named in `couloir_pool_use_on` still count.
couloir_status couloir_pool_free_after(couloir_pool pool, void *addr, const couloir_stream *stream);

// Changes the size of the block that starts at `addr` and keeps its address and contents, or gives
// `COULOIR_NO_ROOM`.
couloir_status couloir_pool_resize(couloir_pool pool, void *addr, uint64_t size);

// Whether `addr` lies in memory or addresses that the pool holds, allocated or not.
couloir_status couloir_pool_owns(couloir_pool pool, const void *addr, bool *owns);

// The live block around `addr`: in O(1) for its first address, and otherwise O(log n).
couloir_status couloir_pool_block_containing(couloir_pool pool, const void *addr, couloir_range *block);

// Waits for the work on the block around `addr`, then copies `len` bytes from there to the host's `bytes`.
couloir_status couloir_pool_read(couloir_pool pool, const void *addr, void *bytes, size_t len);

// Waits for the work on the block around `addr`, then copies `len` bytes there from the host's `bytes`.
couloir_status couloir_pool_write(couloir_pool pool, void *addr, const void *bytes, size_t len);

// Keeps the block around `addr` from being freed or resized, and the pool from being suspended or destroyed,
// until the pin is destroyed.
couloir_status couloir_pool_pin(couloir_pool pool, const void *addr, couloir_pin *pin);

// Removes a pin.
couloir_status couloir_pin_destroy(couloir_pin pin);

// Says that the block around `addr` is also used on `stream`. Its free then comes after the work queued there.
couloir_status couloir_pool_use_on(couloir_pool pool, const void *addr, const couloir_stream *stream);

// Like `couloir_pool_use_on`, for a stream that only reads the block. A queued copy from the block then does not wait for
// that stream.
couloir_status couloir_pool_read_on(couloir_pool pool,
                                    const void *addr,
                                    const couloir_stream *stream);

// Withdraws a use of the block that starts at `addr` by `stream`, once `waiter` has been made to wait for all of that
// stream's work on it. If `waiter` is the block's own stream, it can then reuse the block as soon as that is freed.
//
// The block may have been freed already, but no other may have been allocated at `addr` since. Where there is no such
// use, nothing happens.
couloir_status couloir_pool_withdraw_use(couloir_pool pool,
                                         const void *addr,
                                         const couloir_stream *stream,
                                         const couloir_stream *waiter);

// Tells the pool that all the work queued on `stream` so far has finished, which saves it a fence. That must be
// true, also of work queued before a free that another thread makes during this call.
couloir_status couloir_pool_stream_finished(couloir_pool pool, const couloir_stream *stream);

// Like `couloir_pool_stream_finished`, for every stream.
couloir_status couloir_pool_all_streams_finished(couloir_pool pool);

// Begins a grace period, ahead of a wait of your own for all the work of the device, and gives its number for
// `couloir_pool_grace_ended`. Other threads may go on meanwhile. One that never ends does no harm.
couloir_status couloir_pool_grace_begins(couloir_pool pool, uint64_t *grace);

// Tells the pool that all the work queued before `grace` began has finished, on every stream of the device. What had been
// freed by then with no stream, or with `undeclared_uses`, can now serve anybody.
couloir_status couloir_pool_grace_ended(couloir_pool pool,
                                        uint64_t grace);

// Waits for the work queued on `stream`, then forgets it. Call this before destroying a stream that the pool has
// been told of.
couloir_status couloir_pool_retire_stream(couloir_pool pool, const couloir_stream *stream);

// Makes an empty private set for graph captures. Graphs may share one if they never run at the same time.
couloir_status couloir_pool_create_private_set(couloir_pool pool, couloir_private_set *set);

// From now on allocations on `stream` come from `set`, and nothing outside a capture into that set gets their
// memory, even once they are freed. Call it before the driver's capture begins, and for each stream that joins.
//
// Until every capture has ended the pool makes no wait, query or unmap, so it cannot move pages. One that
// stitches can still use its idle pages; trim any other first if memory is short.
couloir_status couloir_pool_begin_capture(couloir_pool pool, const couloir_stream *stream, couloir_private_set set);

// Ends the capture on `stream`, whether it succeeded or was abandoned. The set keeps its memory.
couloir_status couloir_pool_end_capture(couloir_pool pool, const couloir_stream *stream);

// Tells the pool that a capture is about to begin, for a caller that names each block's set itself, in a
// `couloir_request`. It is otherwise like `couloir_pool_begin_capture`. Calls count, and a suspended pool takes them too.
couloir_status couloir_pool_capture_begins(couloir_pool pool);

// Undoes one `couloir_pool_capture_begins`.
couloir_status couloir_pool_capture_ended(couloir_pool pool);

// The number by which a `couloir_extent` names the set. It is never 0.
couloir_status couloir_private_set_number(couloir_private_set set, uint64_t *number);

// Gives a set's memory to the rest of its pool, once its graphs will never be launched again, and destroys the
// handle. It does not wait, so the memory comes free at the next grace period: at a trim, when memory runs short, or at
// `couloir_pool_all_streams_finished`.
couloir_status couloir_private_set_destroy(couloir_private_set set);

// The id by which an exporter allows this process. It is not `getpid()`.
couloir_status couloir_pool_process_id(couloir_pool pool, uint64_t *id);

// Lets the `count` processes in `to` import the `len` bytes at `addr`, which lie in one live block. Until the export is
// destroyed the block is pinned. This does not wait for work on the block.
//
// A device shares whole pages or segments. Those processes can reach whatever else lies on them, now or later, unless the
// block was allocated with `own_pages`.
couloir_status couloir_pool_export(couloir_pool pool,
                                   const void *addr,
                                   uint64_t len,
                                   const uint64_t *to,
                                   size_t count,
                                   couloir_export *exported);

// What `couloir_pool_import` takes, to be sent in any way. The bytes are read-only, and last as long as the export.
couloir_status couloir_export_bytes(couloir_export exported, couloir_range *bytes);

// Ends an export. Call it once the importers have destroyed their imports.
couloir_status couloir_export_destroy(couloir_export exported);

// Maps the memory of another process's export on the pool's device. It does not count against the pool's limit.
//
// Bytes that are damaged, stale or not an export give `COULOIR_INVALID_ARGUMENT`, and an export that the device refuses,
// as when it is not for this process, `COULOIR_DRIVER_ERROR`.
couloir_status couloir_pool_import(couloir_pool pool,
                                   const void *data,
                                   size_t len,
                                   couloir_import *imported);

// The exported bytes, at this process's addresses.
couloir_status couloir_import_range(couloir_import imported, couloir_range *range);

// Destroying the last import of a mapping waits for the device's work, and unmaps it. If that work cannot be waited for,
// as during a capture, the next such call or `couloir_pool_trim` does it.
couloir_status couloir_import_destroy(couloir_import imported);

// Opens a pool on the caller's backend, which is copied. `config` may be NULL; its choice of backend, device and
// libraries does not apply.
couloir_status couloir_pool_with_backend(const couloir_backend *backend,
                                         const couloir_config *config,
                                         couloir_pool *pool);

// Adds memory to a pool of `COULOIR_MEMORY_KIND_FIXED`. Nothing else may use it until the pool is destroyed. Blocks
// never span two ranges. For offsets that start at 0, use a `couloir_placer`.
couloir_status couloir_pool_add_range(couloir_pool pool, void *addr, uint64_t len);

// Reads the counters, in constant time.
couloir_status couloir_pool_stats(couloir_pool pool, couloir_stats *stats);

// The held bytes that are in memory. On the host that leaves out OS pages that were never touched or have gone back, and
// takes time in proportion to what is held. Elsewhere it is all of them.
couloir_status couloir_pool_resident_bytes(couloir_pool pool,
                                           uint64_t *bytes);

// Lowers each peak to the present value, that of its budget too.
couloir_status couloir_pool_reset_peaks(couloir_pool pool);

// A size that can be allocated now, if nothing else takes memory first.
couloir_status couloir_pool_largest_available(couloir_pool pool, uint64_t *size);

// Reads the fixed facts.
couloir_status couloir_pool_properties(couloir_pool pool, couloir_properties *properties);

// Checks every invariant of the bookkeeping, in O(n log n). A broken one is `COULOIR_INTERNAL_ERROR`.
couloir_status couloir_pool_check(couloir_pool pool);

// Calls `visit` on each extent that the pool has at one moment, in address order. No lock is held meanwhile. `visit`
// must not throw.
couloir_status couloir_pool_walk(couloir_pool pool,
                                 void (*visit)(void *user, const couloir_extent *extent),
                                 void *user);

// Makes an empty arena on `pool`. `config` may be NULL for the defaults.
couloir_status couloir_arena_create(couloir_pool pool, const couloir_arena_config *config, couloir_arena *arena);

// Frees every block, after the work queued so far on their streams, and destroys the handle.
couloir_status couloir_arena_destroy(couloir_arena arena);

// Allocates `size` bytes. `align` is a power of two, which may be below the pool's alignment, or 0 for that.
couloir_status couloir_arena_allocate(couloir_arena arena, uint64_t size, uint64_t align, void **addr);

// Says that the blocks allocated so far are also used on `stream`.
couloir_status couloir_arena_use_on(couloir_arena arena, const couloir_stream *stream);

// Marks the present point.
couloir_status couloir_arena_mark(couloir_arena arena, couloir_mark *mark);

// Frees the blocks allocated since `mark`, after the work queued so far on their streams. The mark stays valid.
couloir_status couloir_arena_rewind(couloir_arena arena, couloir_mark mark);

// Frees every block, after the work queued so far on their streams.
couloir_status couloir_arena_reset(couloir_arena arena);

// Frees every block, with `stream` as in `couloir_pool_free_after`.
couloir_status couloir_arena_reset_after(couloir_arena arena, const couloir_stream *stream);

// Reads what the arena has taken.
couloir_status couloir_arena_stats(couloir_arena arena, couloir_arena_usage *usage);

// Makes an empty table on `pool`.
couloir_status couloir_keyed_create(couloir_pool pool, couloir_keyed *keyed);

// Frees every block, whatever its count, and destroys the handle.
couloir_status couloir_keyed_destroy(couloir_keyed keyed);

// Counts one more user of `key`, allocating its block if the key is new. A known key whose block is smaller, or
// less aligned, than is asked gives `COULOIR_INVALID_ARGUMENT`. The block is ready for any stream; `stream`, which
// may be NULL, is noted as one that uses it.
couloir_status couloir_keyed_acquire(couloir_keyed keyed,
                                     const char *key,
                                     size_t key_len,
                                     uint64_t size,
                                     uint64_t align,
                                     const couloir_stream *stream,
                                     couloir_key_info *info);

// Like `couloir_keyed_acquire`, and calls `load` to fill a new block before anybody else can have it. Others wait
// for that, up to the pool's timeout. Unless `load` returns 0 the key stays unknown, and the call gives
// `COULOIR_DRIVER_ERROR`.
couloir_status couloir_keyed_acquire_with(couloir_keyed keyed,
                                          const char *key,
                                          size_t key_len,
                                          uint64_t size,
                                          uint64_t align,
                                          const couloir_stream *stream,
                                          int32_t (*load)(void *user, void *addr, uint64_t size),
                                          void *user,
                                          couloir_key_info *info);

// Counts one user fewer. The last one frees the block, after the work queued on every stream that was named for
// it, here or in an acquire. `stream` and `remaining` may be NULL. An unknown key gives `COULOIR_NOT_FOUND`.
couloir_status couloir_keyed_release(couloir_keyed keyed,
                                     const char *key,
                                     size_t key_len,
                                     const couloir_stream *stream,
                                     uint64_t *remaining);

// The block under `key`, or `COULOIR_NOT_FOUND`. The count does not change.
couloir_status couloir_keyed_get(couloir_keyed keyed, const char *key, size_t key_len, couloir_key_info *info);

// Starts recording to `path`, as a trace for `couloir replay` and `couloir report` that begins with the blocks
// that are live now. The file is finished when recording stops, the pool is destroyed or the process exits.
couloir_status couloir_pool_record(couloir_pool pool, const char *path);

// Marks the end of an iteration in the recording, if there is one. A replay takes all streams to have finished
// here; the pool itself does not.
couloir_status couloir_pool_mark_step(couloir_pool pool);

// Finishes the recording, if there is one. It fails if any write did; the file replays up to that point.
couloir_status couloir_pool_stop_recording(couloir_pool pool);

// Writes the pool's blocks and holes to `path`, as a snapshot that PyTorch's memory viewer reads.
couloir_status couloir_pool_write_snapshot(couloir_pool pool, const char *path);

// Writes who holds the memory of the host's pools to `path`, in pprof's format. It fails unless the program was started with
// `COULOIR_PROFILE`, which turns sampling on.
couloir_status couloir_write_profile(const char *path);

// Waits for the work of each pool that has checks, and reads the red zones of its blocks and its quarantine. It gives
// `COULOIR_MEMORY_BUG` for what it finds, and for what has been caught since the last call. That does not end the process.
// It gives `COULOIR_BAD_CONFIG` if no pool with checks has been opened.
couloir_status couloir_check_memory(void);

// With true, a memory bug that a check finds no longer ends the process. It is still written to standard error, and the next
// `couloir_check_memory` returns it. Returns the previous choice.
bool couloir_catch_memory_bugs(bool is_catching);

// Writes the story of the checked block, live or freed, that `addr` lies in or beside: for the address in a device's error.
// `text` gets a C string, cut to fit its `room` bytes. It gives `COULOIR_NOT_FOUND` if there is no such block.
couloir_status couloir_explain_address(const void *addr,
                                       char *text,
                                       size_t room);

// A new handle to the device that `pool` is on. A pool of the host, or on a backend of your own, gives
// `COULOIR_UNSUPPORTED`.
couloir_status couloir_pool_device(couloir_pool pool, couloir_device *device);

// The counters of all its pools, added up. The blocks of a pool that is asleep are left out. The peaks of live and block
// bytes are the sums of the pools' own.
couloir_status couloir_device_stats(couloir_device device,
                                    couloir_stats *stats);

// Lowers each peak of its pools, and its own, to the present value.
couloir_status couloir_device_reset_peaks(couloir_device device);

// The most that its pools may hold together, or 0 for no limit. It starts as `COULOIR_LIMIT`.
couloir_status couloir_device_limit(couloir_device device, uint64_t *limit);

// Changes that limit; 0 removes it. The pools give back the idle memory that they hold above it. Unless the call `waits`,
// memory whose work is unfinished goes back only at later requests.
couloir_status couloir_device_set_limit(couloir_device device,
                                        uint64_t limit,
                                        bool waits);

// Whether one of its pools has been told of a capture that has not ended.
couloir_status couloir_device_is_capturing(couloir_device device, bool *is_capturing);

// Like `couloir_pool_write_snapshot`, for all its pools.
couloir_status couloir_device_write_snapshot(couloir_device device, const char *file);

// Destroys the handle, and nothing else.
couloir_status couloir_device_destroy(couloir_device device);

// Loads ACL and sets up the process's caching allocator for all its devices, unless that has been done; `config`
// is then ignored. The limit applies to each device. `config` may be NULL, and any other
// `couloir_ascend` call does the same as that if it comes first. The allocator is never torn down.
couloir_status couloir_ascend_register(const couloir_config *config);

// The calling thread's device. A thread that has none is given device 0.
couloir_status couloir_ascend_current_device(int32_t *device);

// The device of the live block around `addr`.
couloir_status couloir_ascend_device_of(const void *addr, int32_t *device);

// Allocates `size` bytes, aligned to 64 and followed by the 32 bytes that kernels may touch. Any stream may use
// them at once.
couloir_status couloir_ascend_malloc(uint64_t size, int32_t device, void **addr);

// Frees a block of any device; NULL does nothing. It must have no work left, except on the stream that it was
// allocated on and those that it was declared to be used on.
couloir_status couloir_ascend_free(void *addr);

// Allocates `size` bytes of pinned host memory, aligned to 64.
couloir_status couloir_ascend_malloc_host(uint64_t size, void **memory);

// Frees pinned memory, after the copies that couloir has queued on it; NULL does nothing.
couloir_status couloir_ascend_free_host(void *memory);

// Gives all cached memory back to the driver; live blocks stay. `released`, which may be NULL, gets its bytes.
couloir_status couloir_ascend_clear(uint64_t *released);

// A new handle to the pool of one kind of memory on one device; `couloir_ascend_malloc` draws on that of HBM.
// Destroying the handle leaves the pool as it is.
couloir_status couloir_ascend_pool(int32_t device, couloir_memory_type memory, couloir_pool *pool);

// Likewise, for a pool of main memory that can be suspended by itself, such as "weights" or "kv_cache". The same
// name gives the same pool. It shares the device's budget.
couloir_status couloir_ascend_named_pool(int32_t device, const char *name, couloir_pool *pool);

// Likewise, for the pool of pinned host memory.
couloir_status couloir_ascend_pinned_pool(couloir_pool *pool);

// Copies `len` bytes from a device to the host, after the work that they may depend on, and waits for that.
//
// In all copies the source comes first, the reverse of `aclrtMemcpy`. A copy that would run past the end of one of
// couloir's blocks gives `COULOIR_OUT_OF_BOUNDS`; other memory is taken on trust.
couloir_status couloir_ascend_copy_to_host(const void *from, void *to, uint64_t len, int32_t device);

// Copies `len` bytes from the host to a device, after the work that may be using them, and waits for that.
couloir_status couloir_ascend_copy_to_device(const void *from, void *to, uint64_t len, int32_t device);

// Copies `from_len` bytes to the start of `to_len` bytes, on one device or between two, after the work on both,
// and waits for that.
couloir_status couloir_ascend_copy_between(const void *from,
                                           void *to,
                                           uint64_t from_len,
                                           uint64_t to_len,
                                           int32_t from_device,
                                           int32_t to_device);

// Queues a copy from the host on `stream`, after the work on the streams that use either block. Neither block is
// reused until it is done, and other memory must stay valid until then. Unless the host's side is pinned, the call
// waits for the copy.
couloir_status couloir_ascend_upload_on(const void *from, void *to, uint64_t len, couloir_acl_stream stream);

// Likewise, to the host.
couloir_status couloir_ascend_download_on(const void *from, void *to, uint64_t len, couloir_acl_stream stream);

// Likewise, on one device or between two. Memory that is not couloir's is taken to be on the stream's device.
couloir_status couloir_ascend_copy_on(const void *from, void *to, uint64_t len, couloir_acl_stream stream);

// Sets what runs before couloir records a fence on an Ascend device or waits for one's work, in place of any earlier
// hook. A framework that holds launches back on the host must drain its queue here, or a fence could miss a kernel.
// `acl_lib` is as in `couloir_config`, and may be NULL.
//
// The hook runs on any thread, with none of couloir's locks held, for the rest of the process. Its `stream` has only
// the handle, and is NULL when the whole device is meant. It must not throw. If it returns false, the call that
// needed the fence gives `COULOIR_DRIVER_ERROR`. It may allocate and free, but not in the arena or session that
// the call is for, and it may not open a manager's pool during `couloir_manager_init_rdma_pool`.
couloir_status couloir_acl_set_launch_hook(const char *acl_lib,
                                           bool (*hook)(void *user, uint32_t device, const couloir_stream *stream),
                                           void *user);

// Makes a stream in the default context of `device`.
couloir_status couloir_acl_stream_create(int32_t device, couloir_acl_stream *stream);

// Wraps the caller's `aclrtStream` of the calling thread's current context; NULL is that context's default stream.
// Both must outlive the handle.
couloir_status couloir_acl_stream_adopt(void *raw, couloir_acl_stream *stream);

// Waits for the stream's work, and destroys the handle and, unless it was adopted, the stream.
couloir_status couloir_acl_stream_destroy(couloir_acl_stream stream);

// The name by which the `couloir_pool` calls know this stream. Its `handle` is the `aclrtStream`, for launching
// kernels; its `context` is not an `aclrtContext`. The name is harmless once the stream is gone.
couloir_status couloir_acl_stream_id(couloir_acl_stream stream, couloir_stream *id);

// Blocks until the work queued so far has finished.
couloir_status couloir_acl_stream_synchronize(couloir_acl_stream stream);

// Orders the later work of `stream` after the work queued on `other` so far. The host does not wait, unless the
// two are on different devices.
couloir_status couloir_acl_stream_wait_for(couloir_acl_stream stream, couloir_acl_stream other);

// Allocates on the device of `stream`, in its order: work queued there may use the block at once.
couloir_status couloir_ascend_malloc_on(uint64_t size, couloir_acl_stream stream, void **addr);

// Frees a block after the work queued so far on `stream`, which the caller has ordered after its other work on
// the block, and on the streams that it is used on. NULL does nothing.
couloir_status couloir_ascend_free_on(void *addr, couloir_acl_stream stream);

// Says that the block around `addr`, on a device or pinned, is also used on `stream`. Its free then comes after
// the work queued there.
couloir_status couloir_ascend_use_on(const void *addr, couloir_acl_stream stream);

// Has ACL take the workspaces of operators on `stream` from the device's pool. `stream` is an `aclrtStream` of the
// calling thread's current context; unregister it before destroying it. A repeat does nothing, and is cheap enough
// to make before every operator.
couloir_status couloir_lender_register(void *stream);

// Takes the allocator of `stream` back, or gives `COULOIR_NOT_FOUND`. No operator may be in the middle of its
// launch there; those already queued finish undisturbed.
couloir_status couloir_lender_unregister(void *stream);

// Gives, once, the failure with which a workspace of `stream` was last refused; ACL itself sees only a null block.
// `COULOIR_OK` if there was none.
couloir_status couloir_lender_take_error(void *stream);

// Whether the `couloir_gmem` calls work: at the first of them, `MS_ENABLE_GMEM` was "1" or `COULOIR_BACKEND` was
// "gmem", and GMem answered. Otherwise each of the others fails, and says why.
couloir_status couloir_gmem_is_eager_free_enabled(bool *enabled);

// Maps `size` bytes that host and device share, rounded up to whole pages, which take no memory until they are
// touched. They are at `hint` if that is vacant and starts a page; it may be NULL. Nothing is ever mapped over.
couloir_status couloir_gmem_map(uint64_t size, void *hint, couloir_range *mapping);

// Unmaps a mapping, or whole pages of it. As with `munmap`, the range must be the caller's, and no longer in use.
couloir_status couloir_gmem_unmap(void *addr, uint64_t size);

// Eager free: drops the memory behind the whole pages inside a range of the caller's, and keeps their addresses.
// It waits for no device work. `dropped`, which may be NULL, gets their bytes.
couloir_status couloir_gmem_eager_free(void *addr, uint64_t size, uint64_t *dropped);

// Makes a manager of the caller's own, which is not initialized yet.
couloir_status couloir_manager_create(couloir_manager *manager);

// A new handle to the process's manager. Unless it is configured, it shares each device's budget with the
// `couloir_ascend` calls.
couloir_status couloir_manager_instance(couloir_manager *manager);

// Destroys the handle, and finalizes the manager unless it is the process's.
couloir_status couloir_manager_destroy(couloir_manager manager);

// Replaces the settings, which is refused while the manager is initialized. The limit and headroom apply to each
// device. Processes of one user share variables only within a `job`; NULL takes `COULOIR_JOB`, `JOB_ID`,
// `SLURM_JOB_ID` or else the process group. `config` may be NULL too.
couloir_status couloir_manager_configure(couloir_manager manager, const couloir_config *config, const char *job);

// Chooses the backend and makes `count` types usable. It takes no device memory. A later call adds its types.
couloir_status couloir_manager_initialize(couloir_manager manager, const couloir_rt_mem_type *types, size_t count);

// Whether host memory stands in for the devices because ACL was not found. It is false if the settings or the
// environment chose the host backend. The first such manager of a process says so on standard error.
couloir_status couloir_manager_is_stand_in(couloir_manager manager, bool *is_stand_in);

// Ends remote access, waits for queued work and frees everything, live blocks included. It can be repeated, and the
// manager can be initialized again. `kept`, which may be NULL, gets the number of things that it would not have
// been safe to free, such as memory that a transport cannot deregister.
couloir_status couloir_manager_finalize(couloir_manager manager, size_t *kept);

// Gives the idle memory of `device` back. Nothing that has a user is freed.
couloir_status couloir_manager_release_resource(couloir_manager manager, int32_t device);

// A new handle to the pool of a type on `device`, for its counters, copies and streams. Destroying the handle leaves
// the pool as it is; finalizing the manager closes it.
couloir_status couloir_manager_pool(couloir_manager manager,
                                    couloir_rt_mem_type memory,
                                    int32_t device,
                                    couloir_pool *pool);

// Calls `visit` on each holding, largest first, in O(blocks). The holding is lent for that call alone.
couloir_status couloir_manager_usage(couloir_manager manager,
                                     void (*visit)(void *user, const couloir_holding *holding),
                                     void *user);

// Allocates a plain block, which is ready for any stream.
couloir_status couloir_manager_malloc_memory(couloir_manager manager,
                                             couloir_rt_mem_type memory,
                                             const char *purpose,
                                             uint64_t size,
                                             int32_t device,
                                             void **addr);

// Frees a plain or caching block, after the work on the stream that it was allocated on. Any other address, NULL
// too, gives `COULOIR_BAD_ADDRESS`.
couloir_status couloir_manager_free_memory(couloir_manager manager,
                                           couloir_rt_mem_type memory,
                                           void *addr,
                                           int32_t device);

// Counts one more user of `key`, allocating its block if the key is new to this type and device. A known key whose
// block is smaller than `size` gives `COULOIR_INVALID_ARGUMENT`.
couloir_status couloir_manager_malloc_keyed(couloir_manager manager,
                                            couloir_rt_mem_type memory,
                                            const char *purpose,
                                            const char *key,
                                            size_t key_len,
                                            uint64_t size,
                                            int32_t device,
                                            couloir_key_info *info);

// Counts one user of `key` fewer, or gives `COULOIR_NOT_FOUND`. The last one frees the block.
couloir_status couloir_manager_free_keyed(couloir_manager manager,
                                          couloir_rt_mem_type memory,
                                          const char *key,
                                          size_t key_len,
                                          int32_t device);

// The address of the block under `key`, or `COULOIR_NOT_FOUND`. The count does not change.
couloir_status couloir_manager_get_memory_addr(couloir_manager manager,
                                               couloir_rt_mem_type memory,
                                               const char *key,
                                               size_t key_len,
                                               int32_t device,
                                               void **addr);

// Allocates a caching block in the order of `stream`, at `hint` if that is free and ready. Both may be NULL.
couloir_status couloir_manager_caching_malloc(couloir_manager manager,
                                              couloir_rt_mem_type memory,
                                              uint64_t size,
                                              const void *hint,
                                              const couloir_stream *stream,
                                              int32_t device,
                                              void **addr);

// Gives the idle memory of a type on `device` back, after the work queued on `stream` unless that is NULL.
// `released`, which may be NULL, gets the bytes that went.
couloir_status couloir_manager_try_free_blocks(couloir_manager manager,
                                               couloir_rt_mem_type memory,
                                               const couloir_stream *stream,
                                               int32_t device,
                                               uint64_t *released);

// Allocates ordinary host memory, aligned to 64. The type only picks the allocator.
couloir_status couloir_manager_host_malloc(couloir_manager manager,
                                           couloir_rt_mem_type memory,
                                           uint64_t size,
                                           void **addr);

// Keeps a share in the caller's buffer until its address is freed or adopted again, or the manager is finalized.
// `release` is then called, on any thread. If this call fails, it is called at once.
couloir_status couloir_manager_host_adopt(couloir_manager manager,
                                          couloir_rt_mem_type memory,
                                          const void *addr,
                                          uint64_t size,
                                          void (*release)(void *user),
                                          void *user);

// Frees a host block, or drops the share in an adopted buffer.
couloir_status couloir_manager_host_free(couloir_manager manager, couloir_rt_mem_type memory, const void *addr);

// Opens a session with a stream, a quota or another chunk size. Other sessions need no opening.
couloir_status couloir_manager_session_open(couloir_manager manager,
                                            couloir_rt_mem_type memory,
                                            uint64_t session,
                                            const couloir_arena_config *config,
                                            int32_t device);

// Allocates a block that lives until its session is freed.
couloir_status couloir_manager_session_malloc(couloir_manager manager,
                                              couloir_rt_mem_type memory,
                                              uint64_t size,
                                              uint64_t session,
                                              int32_t device,
                                              void **addr);

// Frees a session's blocks of one type on `device`, after the work on their streams, or gives `COULOIR_NOT_FOUND`.
couloir_status couloir_manager_session_free(couloir_manager manager,
                                            couloir_rt_mem_type memory,
                                            uint64_t session,
                                            int32_t device);

// Frees a session's blocks of every type on `device`. An unknown session is no error.
couloir_status couloir_manager_free_session_memory(couloir_manager manager, uint64_t session, int32_t device);

// Registers a copy of `hooks` in place of any others; NULL clears them. If the manager is initialized they are told
// so now, and supply only the types and devices that have not been used yet.
couloir_status couloir_manager_register_allocator_manager(couloir_manager manager,
                                                          const couloir_allocator_manager *hooks);

// Makes a copy of `transport` that of later registrations. NULL, the default, is HCCL's
// `HcomRegRemoteAccessMem`, which gives `COULOIR_UNSUPPORTED` from the 910B on, where it registers nothing.
couloir_status couloir_manager_set_transport(couloir_manager manager, const couloir_transport *transport);

// Makes the RDMA pool of a type on `device`, of `size` bytes rounded up to 512. It never grows or moves, and lives
// until the manager is finalized.
couloir_status couloir_manager_init_rdma_pool(couloir_manager manager,
                                              uint64_t size,
                                              couloir_rt_mem_type memory,
                                              int32_t device);

// The base and the size of an RDMA pool.
couloir_status couloir_manager_rdma_range(couloir_manager manager,
                                          couloir_rt_mem_type memory,
                                          int32_t device,
                                          couloir_range *range);

// Allocates a block of an RDMA pool, aligned to 512.
couloir_status couloir_manager_rdma_malloc(couloir_manager manager,
                                           couloir_rt_mem_type memory,
                                           uint64_t size,
                                           int32_t device,
                                           void **addr);

// Frees a block of an RDMA pool. Remote peers must be done with it.
couloir_status couloir_manager_rdma_free(couloir_manager manager,
                                         couloir_rt_mem_type memory,
                                         void *addr,
                                         int32_t device);

// Opens `count` ranges, and the RDMA pool of a type on `device`, to remote peers until the manager is finalized.
// They must not overlap one another or an earlier one. A block of the manager's that a range lies in cannot be
// freed from then on; other host memory must stay mapped. After a failure nothing new is registered.
couloir_status couloir_manager_rdma_remote_register(couloir_manager manager,
                                                    const couloir_range *ranges,
                                                    size_t count,
                                                    couloir_rt_mem_type memory,
                                                    int32_t device);

// Registers `len` bytes at `addr` with `communicator`, a live `HcclComm`, under `tag`, by `HcclCommMemReg`. `handle`
// gets the `HcclMemHandle` that a channel needs. The range can be all or part of an RDMA pool, or anything that
// `couloir_manager_rdma_remote_register` takes, and may overlap earlier ones. HCCL cannot deregister it, so the
// manager never frees it. The communicator is not used after this call.
couloir_status couloir_manager_hccl_register(couloir_manager manager,
                                             void *communicator,
                                             const char *tag,
                                             void *addr,
                                             uint64_t len,
                                             void **handle);

// Makes a shared variable of zeros for a tensor of `rank` dimensions, or attaches to the one that another process of
// this user and job has under the same name and size. `data_type` is GraphEngine's `DataType`, and `flags` any of
// `COULOIR_VARIABLE_`. It lives until it is freed or the manager is finalized.
couloir_status couloir_manager_malloc_shared_memory(couloir_manager manager,
                                                    const char *name,
                                                    const int64_t *dims,
                                                    size_t rank,
                                                    uint32_t data_type,
                                                    int32_t device,
                                                    uint32_t flags,
                                                    couloir_variable *variable);

// Attaches to a variable that another process has, whatever its size, or gives `COULOIR_NOT_FOUND`.
couloir_status couloir_manager_attach_shared_memory(couloir_manager manager,
                                                    const char *name,
                                                    int32_t device,
                                                    uint32_t flags,
                                                    couloir_variable *variable);

// A variable that this manager has made or attached to, or `COULOIR_NOT_FOUND`.
couloir_status couloir_manager_variable(couloir_manager manager, const char *name, couloir_variable *variable);

// Waits for the variable's device, and detaches from it. Its last user removes it. It is refused while the variable
// is registered for remote access, or already being freed.
couloir_status couloir_manager_free_shared_memory(couloir_manager manager, const char *name);
#endif

// Calls `visit` on each entry of a saved list: each region and then its blocks, the retired ranges, and the keys. A
// list that is cut short or fails its checksum gives `COULOIR_BAD_INVENTORY`, and no call. `visit` may call couloir, and
// must not throw.
couloir_status couloir_inventory_walk(const void *list,
                                      size_t len,
                                      void (*visit)(void *user, const couloir_entry *entry),
                                      void *user);

// Makes a placer with no ranges yet, and room for `blocks` live blocks in `ranges` ranges; within that, its
// allocations and frees take bounded time. Blocks start on, and take, multiples of `unit`, a power of two of at
// most 2^32.
//
// `buffer` has `len` bytes at any alignment, and is the placer's until it is destroyed. `COULOIR_PLACER_BYTES`
// gives a `len` that is enough; one that is not gives `COULOIR_TABLES_FULL`.
couloir_status couloir_placer_create(void *buffer,
                                     size_t len,
                                     uint64_t unit,
                                     uint32_t blocks,
                                     uint32_t ranges,
                                     couloir_placer *placer);

// Destroys the handle, with any live blocks. The buffer is the caller's again.
couloir_status couloir_placer_destroy(couloir_placer placer);

// Manages the whole units of this range too. It may start at 0. Blocks never span two ranges.
couloir_status couloir_placer_add_range(couloir_placer placer, uint64_t addr, uint64_t len);

// Allocates `size` bytes at a multiple of `align` (a power of two, or 0 for the unit), or gives `COULOIR_NO_ROOM`.
// The price of bounded time: it can be refused while a hole less than 6.25% larger than the request exists.
couloir_status couloir_placer_allocate(couloir_placer placer, uint64_t size, uint64_t align, uint64_t *addr);

// Frees the block that starts at `addr`.
couloir_status couloir_placer_free(couloir_placer placer, uint64_t addr);

// Changes the size of the block that starts at `addr` and keeps its address, or gives `COULOIR_NO_ROOM`.
couloir_status couloir_placer_resize(couloir_placer placer, uint64_t addr, uint64_t size);

// Never hands out the units that this range touches again. What is free goes at once, and what a block has goes at its
// free. It must lie in one of the placer's ranges. It takes O(n), and counts as one more range in
// `couloir_placer_create`.
couloir_status couloir_placer_retire_range(couloir_placer placer,
                                           uint64_t addr,
                                           uint64_t len);

// Writes a list of the ranges, blocks and retired ranges to the `len` bytes at `list`, in O(n), and sets `list_len` to
// its length. `COULOIR_INVENTORY_BYTES` gives a `len` that is enough. With less, the call gives `COULOIR_OUT_OF_BOUNDS`,
// leaves `list` as it was, and still sets `list_len`. `couloir_inventory_walk` reads the list.
couloir_status couloir_placer_save(couloir_placer placer,
                                   void *list,
                                   size_t len,
                                   size_t *list_len);

// Puts all of the saved list at the start of the `len` bytes at `list` into a placer of the same unit. That must have no
// ranges yet, or the call gives `COULOIR_WRONG_STATE`. A list that is damaged, or whose entries overlap, gives
// `COULOIR_BAD_INVENTORY`. After a failure the placer is as it was.
couloir_status couloir_placer_restore(couloir_placer placer,
                                      const void *list,
                                      size_t len);

// Reads the counters, in bounded time.
couloir_status couloir_placer_stats(couloir_placer placer, couloir_placer_usage *usage);

// Checks every invariant of the bookkeeping, in O(n log n). A broken one is `COULOIR_INTERNAL_ERROR`.
couloir_status couloir_placer_check(couloir_placer placer);

// Makes a pool that holds nothing yet, with room for `blocks` live blocks. `mmu` is copied.
//
// `buffer` has `len` bytes at any alignment, and is the pool's until it is destroyed. `COULOIR_BARE_POOL_BYTES` gives a
// `len` that is enough; with less, this or a later call gives `COULOIR_TABLES_FULL`.
couloir_status couloir_bare_pool_create(void *buffer,
                                        size_t len,
                                        const couloir_mmu *mmu,
                                        uint32_t blocks,
                                        couloir_bare_pool *pool);

// Unmaps every page, those of live blocks and retired ranges too, and destroys the handle. The buffer is the caller's
// again. After a callback's error the call can be repeated.
couloir_status couloir_bare_pool_destroy(couloir_bare_pool pool);

// Allocates a block, and maps pages for it if it must.
couloir_status couloir_bare_pool_allocate(couloir_bare_pool pool,
                                          const couloir_bare_request *request,
                                          uint64_t *addr);

// Allocates a block out of pages that are mapped already, and makes no callback. If there is no such place, or another
// call is using the pool, it gives `COULOIR_WOULD_BLOCK`. An ordinary `couloir_bare_pool_allocate` must have come first,
// and `at` must be 0.
couloir_status couloir_bare_pool_try_allocate(couloir_bare_pool pool,
                                              const couloir_bare_request *request,
                                              uint64_t *addr);

// Frees the block that starts at `addr`. It makes no callback.
couloir_status couloir_bare_pool_free(couloir_bare_pool pool, uint64_t addr);

// Unmaps idle pages until at most `keep` idle bytes remain.
couloir_status couloir_bare_pool_trim(couloir_bare_pool pool, uint64_t keep);

// Counts one more user of `key`, which is any `key_len` bytes, allocating its block if the key is new. A known key whose
// block does not meet `request` gives `COULOIR_INVALID_ARGUMENT`.
couloir_status couloir_bare_pool_acquire(couloir_bare_pool pool,
                                         const char *key,
                                         size_t key_len,
                                         const couloir_bare_request *request,
                                         couloir_bare_key *info);

// Counts one user fewer. The last one frees the block. An unknown key gives `COULOIR_NOT_FOUND`.
couloir_status couloir_bare_pool_release(couloir_bare_pool pool, const char *key, size_t key_len);

// The block under `key`, or `COULOIR_NOT_FOUND`. The count does not change.
couloir_status couloir_bare_pool_get(couloir_bare_pool pool,
                                     const char *key,
                                     size_t key_len,
                                     couloir_bare_key *info);

// Never hands out the memory behind this range again. What is free goes at once, and what a block has goes at its free.
// Its pages stay mapped, and their other bytes in use. The range must lie in one reservation. If a page of it is not
// mapped, the call gives `COULOIR_BAD_ADDRESS`.
couloir_status couloir_bare_pool_retire_range(couloir_bare_pool pool,
                                              uint64_t addr,
                                              uint64_t len);

// Like `couloir_placer_save`, for the reservations, blocks, retired ranges and keys.
couloir_status couloir_bare_pool_save(couloir_bare_pool pool, void *list, size_t len, size_t *list_len);

// Like `couloir_placer_restore`, for a new pool with the same page size and alignment. It asks which pages are still
// mapped, and maps, unmaps and writes nothing. A block that has lost a page is left out, and its address is free for a
// request with `at`.
couloir_status couloir_bare_pool_restore(couloir_bare_pool pool,
                                         const void *list,
                                         size_t len,
                                         couloir_restored *restored);

// Reads the counters.
couloir_status couloir_bare_pool_stats(couloir_bare_pool pool, couloir_bare_usage *usage);

// Checks every invariant of the bookkeeping, in O(n log n). A broken one is `COULOIR_INTERNAL_ERROR`.
couloir_status couloir_bare_pool_check(couloir_bare_pool pool);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

// An aclrtStream is a `void *`, which C would pass for a `const couloir_stream *` without a word. These macros make that an
// error, as it is in C++. The conditional has the struct's type only for a pointer to one, and for NULL. A call that seems to
// have too many arguments, because of a compound literal, finds no macro for that number and goes unchecked.
#if !defined(__cplusplus) && !defined(COULOIR_NO_STD)
#define COULOIR_NEEDS_A_couloir_stream(pointer) sizeof((1 ? (pointer) : (const couloir_stream *)0)->handle)
#define COULOIR_CHECKED_(call, ...) \
    ((void)(COULOIR_SECOND_(COULOIR_JOIN_(COULOIR_##call##_, COULOIR_COUNT_(__VA_ARGS__))(__VA_ARGS__), 0, ~)), (call)(__VA_ARGS__))
#define COULOIR_COUNT_(...) COULOIR_17TH_(__VA_ARGS__, 16, 15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, ~)
#define COULOIR_17TH_(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, count, ...) count
#define COULOIR_JOIN_(left, right) COULOIR_JOIN_NOW_(left, right)
#define COULOIR_JOIN_NOW_(left, right) left##right
#define COULOIR_SECOND_(...) COULOIR_SECOND_NOW_(__VA_ARGS__)
#define COULOIR_SECOND_NOW_(first, second, ...) second
#define couloir_pool_allocate(...) COULOIR_CHECKED_(couloir_pool_allocate, __VA_ARGS__)
#define COULOIR_couloir_pool_allocate_5(a1, a2, a3, a4, a5) ~, COULOIR_NEEDS_A_couloir_stream(a4)
#define couloir_pool_free_after(...) COULOIR_CHECKED_(couloir_pool_free_after, __VA_ARGS__)
#define COULOIR_couloir_pool_free_after_3(a1, a2, a3) ~, COULOIR_NEEDS_A_couloir_stream(a3)
#define couloir_pool_use_on(...) COULOIR_CHECKED_(couloir_pool_use_on, __VA_ARGS__)
#define COULOIR_couloir_pool_use_on_3(a1, a2, a3) ~, COULOIR_NEEDS_A_couloir_stream(a3)
#define couloir_pool_read_on(...) COULOIR_CHECKED_(couloir_pool_read_on, __VA_ARGS__)
#define COULOIR_couloir_pool_read_on_3(a1, a2, a3) ~, COULOIR_NEEDS_A_couloir_stream(a3)
#define couloir_pool_withdraw_use(...) COULOIR_CHECKED_(couloir_pool_withdraw_use, __VA_ARGS__)
#define COULOIR_couloir_pool_withdraw_use_4(a1, a2, a3, a4) ~, COULOIR_NEEDS_A_couloir_stream(a3) + COULOIR_NEEDS_A_couloir_stream(a4)
#define couloir_pool_stream_finished(...) COULOIR_CHECKED_(couloir_pool_stream_finished, __VA_ARGS__)
#define COULOIR_couloir_pool_stream_finished_2(a1, a2) ~, COULOIR_NEEDS_A_couloir_stream(a2)
#define couloir_pool_retire_stream(...) COULOIR_CHECKED_(couloir_pool_retire_stream, __VA_ARGS__)
#define COULOIR_couloir_pool_retire_stream_2(a1, a2) ~, COULOIR_NEEDS_A_couloir_stream(a2)
#define couloir_pool_begin_capture(...) COULOIR_CHECKED_(couloir_pool_begin_capture, __VA_ARGS__)
#define COULOIR_couloir_pool_begin_capture_3(a1, a2, a3) ~, COULOIR_NEEDS_A_couloir_stream(a2)
#define couloir_pool_end_capture(...) COULOIR_CHECKED_(couloir_pool_end_capture, __VA_ARGS__)
#define COULOIR_couloir_pool_end_capture_2(a1, a2) ~, COULOIR_NEEDS_A_couloir_stream(a2)
#define couloir_arena_use_on(...) COULOIR_CHECKED_(couloir_arena_use_on, __VA_ARGS__)
#define COULOIR_couloir_arena_use_on_2(a1, a2) ~, COULOIR_NEEDS_A_couloir_stream(a2)
#define couloir_arena_reset_after(...) COULOIR_CHECKED_(couloir_arena_reset_after, __VA_ARGS__)
#define COULOIR_couloir_arena_reset_after_2(a1, a2) ~, COULOIR_NEEDS_A_couloir_stream(a2)
#define couloir_keyed_acquire(...) COULOIR_CHECKED_(couloir_keyed_acquire, __VA_ARGS__)
#define COULOIR_couloir_keyed_acquire_7(a1, a2, a3, a4, a5, a6, a7) ~, COULOIR_NEEDS_A_couloir_stream(a6)
#define couloir_keyed_release(...) COULOIR_CHECKED_(couloir_keyed_release, __VA_ARGS__)
#define COULOIR_couloir_keyed_release_5(a1, a2, a3, a4, a5) ~, COULOIR_NEEDS_A_couloir_stream(a4)
#define couloir_manager_caching_malloc(...) COULOIR_CHECKED_(couloir_manager_caching_malloc, __VA_ARGS__)
#define COULOIR_couloir_manager_caching_malloc_7(a1, a2, a3, a4, a5, a6, a7) ~, COULOIR_NEEDS_A_couloir_stream(a5)
#define couloir_manager_try_free_blocks(...) COULOIR_CHECKED_(couloir_manager_try_free_blocks, __VA_ARGS__)
#define COULOIR_couloir_manager_try_free_blocks_5(a1, a2, a3, a4, a5) ~, COULOIR_NEEDS_A_couloir_stream(a3)
#endif

#endif  /* COULOIR_H */
