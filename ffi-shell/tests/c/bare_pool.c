/* The paged pool with no OS. It uses no C library, so that it also runs on bare metal; it exits with the number of the
 * test that failed. */
#include <couloir.h>

#define CHECK(condition) \
    if (!(condition)) return false

#define PAGE ((uint64_t)2 << 20)
#define WINDOW ((uint64_t)1 << 40)
enum { PAGES = 1024, PHYSICAL = 16, BLOCKS = 300, KEYS = 130 };
static unsigned char buffer[COULOIR_BARE_POOL_BYTES(BLOCKS, KEYS, PAGES) + 2];
static unsigned char list[COULOIR_INVENTORY_BYTES(BLOCKS + KEYS, 46 * KEYS)];

/* What outlives the agent. A page's contents are the number of the map call that put it there, or 0 with no page. */
static struct {
    int contents[PAGES], maps, mapped, calls;
    couloir_status interrupt_got;
} device;
static couloir_bare_pool pool;

static int *contents(uint64_t addr) { return &device.contents[(addr - WINDOW) / PAGE]; }

/* Reservations follow each other in the window. The agent forgets these figures when it restarts. */
static uint64_t unreserved;
static int reservations;

static int32_t reserve_at(void *user, uint64_t addr, uint64_t len) {
    (void)user;
    if (addr < unreserved || len > WINDOW + PAGES * PAGE - addr) return COULOIR_FAULT_EXHAUSTED;
    unreserved = addr + len, reservations++;
    return 0;
}

static int32_t reserve(void *user, uint64_t len, uint64_t *addr) {
    device.calls++, *addr = unreserved;
    return reserve_at(user, *addr, len);
}

static int32_t release(void *user, uint64_t addr, uint64_t len) {
    (void)user, (void)addr, (void)len, reservations--;
    return 0;
}

/* An interrupt lands in the middle of each. */
static int32_t map(void *user, uint64_t addr) {
    uint64_t block;
    (void)user, device.calls++;
    device.interrupt_got = couloir_bare_pool_try_allocate(pool, &(couloir_bare_request){.size = 1}, &block);
    if (device.mapped == PHYSICAL) return COULOIR_FAULT_EXHAUSTED;
    if (*contents(addr)) return 1;
    *contents(addr) = ++device.maps, device.mapped++;
    return 0;
}

static int32_t unmap(void *user, uint64_t addr) {
    (void)user, device.calls++;
    if (!*contents(addr)) return 1;
    *contents(addr) = 0, device.mapped--;
    return 0;
}

static int32_t is_mapped(void *user, uint64_t addr, bool *mapped) {
    (void)user, *mapped = *contents(addr) != 0;
    return 0;
}

static const couloir_mmu mmu = {.reservation = PAGES / 2 * PAGE, .reserve = reserve, .release = release, .map = map,
                                .unmap = unmap, .reserve_at = reserve_at, .is_mapped = is_mapped};

/* Any earlier pool is lost with its tables, and is never destroyed. */
static bool boot(size_t len, uint32_t blocks) {
    for (size_t i = 0; i < sizeof buffer; i++) ((volatile unsigned char *)buffer)[i] = 0xA5;
    unreserved = WINDOW, reservations = 0;
    return !couloir_bare_pool_create(buffer + 1, len, &mmu, blocks, &pool);
}

static bool shut_down(void) {
    return !couloir_bare_pool_check(pool) && !couloir_bare_pool_destroy(pool) && !device.mapped && !reservations;
}

static couloir_status allocate(uint64_t size, uint64_t at, uint64_t *addr) {
    return couloir_bare_pool_allocate(pool, &(couloir_bare_request){.size = size, .at = at, .tag = 7}, addr);
}

static void keep_entry(void *last, const couloir_entry *entry) { ((couloir_entry *)last)[entry->kind] = *entry; }

static bool blocks_and_keys_outlive_a_restart(void) {
    const couloir_bare_request weights = {.size = 4 * PAGE};
    couloir_bare_key key, again;
    couloir_bare_usage usage;
    couloir_restored restored;
    uint64_t gone, block, addr;
    size_t len;
    CHECK(boot(sizeof buffer - 2, BLOCKS) && !allocate(2 * PAGE, 0, &gone) && !allocate(PAGE - 64, 0, &block));
    for (int user = 0; user < 2; user++) CHECK(!couloir_bare_pool_acquire(pool, "weights", 7, &weights, &key));
    CHECK(!couloir_bare_pool_retire_range(pool, block + 64, 64) && !couloir_bare_pool_save(pool, list, sizeof list, &len));
    /* The list is out of date by one block when the agent stops. */
    CHECK(!couloir_bare_pool_free(pool, gone) && !couloir_bare_pool_trim(pool, 0));

    const int calls = device.calls, loaded = *contents(key.addr);
    CHECK(boot(sizeof buffer - 2, BLOCKS));
    list[len / 2] ^= 1;
    CHECK(couloir_bare_pool_restore(pool, list, len, &restored) == COULOIR_BAD_INVENTORY);
    list[len / 2] ^= 1;
    CHECK(!couloir_bare_pool_restore(pool, list, sizeof list, &restored) && device.calls == calls);
    CHECK(restored.blocks == 2 && restored.lost_blocks == 1 && restored.lost_retired_ranges == 0);
    CHECK(!couloir_bare_pool_get(pool, "weights", 7, &again) && again.addr == key.addr && again.count == 2);
    CHECK(!couloir_bare_pool_stats(pool, &usage) && usage.held_bytes == 5 * PAGE && usage.retiring_bytes == 64);

    static couloir_entry last[4];
    CHECK(!couloir_inventory_walk(list, len, keep_entry, last));
    CHECK(last[COULOIR_ENTRY_BLOCK].addr == block && last[COULOIR_ENTRY_BLOCK].tag == 7);
    CHECK(last[COULOIR_ENTRY_KEY].key_len == 7 && last[COULOIR_ENTRY_KEY].key[6] == 's');
    CHECK(allocate(1, block, &addr) == COULOIR_NO_ROOM && !allocate(2 * PAGE, gone, &addr) && addr == gone);
    CHECK(!couloir_bare_pool_release(pool, "weights", 7) && *contents(key.addr) == loaded);
    CHECK(!couloir_bare_pool_release(pool, "weights", 7));
    CHECK(couloir_bare_pool_get(pool, "weights", 7, &again) == COULOIR_NOT_FOUND);
    return !couloir_bare_pool_free(pool, block) && shut_down();
}

static bool a_bad_page_never_goes_back(void) {
    couloir_bare_usage usage;
    uint64_t all, addr;
    CHECK(boot(sizeof buffer - 2, BLOCKS) && !allocate(PHYSICAL * PAGE, 0, &all));
    const uint64_t bad = all + 5 * PAGE + 640;
    const int page = *contents(bad);
    CHECK(!couloir_bare_pool_retire_range(pool, bad, 1) && !couloir_bare_pool_free(pool, all));
    CHECK(!couloir_bare_pool_retire_range(pool, bad + 128, 1));
    CHECK(couloir_bare_pool_retire_range(pool, all + PHYSICAL * PAGE, 1) == COULOIR_BAD_ADDRESS);
    CHECK(allocate(PHYSICAL * PAGE, 0, &addr) == COULOIR_OUT_OF_MEMORY && allocate(1, bad, &addr) == COULOIR_NO_ROOM);
    CHECK(!allocate((PHYSICAL - 1) * PAGE, 0, &addr) && addr > bad && !couloir_bare_pool_free(pool, addr));
    CHECK(!couloir_bare_pool_trim(pool, 0) && device.mapped == 1 && *contents(bad) == page);
    CHECK(!couloir_bare_pool_stats(pool, &usage) && usage.retired_bytes == 128 && usage.retiring_bytes == 0);
    return shut_down();
}

static bool a_request_that_may_not_block_makes_no_callback(void) {
    const couloir_bare_request request = {.size = PAGE, .align = PAGE};
    uint64_t addr;
    CHECK(boot(sizeof buffer - 2, BLOCKS) && !allocate(PAGE, 0, &addr) && device.interrupt_got == COULOIR_WOULD_BLOCK);
    const int calls = device.calls;
    CHECK(!couloir_bare_pool_free(pool, addr) && !couloir_bare_pool_try_allocate(pool, &request, &addr));
    CHECK(couloir_bare_pool_try_allocate(pool, &request, &addr) == COULOIR_WOULD_BLOCK && device.calls == calls);
    return shut_down();
}

/* The worst case: a hole beside every block, the longest keys, and a restart, in a buffer that is misaligned. */
static bool fits(uint32_t blocks, uint32_t keys) {
    const size_t len = COULOIR_BARE_POOL_BYTES(blocks, keys, PAGES);
    const couloir_bare_request request = {.size = 1, .align = 128};
    static char name[46];
    couloir_bare_key key;
    couloir_restored restored;
    uint64_t addr;
    size_t list_len;
    CHECK(boot(len, blocks) && !allocate(PAGE, 0, &addr) && !couloir_bare_pool_free(pool, addr));
    for (uint32_t i = 0; i + 2 < blocks; i++) {
        name[0] = (char)i;
        CHECK(i < keys ? !couloir_bare_pool_acquire(pool, name, sizeof name, &request, &key)
                       : !couloir_bare_pool_allocate(pool, &request, &addr));
    }
    CHECK(!couloir_bare_pool_save(pool, list, sizeof list, &list_len) && boot(len, blocks));
    CHECK(!couloir_bare_pool_restore(pool, list, list_len, &restored) && restored.blocks == blocks - 2);
    return shut_down() && buffer[0] == 0xA5 && buffer[len + 1] == 0xA5;
}

static bool the_stated_buffer_is_enough(void) {
    return fits(2, 0) && fits(BLOCKS, 0) && fits(11, 9) && fits(KEYS + 1, KEYS - 1) && fits(BLOCKS, KEYS);
}

static bool bad_arguments_are_refused(void) {
    static couloir_mmu lacking;
    couloir_bare_pool other;
    uint64_t addr;
    CHECK(couloir_bare_pool_create(buffer, sizeof buffer, &lacking, 1, &other) == COULOIR_BAD_CONFIG);
    lacking = mmu, lacking.page_size = 3;
    CHECK(couloir_bare_pool_create(buffer, sizeof buffer, &lacking, 1, &other) == COULOIR_BAD_CONFIG);
    CHECK(couloir_bare_pool_create(buffer, 1024, &mmu, 1, &other) == COULOIR_TABLES_FULL && !other.id);
    CHECK(allocate(1, 0, &addr) == COULOIR_BAD_HANDLE && boot(sizeof buffer - 2, 1));
    CHECK(couloir_bare_pool_allocate(pool, NULL, &addr) == COULOIR_INVALID_ARGUMENT);
    CHECK(couloir_bare_pool_free(pool, WINDOW) == COULOIR_BAD_ADDRESS);
    return shut_down();
}

int main(void) {
    if (!blocks_and_keys_outlive_a_restart()) return 1;
    if (!a_bad_page_never_goes_back()) return 2;
    if (!a_request_that_may_not_block_makes_no_callback()) return 3;
    if (!the_stated_buffer_is_enough()) return 4;
    if (!bad_arguments_are_refused()) return 5;
    return 0;
}
