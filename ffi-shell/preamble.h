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
