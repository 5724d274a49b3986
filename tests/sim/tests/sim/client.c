/* Adds two numbers on device 2, then frees memory under a kernel and leaks its stream and a reservation. */
#include <assert.h>
#include <couloir_sim.h>

int aclrtSetDevice(int32_t device);
int aclrtCreateStream(void **stream);
int aclrtSynchronizeStream(void *stream);
int aclrtMalloc(void **address, size_t size, int policy);
int aclrtFree(void *address);
int aclrtMemcpy(void *to, size_t room, const void *from, size_t count, int kind);
int aclrtReserveMemAddress(void **address, size_t size, size_t alignment, void *at, uint64_t flags);
int aclrtReleaseMemAddress(void *address);

int main(void) {
    void *stream, *block;
    float number = 1.5f;
    uint64_t held;
    assert(!aclrtSetDevice(2) && !aclrtCreateStream(&stream));
    assert(!couloirSimFail("aclrtMalloc", 0, 1, 0) && aclrtMalloc(&block, 4, 0) == 207001);
    assert(!aclrtMalloc(&block, 4, 0) && !aclrtMemcpy(block, 4, &number, 4, 1));
    assert(!couloirSimAdd(stream, block, block, block, 1) && !aclrtSynchronizeStream(stream));
    assert(!aclrtMemcpy(&number, 4, block, 4, 2) && number == 3.0f);
    assert(!couloirSimGet("physical", 2, &held) && held == 4096);
    assert(!couloirSimSet("patience", "0") && couloirSimSet("patience", "none"));
    void *range;
    assert(!aclrtReserveMemAddress(&range, 4 << 20, 0, NULL, 1));
    assert(!aclrtReserveMemAddress(&range, 2 << 20, 0, NULL, 1) && !aclrtReleaseMemAddress(range));
    assert(!couloirSimFill(stream, block, 4, 0) && !aclrtFree(block));
    return 0;
}
