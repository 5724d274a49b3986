/* Ascend devices and GMem, on the simulator. */
#include "simulator.h"

static void keep_message(void *kept, couloir_log_level level, const char *message) {
    CHECK(level == COULOIR_LOG_INFO);
    snprintf(kept, 400, "%s", message);
}

/* It must come first, since a device is described only once. */
static void a_handler_gets_the_log(void) {
    char kept[400] = "";
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_set_log_handler(keep_message, kept, 9));
    OK(couloir_set_log_handler(keep_message, kept, COULOIR_LOG_INFO));
    OK(couloir_pool_destroy(open_pool(COULOIR_BACKEND_ACL, 0)));
    OK(couloir_set_log_handler(NULL, NULL, 0));
    CHECK(strstr(kept, "device 0: couloir") && strstr(kept, "stitching on"));
}

static void a_named_backend_that_is_missing_does_not_fall_back(void) {
    couloir_config config = COULOIR_INIT(couloir_config);
    config.backend = COULOIR_BACKEND_ACL;
    config.acl_lib = "no/such/libascendcl.so";
    couloir_pool pool;
    GIVES(COULOIR_LOAD_ERROR, couloir_pool_open(&config, &pool));
    SAYS("no/such/libascendcl.so");
}

static void the_callers_streams_never_race_on_a_reused_block(void) {
    couloir_pool pool = open_pool(COULOIR_BACKEND_DEFAULT, 8 * MIB);
    couloir_stream streams[2] = {{new_stream(), NULL}, {new_stream(), NULL}};
    for (uint64_t i = 0; i < 20; i++) {
        const couloir_stream *stream = &streams[i % 2];
        void *block = allocate(pool, 6 * MIB, stream);
        CHECK(!couloirSimFill(stream->handle, block, 6 * MIB, i));
        CHECK(!couloirSimCheck(stream->handle, block, 6 * MIB, i));
        OK(couloir_pool_free(pool, block));
    }
    CHECK(stats_of(pool).host_waits > 0 && gauge("physical", 0) > 0);
    for (int i = 0; i < 2; i++) {
        OK(couloir_pool_retire_stream(pool, &streams[i]));
        CHECK(!aclrtDestroyStream(streams[i].handle));
    }
    OK(couloir_pool_destroy(pool));
    CHECK(gauge("physical", 0) == 0);
}

static void queued_copies_carry_bytes_across_streams_and_devices(void) {
    couloir_acl_stream near, far;
    char *host;
    void *on_near, *on_far;
    int32_t device;
    OK(couloir_acl_stream_create(0, &near));
    OK(couloir_acl_stream_create(1, &far));
    OK(couloir_ascend_malloc_host(16, (void **)&host));
    OK(couloir_ascend_malloc_on(8, near, &on_near));
    OK(couloir_ascend_malloc_on(8, far, &on_far));
    CHECK(!couloir_ascend_device_of(on_far, &device) && device == 1);

    strcpy(host, "couloir");
    OK(couloir_ascend_upload_on(host, on_near, 8, near));
    OK(couloir_acl_stream_wait_for(far, near));
    OK(couloir_ascend_copy_on(on_near, on_far, 8, far));
    OK(couloir_ascend_download_on(on_far, host + 8, 8, far));
    GIVES(COULOIR_OUT_OF_BOUNDS, couloir_ascend_download_on(on_far, host + 8, 9, far));
    OK(couloir_ascend_use_on(on_near, far));
    OK(couloir_ascend_free_on(on_near, near));
    OK(couloir_ascend_free_on(on_far, far));
    OK(couloir_acl_stream_synchronize(far));
    CHECK(!strcmp(host + 8, "couloir"));

    OK(couloir_ascend_free_host(host));
    OK(couloir_acl_stream_destroy(near));
    OK(couloir_acl_stream_destroy(far));
    GIVES(COULOIR_BAD_HANDLE, couloir_ascend_malloc_on(8, far, &on_far));
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_ascend_malloc(8, 2, &on_far));
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_ascend_malloc(8, -2, &on_far));
    OK(couloir_ascend_clear(NULL));
    CHECK(gauge("physical", 0) == 0 && gauge("physical", 1) == 0 && gauge("pinned", 0) == 0);
}

static void an_arena_is_freed_after_the_streams_that_are_named(void) {
    couloir_acl_stream stream;
    couloir_stream id;
    couloir_pool pinned;
    couloir_arena arena;
    void *block;
    OK(couloir_acl_stream_create(0, &stream));
    OK(couloir_acl_stream_id(stream, &id));
    OK(couloir_ascend_pinned_pool(&pinned));
    OK(couloir_arena_create(pinned, NULL, &arena));
    for (int said_at_reset = 0; said_at_reset < 2; said_at_reset++) {
        OK(couloir_arena_allocate(arena, 8, 0, &block));
        CHECK(gauge("pinned", 0) > 0);
        if (!said_at_reset) OK(couloir_arena_use_on(arena, &id));
        OK(couloir_arena_reset_after(arena, said_at_reset ? &id : NULL));
        CHECK(stats_of(pinned).live_bytes == 0 && stats_of(pinned).pending_bytes > 0);
        OK(couloir_pool_stream_finished(pinned, &id));
        CHECK(stats_of(pinned).pending_bytes == 0);
    }
    OK(couloir_arena_destroy(arena));
    OK(couloir_pool_trim(pinned, 0, NULL));
    OK(couloir_pool_destroy(pinned));
    OK(couloir_acl_stream_destroy(stream));
}

static void a_named_pool_sleeps_and_outlives_its_handles(void) {
    couloir_pool weights;
    char back[8];
    OK(couloir_ascend_named_pool(1, "weights", &weights));
    void *block = allocate(weights, 3 * MIB, NULL);
    OK(couloir_pool_write(weights, block, "couloir", 8));
    OK(couloir_pool_suspend(weights, COULOIR_CONTENTS_SAVE));
    CHECK(gauge("physical", 1) == 0);
    OK(couloir_pool_destroy(weights));

    OK(couloir_ascend_named_pool(1, "weights", &weights));
    OK(couloir_pool_resume(weights));
    CHECK(!couloir_ascend_copy_to_host(block, back, 8, COULOIR_ANY_DEVICE) && !strcmp(back, "couloir"));
    OK(couloir_ascend_free(block));
    OK(couloir_pool_destroy(weights));
}

static void a_refused_workspace_is_explained(void) {
    void *stream = new_stream();
    couloir_pool pool;
    OK(couloir_ascend_pool(0, COULOIR_MEMORY_TYPE_HBM, &pool));
    OK(couloir_pool_set_limit(pool, 2 * MIB));
    OK(couloir_lender_register(stream));
    CHECK(couloirSimRunOperator(stream, 4 * MIB, NULL, NULL));
    GIVES(COULOIR_OUT_OF_MEMORY, couloir_lender_take_error(stream));
    OK(couloir_lender_take_error(stream));
    OK(couloir_lender_unregister(stream));
    GIVES(COULOIR_NOT_FOUND, couloir_lender_unregister(stream));
    OK(couloir_pool_destroy(pool));
    CHECK(!aclrtDestroyStream(stream));
}

static void gmem_says_why_it_is_off(void) {
    bool enabled;
    couloir_range mapping;
    CHECK(!couloir_gmem_is_eager_free_enabled(&enabled) && !enabled);
    CHECK(couloir_gmem_map(MIB, NULL, &mapping) && !mapping.addr);
    SAYS("MS_ENABLE_GMEM");
}

static void the_pools_of_a_device_share_its_limit_and_its_figures(void) {
    couloir_config config = COULOIR_INIT(couloir_config);
    config.device = 1;
    config.alignment = 512;
    config.tail_padding = false;
    couloir_pool pool, region;
    couloir_device device;
    void *refused;
    OK(couloir_ascend_clear(NULL));
    OK(couloir_pool_open(&config, &pool));
    OK(couloir_pool_device(pool, &device));
    OK(couloir_device_set_limit(device, 4 * MIB, true));

    allocate(pool, 2 * MIB, NULL);
    CHECK(stats_of(pool).held_bytes == 2 * MIB);
    OK(couloir_ascend_named_pool(1, "cache", &region));
    void *cache = allocate(region, 1, NULL);
    GIVES(COULOIR_OUT_OF_MEMORY, couloir_pool_allocate(pool, MIB, 0, NULL, &refused));
    SAYS("region \"cache\" holds 2.00 MiB");
    couloir_stats stats = COULOIR_INIT(couloir_stats);
    CHECK(!couloir_device_stats(device, &stats) && stats.held_bytes == 4 * MIB && stats.live_blocks == 2);

    OK(couloir_pool_free(region, cache));
    OK(couloir_pool_destroy(region));
    OK(couloir_pool_destroy(pool));
    OK(couloir_device_set_limit(device, 0, true));
    OK(couloir_device_destroy(device));
}

static void add_to_set(void *bytes, const couloir_extent *extent) {
    if (extent->set_number != 0) ((uint64_t *)bytes)[extent->kind == COULOIR_EXTENT_LIVE] += extent->range.len;
}

static void a_request_names_its_set_and_can_bring_a_block_back(void) {
    couloir_pool pool = open_pool(COULOIR_BACKEND_ACL, 0);
    couloir_request request = COULOIR_INIT(couloir_request);
    couloir_range first, second, again;
    request.size = MIB;
    OK(couloir_pool_create_private_set(pool, &request.set));
    OK(couloir_pool_capture_begins(pool));
    OK(couloir_pool_allocate_with(pool, &request, &first));
    OK(couloir_pool_allocate_with(pool, &request, &second));
    GIVES(COULOIR_CAPTURING, couloir_pool_trim(pool, 0, NULL));
    OK(couloir_pool_capture_ended(pool));
    CHECK(first.len == MIB + 64);

    request.at = second.addr;
    GIVES(COULOIR_NO_ROOM, couloir_pool_allocate_with(pool, &request, &again));
    OK(couloir_pool_free(pool, first.addr));
    OK(couloir_pool_free(pool, second.addr));
    CHECK(!couloir_pool_allocate_with(pool, &request, &again) && again.addr == second.addr);
    uint64_t bytes[2] = {0, 0};
    OK(couloir_pool_walk(pool, add_to_set, bytes));
    CHECK(bytes[1] == again.len && bytes[0] + bytes[1] == stats_of(pool).held_bytes);
    OK(couloir_private_set_destroy(request.set));
    OK(couloir_pool_destroy(pool));
}

static void a_withdrawn_use_does_not_hold_a_block_back(void) {
    couloir_pool pool = open_pool(COULOIR_BACKEND_ACL, 0);
    couloir_stream own = {new_stream(), NULL}, other = {new_stream(), NULL};
    void *block = allocate(pool, 6 * MIB, &own);
    OK(couloir_pool_use_on(pool, block, &other));
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_pool_withdraw_use(pool, block, &other, NULL));
    OK(couloir_pool_withdraw_use(pool, block, &other, &own));
    OK(couloir_pool_free(pool, block));
    uint64_t calls = stats_of(pool).driver_calls;
    CHECK(allocate(pool, 6 * MIB, &own) == block && stats_of(pool).driver_calls == calls);
    OK(couloir_pool_destroy(pool));
}

int main(void) {
    CHECK(!aclrtSetDevice(0));
    RUN(a_handler_gets_the_log);
    RUN(a_named_backend_that_is_missing_does_not_fall_back);
    RUN(the_callers_streams_never_race_on_a_reused_block);
    RUN(queued_copies_carry_bytes_across_streams_and_devices);
    RUN(an_arena_is_freed_after_the_streams_that_are_named);
    RUN(a_named_pool_sleeps_and_outlives_its_handles);
    RUN(a_refused_workspace_is_explained);
    RUN(the_pools_of_a_device_share_its_limit_and_its_figures);
    RUN(a_request_names_its_set_and_can_bring_a_block_back);
    RUN(a_withdrawn_use_does_not_hold_a_block_back);
    RUN(gmem_says_why_it_is_off);
    CHECK(gauge("violations", 0) == 0);
}
