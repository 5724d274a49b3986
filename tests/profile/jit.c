// Registers unwind tables as a JIT does, and unwinds. The unwinder then allocates under its own lock.
#include <link.h>
#include <string.h>
#include <unwind.h>

void __register_frame(void *tables), __deregister_frame(void *tables);

// The C library's are large enough for what the unwinder makes of them to be sampled. Their index gives their offset.
static int find_tables(struct dl_phdr_info *library, size_t size, void *tables) {
    (void)size;
    for (int i = 0; strstr(library->dlpi_name, "libc.so") && i < library->dlpi_phnum; i++) {
        char *offset = (char *)library->dlpi_addr + library->dlpi_phdr[i].p_vaddr + 4;
        if (library->dlpi_phdr[i].p_type == PT_GNU_EH_FRAME) *(void **)tables = offset + *(int *)offset;
    }
    return 0;
}

static _Unwind_Reason_Code count(struct _Unwind_Context *context, void *frames) {
    return (void)context, ++*(int *)frames, _URC_NO_REASON;
}

int main(void) {
    void *tables = NULL;
    int frames = 0;
    dl_iterate_phdr(find_tables, &tables);
    for (int i = 0; tables && i < 200; i++) {
        __register_frame(tables);
        _Unwind_Backtrace(count, &frames);
        __deregister_frame(tables);
    }
    return frames == 0;
}
