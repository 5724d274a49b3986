/* What the manager's C calls have beyond GraphEngine's, on the host and the simulator. */
#include "check.h"

#define HBM COULOIR_RT_MEMORY_HBM

static couloir_manager start(uint64_t limit) {
    couloir_config config = COULOIR_INIT(couloir_config);
    config.backend = COULOIR_BACKEND_HOST;
    config.limit = limit;
    couloir_manager manager;
    void *addr;
    OK(couloir_manager_create(&manager));
    OK(couloir_manager_configure(manager, &config, NULL));
    GIVES(COULOIR_WRONG_STATE, couloir_manager_malloc_memory(manager, HBM, NULL, 1, 0, &addr));
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_manager_initialize(manager, (couloir_rt_mem_type[]){0x55}, 1));
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_manager_initialize(manager, NULL, 1));
    OK(couloir_manager_initialize(manager, (couloir_rt_mem_type[]){HBM}, 1));
    return manager;
}

static void add_weights(void *user, const couloir_holding *holding) {
    if (!strcmp(holding->purpose, "weights") && holding->device == 3) *(uint64_t *)user += holding->bytes;
}

static void usage_and_shortages_name_the_holders(void) {
    couloir_manager manager = start(8 * MIB);
    couloir_key_info info;
    couloir_pool pool;
    void *addr;
    uint64_t weights = 0;
    OK(couloir_manager_malloc_keyed(manager, HBM, "weights", "model", 5, 6 * MIB, 3, &info));
    CHECK(!couloir_manager_usage(manager, add_weights, &weights) && weights == 6 * MIB);
    GIVES(COULOIR_OUT_OF_MEMORY, couloir_manager_malloc_memory(manager, HBM, "scratch", 4 * MIB, 3, &addr));
    CHECK(couloir_last_shortage() == COULOIR_SHORTAGE_LIMIT && couloir_last_ge_status() == 0x50104005);
    SAYS("weights");

    OK(couloir_manager_pool(manager, HBM, 3, &pool));
    CHECK(stats_of(pool).live_bytes == 6 * MIB);
    OK(couloir_manager_destroy(manager));
    GIVES(COULOIR_CLOSED, couloir_pool_allocate(pool, 1, 0, NULL, &addr));
    OK(couloir_pool_destroy(pool));
}

static void a_session_keeps_its_quota(void) {
    couloir_manager manager = start(0);
    couloir_arena_config config = COULOIR_INIT(couloir_arena_config);
    config.quota = KIB;
    void *addr;
    OK(couloir_manager_session_open(manager, HBM, 7, &config, 0));
    GIVES(COULOIR_WRONG_STATE, couloir_manager_session_open(manager, HBM, 7, NULL, 0));
    GIVES(COULOIR_QUOTA_EXCEEDED, couloir_manager_session_malloc(manager, HBM, 2 * KIB, 7, 0, &addr));
    OK(couloir_manager_destroy(manager));
}

static void two_managers_share_a_variable(void) {
    couloir_manager first = start(0), second = start(0);
    couloir_variable made, attached;
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_manager_attach_shared_memory(second, "table", 0, 64, &attached));
    GIVES(COULOIR_NOT_FOUND, couloir_manager_attach_shared_memory(second, "table", 0, 0, &attached));
    OK(couloir_manager_malloc_shared_memory(first, "table", (int64_t[]){8}, 1, 0, 0, 0, &made));
    OK(couloir_manager_attach_shared_memory(second, "table", 0, COULOIR_VARIABLE_HOST_ONLY, &attached));
    strcpy(made.addr, "couloir");
    CHECK(made.is_new && !attached.is_new && !attached.device_addr && !strcmp(attached.addr, "couloir"));
    OK(couloir_manager_free_shared_memory(second, "table"));
    GIVES(COULOIR_NOT_FOUND, couloir_manager_variable(second, "table", &attached));
    OK(couloir_manager_destroy(first));
    OK(couloir_manager_destroy(second));
}

static int32_t open_regions(void *user, const couloir_region *regions, size_t count) {
    for (size_t i = 0; i < count; i++) *(uint64_t *)user += regions[i].len;
    return 0;
}

static int32_t close_regions(void *user, const couloir_region *regions, size_t count) {
    for (size_t i = 0; i < count; i++) *(uint64_t *)user -= regions[i].len;
    return 0;
}

static void a_transport_has_its_regions_until_the_manager_is_finalized(void) {
    couloir_manager manager = start(0);
    uint64_t exposed = 0;
    size_t kept;
    couloir_transport transport = {sizeof transport, &exposed, open_regions, close_regions};
    couloir_range block = {NULL, KIB};
    OK(couloir_manager_set_transport(manager, &transport));
    OK(couloir_manager_init_rdma_pool(manager, MIB, HBM, 0));
    OK(couloir_manager_host_malloc(manager, HBM, block.len, &block.addr));
    CHECK(!couloir_manager_rdma_remote_register(manager, &block, 1, HBM, 0) && exposed == MIB + KIB);
    GIVES(COULOIR_PINNED, couloir_manager_host_free(manager, HBM, block.addr));
    CHECK(!couloir_manager_finalize(manager, &kept) && !kept && !exposed);
    OK(couloir_manager_destroy(manager));
}

static void a_910b_registers_only_with_a_communicator(void) {
    /* The process's manager need not be finalized, which would have to abandon the pool. */
    couloir_manager manager;
    couloir_range pool;
    void *communicator = &pool, *handle; /* The simulator takes any pointer. */
    OK(couloir_manager_instance(&manager));
    OK(couloir_manager_initialize(manager, (couloir_rt_mem_type[]){HBM}, 1));
    OK(couloir_manager_init_rdma_pool(manager, MIB, HBM, 0));
    OK(couloir_manager_rdma_range(manager, HBM, 0, &pool));
    GIVES(COULOIR_UNSUPPORTED, couloir_manager_rdma_remote_register(manager, NULL, 0, HBM, 0));
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_manager_hccl_register(manager, NULL, "pool", pool.addr, MIB, &handle));
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_manager_hccl_register(manager, communicator, NULL, pool.addr, MIB, &handle));
    CHECK(!couloir_manager_hccl_register(manager, communicator, "pool", pool.addr, MIB, &handle) && handle);
    GIVES(COULOIR_DRIVER_ERROR, couloir_manager_hccl_register(manager, communicator, "pool", pool.addr, MIB, &handle));
    SAYS("HCCL_E_PARA");
    OK(couloir_manager_destroy(manager));
}

static void a_host_backend_that_was_chosen_is_no_stand_in(void) {
    couloir_manager manager = start(0);
    bool is_stand_in;
    CHECK(!couloir_manager_is_stand_in(manager, &is_stand_in) && !is_stand_in);
    OK(couloir_manager_destroy(manager));
}

int main(void) {
    RUN(usage_and_shortages_name_the_holders);
    RUN(a_session_keeps_its_quota);
    RUN(two_managers_share_a_variable);
    RUN(a_transport_has_its_regions_until_the_manager_is_finalized);
    RUN(a_910b_registers_only_with_a_communicator);
    RUN(a_host_backend_that_was_chosen_is_no_stand_in);
}
