/* Memory bugs in a host pool that has checks. */
#define _GNU_SOURCE
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

static couloir_pool checked(void) {
    couloir_config config = COULOIR_INIT(couloir_config);
    config.backend = COULOIR_BACKEND_HOST, config.check = COULOIR_CHECK_BLOCKS;
    couloir_pool pool;
    OK(couloir_pool_open(&config, &pool));
    return pool;
}

static void a_call_returns_what_it_finds_and_what_was_caught(void) {
    couloir_pool pool = checked();
    unsigned char *block = allocate(pool, 10, NULL), *other = allocate(pool, 20, NULL);
    CHECK(block[0] == 0xFF && block[9] == 0xFF);
    OK(couloir_check_memory());
    block[10] = 0;
    CHECK(couloir_check_memory() == COULOIR_MEMORY_BUG);
    CHECK(strstr(couloir_last_error(), "past the end of a block of 10 bytes, at offset 10"));

    CHECK(!couloir_catch_memory_bugs(true));
    other[-1] = 0;
    OK(couloir_pool_free(pool, other));
    CHECK(couloir_catch_memory_bugs(false));
    CHECK(couloir_check_memory() == COULOIR_MEMORY_BUG && strstr(couloir_last_error(), "before the start"));
    OK(couloir_check_memory());
    OK(couloir_pool_destroy(pool));
}

static void an_address_is_explained_within_the_room_given(void) {
    couloir_pool pool = checked();
    char *block = allocate(pool, 10, NULL), text[4096], cut[8];
    OK(couloir_pool_free(pool, block));
    OK(couloir_explain_address(block + 3, text, sizeof text));
    CHECK(strstr(text, "lies in a freed block of 10 bytes, at offset 3"));
    CHECK(strstr(text, "in an_address_is_explained_within_the_room_given"));
    OK(couloir_explain_address(block, cut, sizeof cut));
    CHECK(strcmp(cut, "address") == 0);
    CHECK(couloir_explain_address(text, text, sizeof text) == COULOIR_NOT_FOUND && text[0] == 0);
    CHECK(couloir_explain_address(block, NULL, 8) == COULOIR_INVALID_ARGUMENT);
    CHECK(couloir_explain_address(block, text, 0) == COULOIR_INVALID_ARGUMENT);
    OK(couloir_pool_destroy(pool));
}

static void a_bug_that_only_the_exit_finds_ends_the_process_with_a_failure(void) {
    int status;
    if (fork() == 0) {
        ((char *)allocate(checked(), 10, NULL))[10] = 0;
        exit(0);
    }
    CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
}

int main(void) {
    RUN(a_call_returns_what_it_finds_and_what_was_caught);
    RUN(an_address_is_explained_within_the_room_given);
    RUN(a_bug_that_only_the_exit_finds_ends_the_process_with_a_failure);
}
