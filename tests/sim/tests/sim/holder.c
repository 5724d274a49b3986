/* Holds 4 MiB of its own and a shared page until its input ends.
 * With no argument it exports the page, queues a fill of 1s and records an event after it.
 * With a shareable handle it imports the page, and fills it with 2s at once.
 * It prints the shareable handle and the words of the event's handle when it is ready. */
#include <assert.h>
#include <couloir_sim.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

int aclrtSetDevice(int32_t device);
int aclrtMalloc(void **address, size_t size, int policy);
int aclrtMemset(void *address, size_t room, int32_t value, size_t count);
int aclrtReserveMemAddress(void **address, size_t size, size_t alignment, void *at, uint64_t flags);
int aclrtMallocPhysical(void **handle, size_t size, const void *properties, uint64_t flags);
int aclrtMapMem(void *address, size_t size, size_t offset, void *handle, uint64_t flags);
int aclrtMemExportToShareableHandle(void *handle, int type, uint64_t flags, uint64_t *shared);
int aclrtMemImportFromShareableHandle(uint64_t shared, int32_t device, void **handle);
int aclrtCreateEventExWithFlag(void **event, uint32_t flags);
int aclrtRecordEvent(void *event, void *stream);
int aclrtIpcGetEventHandle(void *event, uint64_t *handle);

int main(int count, char **arguments) {
    const size_t page = 2 << 20;
    const uint32_t properties[8] = {0, 0, 4, 0, 1, 0, 0, 0};
    void *own, *address, *handle, *event;
    uint64_t shared, words[8] = {0};
    assert(!aclrtSetDevice(0) && !aclrtMalloc(&own, 2 * page - 32, 0));
    assert(!aclrtReserveMemAddress(&address, page, 0, NULL, 1));
    if (count > 1) {
        shared = strtoull(arguments[1], NULL, 10);
        assert(!aclrtMemImportFromShareableHandle(shared, 0, &handle));
        assert(!aclrtMapMem(address, page, 0, handle, 0) && !aclrtMemset(address, page, 2, page));
    } else {
        assert(!aclrtMallocPhysical(&handle, page, properties, 0) && !aclrtMapMem(address, page, 0, handle, 0));
        assert(!aclrtMemExportToShareableHandle(handle, 0, 1, &shared));
        assert(!couloirSimFill(NULL, address, page, 0x0101010101010101));
        assert(!aclrtCreateEventExWithFlag(&event, 0x40) && !aclrtRecordEvent(event, NULL));
        assert(!aclrtIpcGetEventHandle(event, words));
    }
    printf("%" PRIu64, shared);
    for (int index = 0; index < 8; index++) printf(" %" PRIu64, words[index]);
    printf("\n");
    fflush(stdout);
    return getchar() != EOF;
}
