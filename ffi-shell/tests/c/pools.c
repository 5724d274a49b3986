/* Host pools: blocks, errors, settings, threads and fork. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

static couloir_pool host(uint64_t limit) { return open_pool(COULOIR_BACKEND_HOST, limit); }

static void blocks_are_counted_and_given_back(void) {
    couloir_pool pool = host(0);
    char *block;
    OK(couloir_pool_allocate(pool, 3 * MIB, 4096, NULL, (void **)&block));
    CHECK((uintptr_t)block % 4096 == 0);
    memset(block, 7, 3 * MIB);
    OK(couloir_pool_resize(pool, block, 5 * MIB));
    CHECK(block[3 * MIB - 1] == 7 && stats_of(pool).live_bytes == 5 * MIB);

    couloir_range around;
    bool owns;
    OK(couloir_pool_block_containing(pool, block + MIB, &around));
    CHECK(around.addr == block && around.len == 5 * MIB);
    CHECK(!couloir_pool_owns(pool, block + 1, &owns) && owns);
    CHECK(!couloir_pool_owns(pool, &owns, &owns) && !owns);

    uint64_t released;
    OK(couloir_pool_free(pool, block));
    OK(couloir_pool_trim(pool, 0, &released));
    CHECK(released == 6 * MIB && stats_of(pool).held_bytes == 0 && stats_of(pool).peak_live_bytes == 5 * MIB);
    OK(couloir_pool_reset_peaks(pool));
    CHECK(stats_of(pool).peak_live_bytes == 0);
    OK(couloir_pool_check(pool));
    OK(couloir_pool_destroy(pool));
}

static void zeroed_blocks_read_as_zero_when_reused(void) {
    couloir_pool pool = host(0);
    void *dirty = allocate(pool, 2 * MIB, NULL), *clean;
    memset(dirty, 0xff, 2 * MIB);
    OK(couloir_pool_free(pool, dirty));
    OK(couloir_pool_allocate_zeroed(pool, 3 * MIB, 0, &clean));
    for (size_t i = 0; i < 3 * MIB; i += 509) CHECK(((char *)clean)[i] == 0);
    OK(couloir_pool_destroy(pool));
}

static void bad_frees_are_errors(void) {
    couloir_pool pool = host(0), other = host(0);
    char *block = allocate(pool, KIB, NULL);
    GIVES(COULOIR_BAD_ADDRESS, couloir_pool_free(pool, block + 64));
    SAYS("inside the block");
    GIVES(COULOIR_BAD_ADDRESS, couloir_pool_free(other, block));
    OK(couloir_pool_free(pool, NULL));
    OK(couloir_pool_free(pool, block));
    GIVES(COULOIR_BAD_ADDRESS, couloir_pool_free(pool, block));
    SAYS("freed twice");
    OK(couloir_pool_destroy(pool));
    OK(couloir_pool_destroy(other));
}

static void bad_arguments_are_errors_and_clear_the_result(void) {
    couloir_pool pool = host(0);
    void *addr = &pool;
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_pool_allocate(pool, 0, 0, NULL, &addr));
    CHECK(addr == NULL);
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_pool_allocate(pool, UINT64_MAX, 0, NULL, &addr));
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_pool_allocate(pool, 1, 48, NULL, &addr));
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_pool_allocate(pool, 1, 0, NULL, NULL));
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_pool_stats(pool, NULL));
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_pool_retire_stream(pool, NULL));
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_pool_suspend(pool, 9));
    CHECK(stats_of(pool).allocations == 0);

    char *block = allocate(pool, 8, NULL), text[9] = "";
    OK(couloir_pool_write(pool, block, "couloir", 8));
    CHECK(!couloir_pool_read(pool, block + 3, text, 5) && !strcmp(text, "loir"));
    GIVES(COULOIR_OUT_OF_BOUNDS, couloir_pool_read(pool, block, text, 9));
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_pool_read(pool, block, NULL, 1));
    CHECK(!strcmp(couloir_status_name(-1), "unknown status"));
    OK(couloir_pool_destroy(pool));
}

static void null_stale_and_mistyped_handles_are_errors(void) {
    couloir_pool null = {0}, stale = host(0);
    OK(couloir_pool_destroy(stale));
    couloir_pool successor = host(0);
    couloir_budget budget;
    OK(couloir_budget_with_limit(0, &budget));
    couloir_pool bad[] = {null, stale, {budget.id}, {UINT64_MAX}, {successor.id + 1}};
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) {
        void *addr;
        GIVES(COULOIR_BAD_HANDLE, couloir_pool_allocate(bad[i], 1, 0, NULL, &addr));
        GIVES(COULOIR_BAD_HANDLE, couloir_pool_destroy(bad[i]));
    }
    OK(couloir_budget_destroy(budget));
    OK(couloir_pool_destroy(successor));
}

static void out_of_memory_says_what_ran_short(void) {
    couloir_pool pool = host(4 * MIB);
    void *addr;
    uint64_t limit;
    GIVES(COULOIR_OUT_OF_MEMORY, couloir_pool_allocate(pool, 5 * MIB, 0, NULL, &addr));
    CHECK(couloir_last_shortage() == COULOIR_SHORTAGE_LIMIT);
    SAYS("limit 4.00 MiB");
    OK(couloir_pool_set_limit(pool, 6 * MIB));
    CHECK(!couloir_pool_limit(pool, &limit) && limit == 6 * MIB);
    CHECK(!couloir_pool_largest_available(pool, &limit) && limit == 6 * MIB);
    allocate(pool, 5 * MIB, NULL);
    OK(couloir_pool_destroy(pool));
}

static void structs_of_other_versions_work_or_are_refused(void) {
    struct {
        couloir_config config;
        uint64_t newer;
    } longer = {COULOIR_INIT(couloir_config), 0};
    longer.config.backend = COULOIR_BACKEND_HOST;
    longer.config.struct_size = sizeof longer;
    couloir_pool pool, refused;
    OK(couloir_pool_open(&longer.config, &pool));
    longer.newer = 1;
    GIVES(COULOIR_UNSUPPORTED, couloir_pool_open(&longer.config, &refused));
    longer.config.struct_size = 0;
    GIVES(COULOIR_INVALID_ARGUMENT, couloir_pool_open(&longer.config, &refused));
    SAYS("COULOIR_INIT(couloir_config)");

    struct {
        couloir_stats stats;
        uint64_t newer, beyond;
    } wide = {{.struct_size = sizeof(couloir_stats) + 8}, 1, 2};
    OK(couloir_pool_stats(pool, &wide.stats));
    CHECK(wide.stats.struct_size == sizeof(couloir_stats) + 8 && wide.newer == 0 && wide.beyond == 2);
    OK(couloir_pool_destroy(pool));
}

static void settings_come_from_the_struct_then_the_environment(void) {
    couloir_config config = COULOIR_INIT(couloir_config);
    config.backend = COULOIR_BACKEND_HOST;
    couloir_pool pool;
    setenv("COULOIR_MODE", "loose", 1);
    GIVES(COULOIR_BAD_CONFIG, couloir_pool_open(&config, &pool));
    SAYS("COULOIR_MODE");
    config.mode = COULOIR_MODE_STEADY;
    config.idle_budget = 0;
    OK(couloir_pool_open(&config, &pool));
    unsetenv("COULOIR_MODE");

    couloir_properties facts = COULOIR_INIT(couloir_properties);
    OK(couloir_pool_properties(pool, &facts));
    CHECK(facts.mode == COULOIR_MODE_STEADY && facts.is_host_memory && !strcmp(facts.backend_name, "host"));
    OK(couloir_pool_free(pool, allocate(pool, 8 * MIB, NULL)));
    CHECK(stats_of(pool).held_bytes == 0);
    OK(couloir_pool_destroy(pool));
    config.mode = 77;
    GIVES(COULOIR_BAD_CONFIG, couloir_pool_open(&config, &pool));
}

static void pools_of_one_budget_take_each_others_idle_pages(void) {
    couloir_config config = COULOIR_INIT(couloir_config);
    config.backend = COULOIR_BACKEND_HOST;
    OK(couloir_budget_with_limit(8 * MIB, &config.budget));
    couloir_pool first, second;
    OK(couloir_pool_open(&config, &first));
    OK(couloir_pool_open(&config, &second));
    OK(couloir_pool_free(first, allocate(first, 8 * MIB, NULL)));
    allocate(second, 8 * MIB, NULL);
    uint64_t held;
    CHECK(!couloir_budget_held(config.budget, &held) && held == 8 * MIB && stats_of(first).held_bytes == 0);
    OK(couloir_budget_destroy(config.budget));
    OK(couloir_pool_destroy(first));
    OK(couloir_pool_destroy(second));
}

static void suspending_keeps_addresses_and_pins_refuse_it(void) {
    couloir_pool pool = host(0);
    char *block = allocate(pool, 2 * MIB, NULL);
    strcpy(block, "weights");
    couloir_pin pin;
    OK(couloir_pool_pin(pool, block, &pin));
    GIVES(COULOIR_PINNED, couloir_pool_suspend(pool, COULOIR_CONTENTS_SAVE));
    GIVES(COULOIR_PINNED, couloir_pool_free(pool, block));
    GIVES(COULOIR_PINNED, couloir_pool_destroy(pool));
    OK(couloir_pin_destroy(pin));

    bool suspended;
    void *addr;
    OK(couloir_pool_suspend(pool, COULOIR_CONTENTS_SAVE));
    CHECK(!couloir_pool_is_suspended(pool, &suspended) && suspended && stats_of(pool).held_bytes == 0);
    GIVES(COULOIR_SUSPENDED, couloir_pool_allocate(pool, 1, 0, NULL, &addr));
    OK(couloir_pool_resume(pool));
    CHECK(!strcmp(block, "weights"));
    GIVES(COULOIR_WRONG_STATE, couloir_pool_resume(pool));
    OK(couloir_pool_destroy(pool));
}

static atomic_int destroyed;

static void *use_then_destroy(void *argument) {
    couloir_pool pool = *(couloir_pool *)argument;
    CHECK(!*couloir_last_error());
    for (int i = 0; i < 200; i++) {
        void *addr;
        couloir_status status = couloir_pool_allocate(pool, 256, 0, NULL, &addr);
        if (!status) status = couloir_pool_free(pool, addr);
        CHECK(!status || status == COULOIR_BAD_HANDLE || status == COULOIR_CLOSED || status == COULOIR_BUSY);
    }
    couloir_status status = couloir_pool_destroy(pool);
    CHECK(!status || status == COULOIR_BAD_HANDLE || status == COULOIR_BUSY);
    destroyed += !status;
    return NULL;
}

static void of_racing_destroys_exactly_one_succeeds(void) {
    for (int round = 1; round <= 100; round++) {
        couloir_pool pool = host(0);
        pthread_t threads[4];
        for (int i = 0; i < 4; i++) CHECK(!pthread_create(&threads[i], NULL, use_then_destroy, &pool));
        for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
        CHECK(destroyed == round);
    }
}

static atomic_bool stop;

static void *churn(void *argument) {
    couloir_pool pool = *(couloir_pool *)argument;
    while (!stop) OK(couloir_pool_free(pool, allocate(pool, 256, NULL)));
    return NULL;
}

static void a_forked_child_does_not_wait_for_other_threads_calls(void) {
    couloir_pool pool = host(0);
    OK(couloir_pool_free(pool, allocate(pool, 256, NULL)));
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, churn, &pool));
    while (stats_of(pool).allocations < 10) usleep(100);
    for (int i = 0; i < 10; i++) {
        pid_t child = fork();
        if (!child) {
            alarm(60);
            memset(allocate(pool, KIB, NULL), 1, KIB);
            _exit(couloir_pool_destroy(pool));
        }
        int status;
        CHECK(waitpid(child, &status, 0) == child && status == 0);
    }
    stop = true;
    pthread_join(thread, NULL);
    OK(couloir_pool_destroy(pool));
}

static void a_lowered_limit_takes_idle_pages(void) {
    couloir_pool pool = open_pool(COULOIR_BACKEND_HOST, 0);
    OK(couloir_pool_free(pool, allocate(pool, 32 * MIB, NULL)));
    OK(couloir_pool_set_limit(pool, 8 * MIB));
    CHECK(stats_of(pool).held_bytes <= 8 * MIB);
    OK(couloir_pool_destroy(pool));
}

int main(void) {
    RUN(a_lowered_limit_takes_idle_pages);
    RUN(blocks_are_counted_and_given_back);
    RUN(zeroed_blocks_read_as_zero_when_reused);
    RUN(bad_frees_are_errors);
    RUN(bad_arguments_are_errors_and_clear_the_result);
    RUN(null_stale_and_mistyped_handles_are_errors);
    RUN(out_of_memory_says_what_ran_short);
    RUN(structs_of_other_versions_work_or_are_refused);
    RUN(settings_come_from_the_struct_then_the_environment);
    RUN(pools_of_one_budget_take_each_others_idle_pages);
    RUN(suspending_keeps_addresses_and_pins_refuse_it);
    RUN(of_racing_destroys_exactly_one_succeeds);
    RUN(a_forked_child_does_not_wait_for_other_threads_calls);
}
